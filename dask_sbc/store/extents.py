"""Converting events, regions and maps from cells and time steps to the source's own pixels, frames and seconds."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, get_type_hints

import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike
from scipy import ndimage

from dask_sbc.detection.channels import causes_named
from dask_sbc.detection.events import MOVEMENT, CellEvent, Step, find_events, lowest_level
from dask_sbc.detection.faults import FAULTS
from dask_sbc.imaging.resampling import resize
from dask_sbc.media.timeline import long_pauses, source_seconds
from dask_sbc.store.contents import Contents
from dask_sbc.store.packs import ItemFiles
from dask_sbc.store.records import Count, Item, Settings
from dask_sbc.store.rules import Rule, Rules

if TYPE_CHECKING:
    import pandas as pd


class Event(NamedTuple):
    """An event's score and extent, in the source's frames, seconds and pixels. `end_frame` is included.

    `kind` is the channel with the highest score, or "camera" for a camera fault, which `fault` then names.
    The RECORD_FIELDS are set only in results. `rule` names the rule that applied to it.
    `start_time` is in UTC, and empty if it is not known.
    """

    peak_score: float
    start_frame: Count
    end_frame: Count
    start_seconds: float
    end_seconds: float
    x0: Count
    y0: Count
    x1: Count
    y1: Count
    peak_frame: Count
    peak_seconds: float
    id: Annotated[str, Meta(pattern=r"^(e[a-z2-7]{9})?\Z")] = ""
    kind: str = "composition"
    start_time: str = ""
    fault: str = ""
    accepted: bool = False
    rule: str = ""

    @property
    def seconds(self) -> float:
        return self.end_seconds - self.start_seconds


RECORD_FIELDS = ("id", "start_time", "accepted", "rule")


def event_of(found: CellEvent, steps: np.ndarray, size: tuple[int, int], settings: Settings) -> Event:
    """Convert an event from cells to a source of this size. `steps` holds the STEP rows of its `moments`."""
    extent = _extent_columns(np.array([[(0, 3), *found.box[1:]]]), steps, size, settings)
    peak = {"peak_frame": steps["start_frame"][1].item(), "peak_seconds": steps["start_seconds"][1].item()}
    cause = found.cause.name
    kind: dict[str, Any] = {"kind": "camera", "fault": cause} if cause in FAULTS else {"kind": cause}
    return Event(found.peak, **{name: values.item() for name, values in extent.items()}, **peak, **kind)


def event_table(events: Sequence[Event]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(events, columns=list(Event._fields)).astype(get_type_hints(Event))


class EventSearch(NamedTuple):
    """Finds the events of a stored item that began at `start`. Only windows that may hold one are read."""

    files: ItemFiles
    threshold: float
    rules: Rules
    start: datetime | None

    def found(self) -> list[tuple[Event, CellEvent]]:
        """Each event in order of time, also in cells. Each rule's cells are searched on their own."""
        files, settings, found = self.files, self.files.settings, []
        causes, seconds = causes_named(files.causes, settings.temporal), files.steps["start_seconds"]
        cuts = long_pauses(files.item.pauses, settings.step_seconds, files.grid[0])
        rules = [*self.rules.rules, Rule("")]
        areas = np.array([rule.cells(files.item, settings) for rule in rules])
        hours = np.array([rule.holds_at(self.start, seconds, self.rules.zone) for rule in rules])
        for number, rule in ((number, rule) for number, rule in enumerate(rules) if not rule.mute):
            threshold = rule.threshold or self.threshold
            steps = self._steps(rule, lowest_level(threshold, causes), areas[: number + 1], hours[: number + 1])
            for track in find_events(steps, threshold, causes, settings.step_seconds, files.grid[0], cuts):
                event = event_of(track, files.steps[track.moments], files.item.size, settings)._replace(rule=rule.name)
                is_large = rule.is_large_enough(event.x1 - event.x0, event.y1 - event.y0, files.item)
                # The next file may hold the rest of it.
                margin = min(track.box[0, 0], files.grid[0] - track.box[0, 1]) * settings.step_seconds
                is_cut = margin <= track.cause.rule.gap_between_files
                if is_large and (is_cut or self.rules.is_long_enough(rule.name, event.seconds)):
                    score = threshold if event.kind == MOVEMENT.name else event.peak_score
                    found.append((event._replace(peak_score=score), track))
        return sorted(found, key=lambda pair: pair[1].box[:, 0].tolist())

    def _steps(self, rule: Rule, level: float, areas: np.ndarray, hours: np.ndarray) -> Iterator[Step]:
        """The time steps with a peak above `level`, zeroed outside the cells to which the rule applies.

        `areas` (rule, y, x) and `hours` (rule, t) end with this rule. The earlier ones take precedence.
        """
        files, threshold = self.files, np.float32(rule.threshold or self.threshold)
        by_movement, is_fault = rule.movement and MOVEMENT.name in files.causes, np.isin(files.causes, FAULTS)
        for first, last in pairwise(files.edges):
            due = first + np.flatnonzero(
                ((files.steps["peak"][first:last] > level) | by_movement) & hours[-1, first:last]
            )
            if not (len(due) and files.is_kept(first, last)):
                continue
            maps = (
                files.map(name)[due] if wanted else [None] * len(due)
                for name, wanted in [("irregularity", True), ("causes", files.causes), ("moving", by_movement)]
            )
            for step, values, causes, moving in zip(due.tolist(), *maps, strict=True):
                own = area = areas[-1] & ~(taken := areas[:-1][hours[:-1, step]].any(axis=0))
                if taken.any():  # scores are pooled, so a thing in an earlier rule's area raises the cells around it
                    nearby = ndimage.maximum_filter(values * taken, 2 * max(4, min(taken.shape) // 6) + 1)
                    own = area & ((values > nearby) | (nearby <= level))
                if causes is not None and self.rules.rules:  # no rule hides a camera fault
                    own = np.where(is_fault[causes], not rule.name, own)
                values = values * own
                if moving is not None and (moves := area & (moving > 0) & (values <= threshold)).any():
                    # The score rises with the moving area, so the event peaks at the step with the most movement.
                    values = np.where(moves, threshold * (1.01 + round(moves.mean() ** 0.5 * 32) / 64), values)
                    causes = np.where(moves, np.uint8(files.causes.index(MOVEMENT.name)), causes)
                yield step, values, causes


def cells_to_pixels(boxes: np.ndarray, sizes: ArrayLike, settings: Settings, mirrored: ArrayLike = False) -> np.ndarray:
    """Convert boxes (n, (y, x), (start, stop)) from cells to the pixels of sources of `sizes` (n, 2), rounding out.

    A `mirrored` box is given in its source's mirror image, and is returned in the source itself.
    """
    sizes = np.reshape(sizes, (-1, 2))
    working = np.rint(sizes * settings.side / sizes.min(axis=1, keepdims=True))
    pixels = boxes * settings.descriptor.stride * (sizes / working)[:, :, None]
    outward = np.stack([np.floor(pixels[..., 0] + 1e-6), np.ceil(pixels[..., 1] - 1e-6)], axis=-1)
    inside = np.minimum(outward, sizes[:, :, None]).astype(np.int64)
    inside[:, 1] = np.where(np.reshape(mirrored, (-1, 1)), sizes[:, 1:] - inside[:, 1, ::-1], inside[:, 1])
    return inside


def source_mask(cells: np.ndarray, size: tuple[int, int], settings: Settings) -> np.ndarray:
    """Upsample maps (..., y, x) of cells to the pixels of a source of this size, by nearest neighbour."""
    rows, columns = (
        ((np.arange(length) + 0.5) * working / length // settings.descriptor.stride).astype(np.intp)
        for length, working in zip(size, settings.working_size(size), strict=True)
    )
    return cells.take(rows, axis=-2).take(columns, axis=-1)


def upsample_map(cells: np.ndarray, size: tuple[int, int], settings: Settings) -> np.ndarray:
    """Upsample a map (y, x) of cells to the pixels of a source of this size, bilinearly."""
    # The last cells may reach past the picture's edge.
    height, width = np.divide(settings.working_size(size), settings.descriptor.stride).tolist()
    return resize(cells, size, (height, width))


def _extent_columns(
    boxes: np.ndarray, steps: np.ndarray, size: tuple[int, int], settings: Settings
) -> dict[str, np.ndarray]:
    """The frames, seconds and pixels of boxes (n, (t, y, x), (start, stop)) of cells. Their times index `steps`."""
    first, last = steps[boxes[:, 0, 0]], steps[boxes[:, 0, 1] - 1]
    return {
        "start_frame": first["start_frame"],
        "end_frame": last["end_frame"],
        "start_seconds": first["start_seconds"],
        "end_seconds": last["end_seconds"],
        **_box_columns(cells_to_pixels(boxes[:, 1:], size, settings), ""),
    }


def _box_columns(pixels: np.ndarray, prefix: str) -> dict[str, np.ndarray]:
    return {f"{prefix}{axis}{end}": pixels[:, "yx".index(axis), end] for end in (0, 1) for axis in "xy"}


def region_columns(
    first: int, regions: np.ndarray, steps: np.ndarray, item: Item, reference: Contents
) -> dict[str, Any]:
    """The columns of `regions()` for a window that starts at time step `first`, from its REGION and STEP tables."""
    settings, box, shift = reference.settings, regions["box"], regions["shift"]
    numbers, of_region = np.unique(regions["item"], return_inverse=True)
    sources = [reference.items[number] for number in numbers]
    sizes = np.array([source.size for source in sources], np.int64).reshape(-1, 2)[of_region]
    source_box = box + shift[:, :, None]
    in_source = cells_to_pixels(source_box[:, 1:], sizes, settings, regions["mirrored"])
    starts, ends = source_box[:, 0].T * settings.step_seconds
    for number, source in enumerate(sources):
        if source.pauses:
            own = of_region == number
            starts[own] = source_seconds(starts[own], source.pauses)
            ends[own] = source_seconds(ends[own], source.pauses, is_end=True)
    pixels_per_cell = settings.descriptor.stride * min(item.size) / settings.side
    return {
        "reference": np.array([source.name for source in sources], object)[of_region],
        **{name: regions[name] for name in ("mirrored", "cells", "les", "length")},
        "shift_t": np.rint(shift[:, 0] * settings.step_seconds * item.frames / item.footage_seconds).astype(np.int64),
        "shift_y": np.rint(shift[:, 1] * pixels_per_cell).astype(np.int64),
        "shift_x": np.rint(shift[:, 2] * pixels_per_cell).astype(np.int64),
        **_extent_columns(box - np.array([[first], [0], [0]]), steps, item.size, settings),
        "reference_start_seconds": starts,
        "reference_end_seconds": ends,
        **_box_columns(in_source, "reference_"),
        "window": np.full(len(regions), first // settings.block[0]),
        "piece": np.arange(1, len(regions) + 1),
        **({"turn": regions["turn"].astype(np.int64)} if settings.turn else {}),
    }


def region_table(windows: Sequence[dict[str, Any]], start: float, end: float) -> "pd.DataFrame":
    """The rows of the windows' `region_columns` that overlap the seconds from `start` to `end`."""
    import pandas as pd

    table = pd.DataFrame({name: np.concatenate([window[name] for window in windows]) for name in windows[0]})
    return table[(table.start_seconds < end) & (table.end_seconds > start)].reset_index(drop=True)


def frame_steps(steps: np.ndarray, frames: int) -> np.ndarray:
    """For each source frame, the first row of a STEP table that covers it."""
    return np.asarray(steps["end_frame"].searchsorted(np.arange(frames)))


def frame_scores(steps: np.ndarray, frames: int) -> np.ndarray:
    """For each source frame, the highest peak of the rows of a STEP table that cover it."""
    counts = steps["end_frame"] - steps["start_frame"] + 1
    covered = np.arange(counts.sum()) + np.repeat(steps["start_frame"] - (counts.cumsum() - counts), counts)
    scores = np.zeros(frames, np.float32)
    np.maximum.at(scores, covered, np.repeat(steps["peak"], counts))
    return scores
