"""The detailed view of one scored item. It is made on a worker."""

import numpy as np

from dask_sbc.composition.search import Block
from dask_sbc.engine.grid import CellGrid
from dask_sbc.errors import SbcError
from dask_sbc.flows.reference.worker_cache import index_of
from dask_sbc.media.pixels import turned
from dask_sbc.media.timeline import source_seconds
from dask_sbc.report.moments import Moment, moments_of
from dask_sbc.report.painting import Scale, heat_overlay
from dask_sbc.report.pieces import Pieces, origin, outline, rebuild, reel_of
from dask_sbc.report.reel import Reel
from dask_sbc.report.site import Assets, Json
from dask_sbc.retrieval.closest import Shift, closest_shift
from dask_sbc.store.contents import State
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item, Settings
from dask_sbc.store.result import Scored

_TIMELINE_POINTS, _STRIP_FRAMES = 1000, 6
_CONTEXT_CELLS = 4  # an event alone matches whatever looks like it, and its surroundings say where it belongs


def item_view(results: Folder, scored: Scored, reference: str | None, scale: Scale, assets: Assets) -> Json:
    """Write an item's pictures and clips to `assets`, and return the data that the page shows them with.

    `reference` is the URL of what the item was scored against, or None under `--self`.
    """
    return _Detail(results, scored, reference, scale, assets).view()


def outlier_view(item: Item, settings: Settings, assets: Assets) -> Json:
    """A picture of the reference."""
    return {"picture": assets.picture(next(reel_of(item, settings).frames(np.array([0]))))}


class _Detail:
    def __init__(self, results: Folder, scored: Scored, reference: str | None, scale: Scale, assets: Assets) -> None:
        self._scored, self._reference, self._scale, self._assets = scored, reference, scale, assets
        self._contents = State(results, scored.state).read()
        self._settings = self._contents.settings
        self._files = scored.files(results, self._settings)
        self._steps, self._irregularity = self._files.steps, self._files.map("irregularity")
        self._size = self._settings.working_size(scored.item.size)
        self._per_step, self._stride = self._settings.descriptor.frames_per_step, self._settings.descriptor.stride
        self._reel: Reel | None = None
        with assets.showing("this item's pictures"):
            self._reel = reel_of(scored.item, self._settings)

    def view(self) -> Json:
        moments = moments_of(self._scored, self._steps, self._irregularity, self._settings)
        view = {
            "size": self._size,
            "events": [event._asdict() for event in self._scored.events or ()],
            "moments": [self._moment(moment) for moment in moments],
        }
        return view | {"timeline": self._timeline(), "strip": self._strip()} if len(self._steps) > 1 else view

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
                        heat_overlay(frame, self._irregularity[int(step)], self._scale, self._stride)
                    )
                    strip.append({"picture": picture, "seconds": float(self._steps["start_seconds"][step])})
        return strip

    def _moment(self, moment: Moment) -> Json:
        pieces = Pieces.read(self._files, moment.step)
        view: Json = {
            "event": moment.event,
            "score": moment.score,
            "seconds": float(self._steps["start_seconds"][moment.step]) if self._settings.temporal else None,
            "box": outline(*moment.area[1:], self._size, self._stride),
            "rebuilt": rebuild(pieces, self._size, self._contents, self._assets),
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
                frames = self._frames(self._reel, moment, 0)
                maps = self._irregularity[moment.clip.start : moment.clip.stop].repeat(self._per_step, axis=0)
                painted = [heat_overlay(*pair, self._scale, self._stride) for pair in zip(frames, maps, strict=True)]
                view["query"], view["overlay"] = self._footage(frames, moment), self._footage(painted, moment)
        searched = self._search(moment)
        if shift := searched or pieces.around(*moment.area[1:]):
            view["closest"] = origin(self._contents, shift, moment.step, *moment.area[1:]) | {
                "searched": bool(searched)
            }
            with self._assets.showing("the closest footage"):
                reel = reel_of(self._contents.items[shift.item], self._settings)
                frames = [turned(frame, shift.turn) for frame in self._frames(reel, moment, shift.move[0])]
                view["closest"] |= self._footage(frames, moment)
        return view

    def _frames(self, reel: Reel, moment: Moment, dt: int) -> list[np.ndarray]:
        first, end = ((step + dt) * self._per_step for step in (moment.clip.start, moment.clip.stop))
        return list(reel.frames(np.arange(first, end)))

    def _footage(self, frames: list[np.ndarray], moment: Moment) -> Json:
        still = {"picture": self._assets.picture(frames[(moment.step - moment.clip.start) * self._per_step])}
        return still | {"clip": self._assets.clip(frames, self._settings.fps)} if len(moment.clip) > 1 else still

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
            self._assets.note(f"Cannot search for the closest footage, so a neighbouring piece stands in. {error}")
            return None
