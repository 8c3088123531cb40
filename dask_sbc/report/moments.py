"""The moments of an item that get pictures: its events, or else its peak."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.composition.reference_index import Area
from dask_sbc.detection.takes import take_around
from dask_sbc.media.timeline import long_pauses
from dask_sbc.store.extents import Event
from dask_sbc.store.records import Settings
from dask_sbc.store.result import Scored
from dask_sbc.store.windows import ItemFiles

_COMPARED_EVENTS = 20
_COMPARED_SECONDS, _LEAD_SECONDS = 4.0, 0.5
_PEAK_SKIRT = 0.75


class Moment(NamedTuple):
    """An event or peak to show: its box of cells `area`, the time steps of its `clip`, and the `step` of its peak.

    `compared` is the part of the clip that is held against the reference, and `area` is cut to it. It is empty for the
    weaker ones of very many events. `event` is the event's id, or None for a peak that is no event.
    """

    event: str | None
    score: float
    step: int
    area: Area
    clip: range
    compared: range
    is_of_its_place: bool = False

    def surroundings(self, cells: int, grid: tuple[int, int, int]) -> Area:
        """The area with so many cells around it. What is odd only for its place needs the whole picture."""
        (t, y, x), cells = self.area, max(grid[1:]) if self.is_of_its_place else cells
        return t, _widened(y, cells, grid[1]), _widened(x, cells, grid[2])


def moments_of(scored: Scored, events: Sequence[Event], files: ItemFiles, settings: Settings) -> list[Moment]:
    """The item's `events` in the order of time, or its peak if it has none."""
    steps = files.steps
    if events:
        strongest = sorted(events, key=lambda event: -event.peak_score)[:_COMPARED_EVENTS]
        moments = {event: _of_event(event, scored, steps, settings) for event in in_order(events)}
        return [one if event in strongest else one._replace(compared=range(0)) for event, one in moments.items()]
    step = int(steps["peak"].argmax())
    values = files.map("irregularity")[step] if files.is_kept(step, step + 1) else np.ones(scored.grid[1:])
    labels, _ = ndimage.label(values >= _PEAK_SKIRT * values.max())
    y, x = ndimage.find_objects(labels)[labels.flat[values.argmax()] - 1]
    during = _widened(slice(step, step + 1), round(_LEAD_SECONDS / settings.step_seconds), len(steps))
    return [_with_clip(None, scored.score, step, (during, y, x), scored, settings)]


def in_order(events: Sequence[Event]) -> list[Event]:
    """By time, and the strongest first among those that begin together."""
    return sorted(events, key=lambda event: (event.start_seconds, -event.peak_score))


def _of_event(event: Event, scored: Scored, steps: np.ndarray, settings: Settings) -> Moment:
    during = np.flatnonzero((steps["start_frame"] >= event.start_frame) & (steps["end_frame"] <= event.end_frame))
    if not len(during):  # an earlier scoring found it, at a higher rate
        during = np.flatnonzero(steps["start_frame"] <= event.end_frame)[-1:]
    away = np.abs(steps["start_frame"][during].astype(int) - event.peak_frame)
    at_peak = during[away == away.min()]  # a slow source's frame lasts several steps
    step = int(at_peak[np.abs(steps["peak"][at_peak] - event.peak_score).argmin()])
    down, across = np.divide(settings.working_size(scored.item.size), scored.item.size) / settings.descriptor.stride
    y, x = (
        slice(start := min(round(low * cells), limit - 1), min(max(round(high * cells), start + 1), limit))
        for low, high, cells, limit in (
            (event.y0, event.y1, down, scored.grid[1]),
            (event.x0, event.x1, across, scored.grid[2]),
        )
    )
    area = slice(int(during[0]), int(during[-1]) + 1), y, x
    moment = _with_clip(event.id, event.peak_score, step, area, scored, settings)
    return moment._replace(is_of_its_place=event.kind in ("place", "still"))


def _with_clip(event: str | None, score: float, step: int, area: Area, scored: Scored, settings: Settings) -> Moment:
    during, y, x = area
    whole = _widened(during, round(_LEAD_SECONDS / settings.step_seconds), scored.grid[0])
    take = take_around(step, long_pauses(scored.item.pauses, settings.step_seconds, scored.grid[0]), scored.grid[0])
    whole = slice(max(whole.start, take.start), min(whole.stop, take.stop))
    length = min(whole.stop - whole.start, max(1, round(_COMPARED_SECONDS / settings.step_seconds)))
    start = min(max(step - length // 2, whole.start), whole.stop - length)
    during = slice(max(during.start, start), min(during.stop, start + length))
    return Moment(event, score, step, (during, y, x), range(whole.start, whole.stop), range(start, start + length))


def _widened(span: slice, margin: int, limit: int) -> slice:
    return slice(max(0, span.start - margin), min(limit, span.stop + margin))
