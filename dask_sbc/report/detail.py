"""The detailed view of one scored item. It is made on a worker."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dask_sbc.composition.search import Block
from dask_sbc.engine.grid import CellGrid
from dask_sbc.errors import SbcError
from dask_sbc.flows.reference.worker_cache import index_of
from dask_sbc.media.pixels import turned
from dask_sbc.media.timeline import source_seconds
from dask_sbc.report.earlier import with_earlier_pictures
from dask_sbc.report.moments import Moment, moments_of
from dask_sbc.report.painting import Scale, heat_overlay
from dask_sbc.report.pieces import Pieces, origin, outline, rebuild, reel_of
from dask_sbc.report.reel import Reel
from dask_sbc.report.site import Assets, Json
from dask_sbc.retrieval.closest import Shift, closest_shift
from dask_sbc.store.extents import Event
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item, Settings
from dask_sbc.store.result import Scored
from dask_sbc.store.state import State

_TIMELINE_POINTS, _STRIP_FRAMES = 1000, 6
_CONTEXT_CELLS = 4  # an event alone matches whatever looks like it, and its surroundings say where it belongs


def item_view(
    results: Folder, scored: Scored, events: Sequence[Event], reference: str | None, scale: Scale, assets: Assets
) -> Json:
    """Write an item's pictures and clips to `assets`, and return the data that the page shows them with.

    `reference` is the URL of what the item was scored against, or None under `--self`.
    """
    view = _Detail(results, scored, reference, scale, assets).view(events)
    if assets.notes and (earlier := assets.earlier_view()):
        view, is_whole = with_earlier_pictures(view, earlier)
        if is_whole:
            assets.notes.clear()
    return view


def outlier_view(item: Item, settings: Settings, assets: Assets) -> Json:
    """A picture of the reference."""
    picture = assets.picture(next(reel_of(item, settings).frames(np.array([0]))))
    return {"picture": picture, "size": settings.working_size(item.size)}


class _Detail:
    def __init__(self, results: Folder, scored: Scored, reference: str | None, scale: Scale, assets: Assets) -> None:
        self._scored, self._reference, self._scale, self._assets = scored, reference, scale, assets
        self._contents = State(results, scored.state).read()
        self._settings = self._contents.settings
        self._files = scored.files(results, self._settings)
        self._steps = self._files.steps
        self._size = self._settings.working_size(scored.item.size)
        self._per_step, self._stride = self._settings.descriptor.frames_per_step, self._settings.descriptor.stride
        self._reel: Reel | None = None
        with assets.showing("this item's pictures"):
            self._reel = reel_of(scored.item, self._settings)

    def view(self, events: Sequence[Event]) -> Json:
        moments = moments_of(self._scored, events, self._files, self._settings)
        view = {
            "size": self._size,
            "digest": self._scored.item.digest,
            "result": self._scored.key,
            "moments": [self._moment(moment) for moment in moments],
        }
        return view | {"timeline": self._timeline(), "strip": self._strip()} if len(self._steps) > 1 else view

    def _irregularity(self, start: int, stop: int) -> np.ndarray:
        """Zero where it was not kept."""
        cells = np.zeros((stop - start, *self._scored.grid[1:]), np.float32)
        for first, last in self._files.kept:
            if (since := max(first, start)) < (until := min(last, stop)):
                cells[since - start : until - start] = self._files.read_map("irregularity", since, until)
        return cells

    def _peaks(self, parts: int, margin: float = 0.0) -> np.ndarray:
        """The most irregular step in each of `parts` equal intervals, ignoring a share `margin` at their ends."""
        runs = np.array_split(np.arange(len(self._steps)), min(parts, len(self._steps)))
        runs = [run[(cut := int(margin * len(run))) : len(run) - cut] for run in runs]
        return np.array([run[self._steps["peak"][run].argmax()] for run in runs])

    def _timeline(self) -> Json:
        steps = self._steps[self._peaks(_TIMELINE_POINTS)]
        points = np.column_stack([(steps["start_seconds"] + steps["end_seconds"]) / 2, steps["peak"]])
        return {"seconds": self._scored.item.seconds, "points": points.round(3).tolist()}

    def _strip(self) -> list[Json]:
        strip, steps = [], self._peaks(_STRIP_FRAMES, margin=0.25)  # or two parts would show one spike
        if self._reel is not None:
            with self._assets.showing("this item's pictures"):
                for step, frame in zip(steps, self._reel.frames(steps * self._per_step), strict=True):
                    picture = self._assets.picture(
                        heat_overlay(frame, self._irregularity(step, step + 1)[0], self._scale, self._stride)
                    )
                    strip.append({"picture": picture, "seconds": float(self._steps["start_seconds"][step])})
        return strip

    def _moment(self, moment: Moment) -> Json:
        view: Json = {
            "event": moment.event,
            "score": moment.score,
            "seconds": float(self._steps["start_seconds"][moment.step]) if self._settings.temporal else None,
            "box": outline(*moment.area[1:], self._size, self._stride),
        }
        if len(moment.clip) > 1:
            step_seconds = self._settings.step_seconds
            view["clip"] = {
                "start": float(source_seconds(moment.clip.start * step_seconds, self._scored.item.pauses)),
                "seconds": len(moment.clip) * step_seconds,
                "peak": (moment.step - moment.clip.start) * step_seconds,
            }
        if self._reel is not None:
            with self._assets.showing("this item's pictures"):
                view["query"] = self._footage(self._frames(self._reel, moment.clip), moment.clip, moment.step)
                view["overlay"] = self._footage(self._painted(self._reel, moment.clip), moment.clip, moment.step)
        if not self._files.is_kept(moment.step, moment.step + 1):
            return view | {"unkept": True}
        return view | self._comparison(moment) if moment.compared else view

    def _comparison(self, moment: Moment) -> Json:
        pieces, steps = Pieces.read(self._files, moment.step), moment.compared
        view = {"rebuilt": rebuild(pieces, self._size, self._contents, self._assets)}
        searched = self._search(moment)
        if shift := searched or pieces.around(*moment.area[1:]):
            view["closest"] = origin(self._contents, shift, moment.step, *moment.area[1:]) | {
                "searched": bool(searched),
                "peak": (moment.step - steps.start) * self._settings.step_seconds,
                "lasts": len(steps) * self._settings.step_seconds,
            }
            with self._assets.showing("the closest match"):
                reel = reel_of(self._contents.items[shift.item], self._settings)
                frames = (turned(frame, shift.turn) for frame in self._frames(reel, steps, shift.move[0]))
                view["closest"] |= self._footage(frames, steps, moment.step)
        return view

    def _frames(self, reel: Reel, steps: range, dt: int = 0) -> Iterator[np.ndarray]:
        return reel.frames(np.arange((steps.start + dt) * self._per_step, (steps.stop + dt) * self._per_step))

    def _painted(self, reel: Reel, steps: range) -> Iterator[np.ndarray]:
        window = self._settings.block[0]
        maps = (
            cells
            for first in steps[::window]
            for cells in self._irregularity(first, min(first + window, steps.stop)).repeat(self._per_step, axis=0)
        )
        for frame, cells in zip(self._frames(reel, steps), maps, strict=True):
            yield heat_overlay(frame, cells, self._scale, self._stride)

    def _footage(self, frames: Iterable[np.ndarray], steps: range, peak: int) -> Json:
        """A picture of the time step `peak`, and a clip. The frames stream through, since an event may last hours."""
        if len(steps) == 1:
            return {"picture": self._assets.picture(next(iter(frames)))}
        footage = {}

        def passing() -> Iterator[np.ndarray]:
            for number, frame in enumerate(frames):
                if number == (peak - steps.start) * self._per_step:
                    footage["picture"] = self._assets.picture(frame)
                yield frame

        footage["clip"] = self._assets.clip(passing(), self._settings.fps)
        return footage

    def _search(self, moment: Moment) -> Shift | None:
        if self._reference is None or self._reel is None:
            return None
        state = State(Folder(self._reference), self._scored.state)
        during, y, x = moment.surroundings(_CONTEXT_CELLS, self._scored.grid)
        try:
            if not state.folder.exists(f"states/{state.key}.json"):
                raise SbcError(f"{state.folder}: has gone, or has changed since this item was scored")
            index = index_of(state)
            chunk = CellGrid(self._reel.probed, self._settings).chunk(during.start, during.stop)
            cells = chunk.cells(index.model.encoder)
            return closest_shift(index, Block(cells, during.start, (slice(0, len(cells)), y, x)))
        except SbcError as error:
            self._assets.note(f"Cannot search for the closest match, so a neighbouring piece stands in. {error}")
            return None
