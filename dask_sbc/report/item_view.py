"""The view of one scored item: its timeline, and each event beside the closest reference footage and its pieces."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy import ndimage

from dask_sbc.composition.reference_index import Area
from dask_sbc.composition.search import Block, Exclusion
from dask_sbc.detection.schedule import take_around
from dask_sbc.engine.grid import CellGrid
from dask_sbc.engine.loading import index_of
from dask_sbc.errors import SbcError
from dask_sbc.flows.frames import FrameReader
from dask_sbc.flows.worker_cache import WorkerStore
from dask_sbc.imaging.resampling import rotate
from dask_sbc.media.drawing import HeatScale, heat_overlay, pixel_labels
from dask_sbc.media.timeline import footage_seconds, long_pauses, source_seconds
from dask_sbc.report.site import Assets, Json, relative_box
from dask_sbc.retrieval.closest import Shift, closest_shift
from dask_sbc.store.contents import Contents, ReferenceState
from dask_sbc.store.extents import Event, cells_to_pixels
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item, Settings
from dask_sbc.store.reference import FittedReference, RareMoment
from dask_sbc.store.result_rows import ResultRow

_TIMELINE_POINTS, _STRIP_FRAMES = 1000, 6
_COMPARED_EVENTS, _COMPARED_SECONDS = 20, 4.0
_MARGIN_SECONDS = 0.5
_OUTLIER_FRAMES, _SLOWEST_FPS = 300, 8.0  # a time-lapse is played faster than it was filmed
_PEAK_FRACTION = 0.75  # a peak's box holds the connected cells that reach this fraction of it
_CONTEXT_CELLS = 4  # without its surroundings, an event would match whatever looks like it anywhere
_POSITIONAL_KINDS = "place", "still", "appearance", "hour", "movement"
"""These are unusual only for their position, so their context is the whole picture."""
_CHEQUER = np.array([(196, 198, 203), (226, 227, 231)], np.uint8)  # a plain colour could be taken for footage


class _Moment(NamedTuple):
    """An event, or with None the peak of an item that has no event: its highest time `step`, and its box of cells."""

    event: Event | None
    step: int
    area: Area


def item_view(
    results: Folder, scored: ResultRow, events: Sequence[Event], reference: str | None, scale: HeatScale, assets: Assets
) -> Json:
    """Write an item's pictures and clips to `assets`, and return the data that the page shows them with.

    `reference` is the URL of what the item was scored against, or None under `--self`.
    """
    view = _ItemRenderer(results, scored, reference, scale, assets).view(events)
    if assets.notes and (previous := assets.previous_view()) and _fill_gaps(view, previous, scored.item):
        assets.notes.clear()
    return view


def outlier_view(item: Item, moment: RareMoment, settings: Settings, assets: Assets) -> Json:
    """The view of one picture of the reference, or of the start of a moment of its video, with a margin."""
    reader = _working_frames(item, settings)
    if moment.start is None or moment.end is None:
        return {"picture": assets.picture(next(reader.source_frames([0]))), "size": reader.size}
    first, last = footage_seconds([moment.start, moment.end], item.pauses) * settings.fps
    fps, margin = max(settings.fps, _SLOWEST_FPS), 3 * max(settings.fps, 2)
    numbers = np.arange(max(0, first - margin), min(last + margin, reader.timeline.working_frames))[:_OUTLIER_FRAMES]
    clip = assets.video(reader.frames(numbers), fps, poster=len(numbers) // 2)
    return clip | {"size": reader.size, "seconds": len(numbers) / fps}


def sensitivity_view(item: Item, settings: Settings, assets: Assets) -> Json:
    """A frame of the camera, on which the page draws the smallest object that is detected at each place."""
    reader = _working_frames(item, settings)
    return {"picture": assets.picture(next(reader.source_frames([item.frames // 2]))), "size": reader.size}


def contents_of(results: Folder, state: str, reference: str | None) -> Contents:
    """The state that items were scored against. Its reference knows best where its own items lie now."""
    then = ReferenceState(results, state).read()
    with suppress(SbcError):
        return replace(then, members=_searchable_state(Folder(reference or results.url), state, then).read().members)
    return then


def _searchable_state(folder: Folder, state: str, then: Contents) -> ReferenceState:
    """The reference's present state if that begins with the earlier one, which learning deletes, or else that one."""
    with suppress(SbcError):
        (present, now, _), last = FittedReference.read(folder), len(then.numbers) - 1
        if now.model == then.model and now.numbers.get(then.items[last].name) == last:
            return present
    if folder.exists(f"states/{state}.json"):
        return ReferenceState(folder, state)
    raise SbcError(f"{folder}: has gone, or has changed since this item was scored")


def chronological(events: Sequence[Event]) -> list[Event]:
    """Sort events by their start, and those that start together by falling score."""
    return sorted(events, key=lambda event: (event.start_seconds, -event.peak_score))


def _working_frames(item: Item, settings: Settings) -> FrameReader:
    return FrameReader(item, settings.working_size(item.size), settings.fps)


def _padded(span: slice, margin: int, limit: int) -> slice:
    return slice(max(0, span.start - margin), min(limit, span.stop + margin))


class _ItemRenderer:
    """Draws one item at the working size. Whatever cannot be read is left out, and noted in `assets`."""

    def __init__(
        self, results: Folder, scored: ResultRow, reference: str | None, scale: HeatScale, assets: Assets
    ) -> None:
        self.scored, self.reference, self.scale, self.assets = scored, reference, scale, assets
        self.contents = contents_of(results, scored.state, reference)
        self.settings = settings = self.contents.settings
        self.files = scored.files(results, settings)
        self.steps, self.size = self.files.steps, settings.working_size(scored.item.size)
        self.frames_per_step, self.stride = settings.descriptor.frames_per_step, settings.descriptor.stride
        self.margin = round(_MARGIN_SECONDS / settings.step_seconds)
        self.reader: FrameReader | None = None
        with assets.showing("this item's pictures"):
            self.reader = _working_frames(scored.item, settings)

    def view(self, events: Sequence[Event]) -> Json:
        strongest = sorted(events, key=lambda event: -event.peak_score)[:_COMPARED_EVENTS]
        moments = [self._moment(self._locate(event), event in strongest) for event in chronological(events)]
        view = {
            "size": self.size,
            "digest": self.scored.item.digest,
            "result": self.scored.key,
            "moments": moments or [self._moment(self._locate_peak(), True)],
        }
        return view | {"timeline": self._timeline(), "strip": self._strip()} if len(self.steps) > 1 else view

    def _peak_steps(self, parts: int, margin: float = 0.0) -> np.ndarray:
        """The highest-scoring step in each of `parts` equal intervals, ignoring a fraction `margin` at their ends."""
        runs = np.array_split(np.arange(len(self.steps)), min(parts, len(self.steps)))
        runs = [run[(cut := int(margin * len(run))) : len(run) - cut] for run in runs]
        return np.array([run[self.steps["peak"][run].argmax()] for run in runs])

    def _timeline(self) -> Json:
        steps = self.steps[self._peak_steps(_TIMELINE_POINTS)]
        points = np.column_stack([(steps["start_seconds"] + steps["end_seconds"]) / 2, steps["peak"]])
        return {"seconds": self.scored.item.seconds, "points": points.round(3).tolist()}

    def _strip(self) -> list[Json]:
        """Stills across the clip. The margin keeps two neighbours from showing the same peak."""
        strip, steps = [], self._peak_steps(_STRIP_FRAMES, margin=0.25)
        if self.reader is not None:
            with self.assets.showing("this item's pictures"):
                for step, frame in zip(steps, self.reader.frames(steps * self.frames_per_step), strict=True):
                    overlay = heat_overlay(frame, self._irregularity(step, step + 1)[0], self.scale, self.stride)
                    seconds = float(self.steps["start_seconds"][step])
                    strip.append({"picture": self.assets.picture(overlay), "seconds": seconds})
        return strip

    def _locate(self, event: Event) -> _Moment:
        """Convert an event from the source's frames and pixels back to time steps and cells."""
        steps, (_, rows, columns) = self.steps, self.scored.grid
        during = np.flatnonzero((steps["start_frame"] >= event.start_frame) & (steps["end_frame"] <= event.end_frame))
        if not len(during):  # an earlier scoring found it, at a higher frame rate
            during = np.flatnonzero(steps["start_frame"] <= event.end_frame)[-1:]
        distances = np.abs(steps["start_frame"][during].astype(int) - event.peak_frame)
        at_peak = during[distances == distances.min()]  # a slow source's frame lasts several steps
        step = int(at_peak[np.abs(steps["peak"][at_peak] - event.peak_score).argmin()])
        y_scale, x_scale = np.divide(self.size, self.scored.item.size) / self.stride

        def cells(low: float, high: float, limit: int) -> slice:
            start = min(round(low), limit - 1)
            return slice(start, min(max(round(high), start + 1), limit))

        y = cells(event.y0 * y_scale, event.y1 * y_scale, rows)
        x = cells(event.x0 * x_scale, event.x1 * x_scale, columns)
        return _Moment(event, step, (slice(int(during[0]), int(during[-1]) + 1), y, x))

    def _locate_peak(self) -> _Moment:
        step = int(self.steps["peak"].argmax())
        (values,) = self._irregularity(step, step + 1)
        labels, _ = ndimage.label(values >= _PEAK_FRACTION * values.max())
        y, x = ndimage.find_objects(labels)[labels.flat[values.argmax()] - 1]
        return _Moment(None, step, (_padded(slice(step, step + 1), self.margin, len(self.steps)), y, x))

    def _moment(self, moment: _Moment, compare: bool) -> Json:
        """A moment's footage with and without the heat map. `compare` adds the closest match and the pieces."""
        event, step, (during, y, x) = moment
        pauses, step_seconds, count = self.scored.item.pauses, self.settings.step_seconds, len(self.steps)
        padded = _padded(during, self.margin, count)
        unbroken = take_around(step, long_pauses(pauses, step_seconds, count), count)
        clip = range(max(padded.start, unbroken.start), min(padded.stop, unbroken.stop))
        view: Json = {
            "event": event.id if event else None,
            "score": event.peak_score if event else self.scored.score,
            "seconds": float(self.steps["start_seconds"][step]) if self.settings.temporal else None,
            "box": self._box(y, x, self.size),
        }
        if len(clip) > 1:
            start = float(source_seconds(clip.start * step_seconds, pauses))
            seconds, peak = len(clip) * step_seconds, (step - clip.start) * step_seconds
            view["clip"] = {"start": start, "seconds": seconds, "peak": peak}
        if self.reader is not None:
            with self.assets.showing("this item's pictures"):
                view["query"] = self._write_footage(self._frames(self.reader, clip), clip, step)
                view["overlay"] = self._write_footage(self._overlays(self.reader, clip), clip, step)
        if not self.files.is_kept(step, step + 1):
            return view | {"unkept": True}
        return view | self._comparison(moment, clip) if compare else view

    def _box(self, y: slice, x: slice, size: tuple[int, int]) -> list[float]:
        return relative_box(np.array([x.start, y.start, x.stop, y.stop]) * self.stride, size)

    def _frames(self, reader: FrameReader, steps: range, dt: int = 0) -> Iterator[np.ndarray]:
        return reader.frames(np.arange(*np.multiply([steps.start + dt, steps.stop + dt], self.frames_per_step)))

    def _irregularity(self, start: int, stop: int) -> np.ndarray:
        """The map (t, y, x) of these time steps, with zeros where it was not kept."""
        cells = np.zeros((stop - start, *self.scored.grid[1:]), np.float32)
        for first, last in self.files.kept:
            if (since := max(first, start)) < (until := min(last, stop)):
                cells[since - start : until - start] = self.files.read_map("irregularity", since, until)
        return cells

    def _overlays(self, reader: FrameReader, steps: range) -> Iterator[np.ndarray]:
        """The frames under their heat maps. Maps are read a window at a time, since an event may last for hours."""
        frames, window = self._frames(reader, steps), self.settings.block[0]
        for first in steps[::window]:
            maps = self._irregularity(first, min(first + window, steps.stop))
            for cells in maps.repeat(self.frames_per_step, axis=0):
                yield heat_overlay(next(frames), cells, self.scale, self.stride)

    def _write_footage(self, frames: Iterator[np.ndarray], steps: range, peak: int) -> Json:
        if len(steps) == 1:
            return {"picture": self.assets.picture(next(frames))}
        return self.assets.video(frames, self.settings.fps, poster=(peak - steps.start) * self.frames_per_step)

    def _comparison(self, moment: _Moment, clip: range) -> Json:
        """The peak rebuilt from its pieces, and the closest reference footage for a few seconds around it."""
        _, step, (_, y, x) = moment
        labels, window = self.files.map("pieces")[step], bisect_right(self.files.edges, step) - 1
        (regions,) = self.files.read_regions(range(window, window + 1))
        view = {"rebuilt": self._rebuild(step, labels, regions)}
        length = min(len(clip), max(1, round(_COMPARED_SECONDS / self.settings.step_seconds)))
        start = min(max(step - length // 2, clip.start), clip.stop - length)
        steps = range(start, start + length)
        searched = self._search(moment, steps)
        if shift := searched or _nearest_piece(labels, regions, y, x):
            view["closest"] = self._origin(shift, step, y, x) | {
                "searched": bool(searched),
                "peak": (step - start) * self.settings.step_seconds,
                "lasts": length * self.settings.step_seconds,
            }
            with self.assets.showing("the closest match"):
                reader = _working_frames(self.contents.items[shift.item], self.settings)
                frames = (rotate(frame, shift.turn) for frame in self._frames(reader, steps, shift.move[0]))
                view["closest"] |= self._write_footage(frames, steps, step)
        return view

    def _search(self, moment: _Moment, steps: range) -> Shift | None:
        """Search the reference for the shift that best explains a moment and its surroundings in these steps."""
        if self.reference is None or self.reader is None:
            return None
        (during, y, x), (_, rows, columns) = moment.area, self.scored.grid
        context = max(rows, columns) if moment.event and moment.event.kind in _POSITIONAL_KINDS else _CONTEXT_CELLS
        start, stop = max(during.start, steps.start), min(during.stop, steps.stop)
        try:
            state = _searchable_state(Folder(self.reference), self.scored.state, self.contents)
            index = index_of(WorkerStore(state.folder), state.key)
            cells = CellGrid(self.reader.probed, self.settings).chunk(start, stop).cells(index.model.encoder)
            area = slice(0, len(cells)), _padded(y, context, rows), _padded(x, context, columns)
            return closest_shift(index, Block(cells, start, area), Exclusion.from_item(len(self.contents.numbers)))
        except SbcError as error:
            self.assets.note(f"Cannot search for the closest match, so the nearest piece is shown instead. {error}")
            return None

    def _origin(self, shift: Shift, step: int, y: slice, x: slice) -> Json:
        """Where a shift takes a box of cells: the reference item, the time, and the box in that item's pixels."""
        item, settings, (dt, dy, dx) = self.contents.items[shift.item], self.settings, shift.move
        y, x = slice(y.start + dy, y.stop + dy), slice(x.start + dx, x.stop + dx)
        cells = np.array([[(y.start, y.stop), (x.start, x.stop)]]).clip(0)
        (y0, y1), (x0, x1) = cells_to_pixels(cells, item.size, settings, shift.mirrored)[0].tolist()
        seconds = min(float(source_seconds(max(step + dt, 0) * settings.step_seconds, item.pauses)), item.seconds)
        return {
            "name": item.name,
            "mirrored": shift.mirrored,
            "turn": shift.turn,
            "seconds": seconds if settings.temporal else None,
            "place": [x0, y0, x1, y1],
            "box": self._box(y, x, settings.working_size(item.size)),
        }

    def _rebuild(self, step: int, labels: np.ndarray, regions: np.ndarray) -> Json:
        """One time step pasted together from the reference's pixels, with its `labels` and each piece's origin."""
        pieces: dict[int, Json] = {}
        # Labels by reference item and then by (time step, rotation), so that each source frame is read once.
        by_item: dict[int, dict[tuple[int, int], list[int]]] = defaultdict(lambda: defaultdict(list))
        for label, box in enumerate(ndimage.find_objects(labels), 1):
            if box is not None:
                shift = _shift_of(regions, label)
                pieces[label] = self._origin(shift, step, *box) | {"les": round(float(regions["les"][label - 1]))}
                by_item[shift.item][step + shift.move[0], shift.turn].append(label)

        rebuilt = _CHEQUER[(np.indices(self.size) // self.stride).sum(axis=0) % 2]
        label_image = pixel_labels(labels, self.size, self.stride)
        for number, by_frame in by_item.items():
            with self.assets.showing("a source of pieces"):
                reader, wanted = _working_frames(self.contents.items[number], self.settings), sorted(by_frame)
                frames = reader.frames(np.array(wanted)[:, 0] * self.frames_per_step)
                for (source_step, turn), frame in zip(wanted, frames, strict=True):
                    picture = self.assets.picture(rotated := rotate(frame, turn))
                    for label in by_frame[source_step, turn]:
                        _paste(rebuilt, label_image == label, rotated, _shift_of(regions, label), self.stride)
                        pieces[label]["picture"] = picture
        return {
            "picture": self.assets.picture(rebuilt),
            "cell": self.stride,
            "labels": labels.tolist(),
            "pieces": pieces,
        }


def _shift_of(regions: np.ndarray, label: int) -> Shift:
    """The shift of the piece with this label, which is row `label` − 1 of its window's REGION table."""
    region = regions[label - 1]
    return Shift(int(region["item"]), bool(region["mirrored"]), tuple(region["shift"].tolist()), int(region["turn"]))


def _nearest_piece(labels: np.ndarray, regions: np.ndarray, y: slice, x: slice) -> Shift | None:
    """The shift of the piece that is nearest to most of a box's cells."""
    if not labels.any():
        return None
    nearest = ndimage.distance_transform_edt(labels == 0, return_distances=False, return_indices=True)
    return _shift_of(regions, int(np.bincount(labels[tuple(nearest)][y, x].ravel()).argmax()))


def _paste(target: np.ndarray, mask: np.ndarray, frame: np.ndarray, shift: Shift, stride: int) -> None:
    frame = frame[:, ::-1] if shift.mirrored else frame
    y, x = np.nonzero(mask)
    # The last row and column of cells may reach past the frame's edge.
    rows = np.minimum(y + shift.move[1] * stride, frame.shape[0] - 1)
    columns = np.minimum(x + shift.move[2] * stride, frame.shape[1] - 1)
    target[y, x] = frame[rows, columns]


def _fill_gaps(view: Json, previous: Json, item: Item) -> bool:
    """Copy from the previous view the pictures that cannot be made again, and return whether none is missing now.

    Moments that the view no longer has, as after a change of threshold, are kept under its key "earlier".
    """
    if previous.get("digest", item.digest) not in item.digests:
        return False
    is_same_result = previous.get("result", view["result"]) == view["result"]
    old_moments = {_position(moment): moment for moment in (*previous.get("earlier", ()), *previous.get("moments", ()))}
    for moment in view["moments"]:
        # Another threshold gives the same moment another box.
        alike = (one for one in old_moments.values() if one["seconds"] == moment["seconds"] and "overlay" in one)
        old: Json = old_moments.get(_position(moment)) or next(alike, {})
        if "overlay" not in moment and "overlay" in old:
            moment |= {name: old[name] for name in ("query", "overlay", "clip") if name in old} | {"kept": True}
        for panel in ("closest", "rebuilt") if is_same_result and _position(moment) in old_moments else ():
            if panel in old and (panel not in moment or _quality(old[panel]) > _quality(moment[panel])):
                moment[panel] = old[panel]
    replaced = {_position(moment) for moment in view["moments"] if is_same_result or moment.get("kept")}
    view["earlier"] = [old | {"kept": True} for at, old in old_moments.items() if at not in replaced and "query" in old]
    if "timeline" in view and not view["strip"]:
        view["strip"] = previous.get("strip", [])
    return is_same_result and not previous["notes"] and replaced <= old_moments.keys()


def _position(moment: Json) -> tuple[float | None, ...]:
    return moment["seconds"], *moment["box"]


def _quality(panel: Json) -> tuple[int, bool]:
    """Ranks two versions of a panel: by how many sources are pictured, then by whether a search found the source."""
    sources = panel["pieces"].values() if "pieces" in panel else [panel]
    return sum("picture" in source for source in sources), panel.get("searched", False)
