"""What tracks add up to: boxes, counts in zones, dwell times, and crossings of lines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

Line = tuple[float, float, float, float]
"""x0, y0, x1, y1."""
FRAME = np.dtype([("frame", "i8"), ("start", "f8"), ("end", "f8"), ("is_usable", "?")])
"""A source frame with its times in seconds. One that does not show the scene is not usable."""
_SLIVER = 0.1
_CLEAR = 0.15  # heights: a figure that stands on a line must not cross it again and again


class Crossing(NamedTuple):
    """`line` counts from 0. `direction` is left, right, up or down in the picture."""

    track: int
    line: int
    frame: int
    seconds: float
    direction: str


@dataclass
class Visit:
    """One track's time in view, and the `seconds` that it spent in all and in each zone."""

    track: int
    first_frame: int
    start: float
    seconds: np.ndarray
    last_frame: int = 0
    end: float = 0.0
    beside: dict[int, np.ndarray] = field(default_factory=dict)
    """For each line, the last place that lay clear of it, as `_along_and_across` gives it."""


class Census:
    """Takes the POSITIONs of consecutive runs of frames. Zones are masks (y, x), and lines are in the same pixels."""

    def __init__(self, zones: Sequence[np.ndarray], lines: Sequence[Line]) -> None:
        self._zones, self._lines = zones, lines
        self._open: dict[int, Visit] = {}

    def take(self, frames: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, list[Crossing]]:
        """The counts (frames, 1 + zones), the whole picture's first, and the crossings in these FRAMEs."""
        rows = positions["frame"] - frames["frame"][0]
        is_within = np.column_stack([np.ones(len(rows), bool), *(_holds(zone, positions) for zone in self._zones)])
        crossings = []
        for track in np.unique(positions["track"]).tolist():
            own = positions["track"] == track
            seen = frames[rows[own]]
            new = Visit(track, int(seen["frame"][0]), float(seen["start"][0]), np.zeros(is_within.shape[1]))
            visit = self._open.setdefault(track, new)
            visit.last_frame, visit.end = int(seen["frame"][-1]), float(seen["end"][-1])
            visit.seconds += (seen["end"] - seen["start"]) @ is_within[own]
            for number, line in enumerate(self._lines):
                for row, direction in _crossed(visit, number, line, positions[own]):
                    frame, seconds = seen[["frame", "start"]][row].item()
                    crossings.append(Crossing(track, number, frame, seconds, direction))
        counts = np.transpose([np.bincount(rows[column], minlength=len(frames)) for column in is_within.T])
        return counts, sorted(crossings, key=lambda crossing: crossing.frame)

    def ended(self, before: int) -> list[Visit]:
        """Hand over the visits whose last frame lies before this one."""
        over = [visit for visit in self._open.values() if visit.last_frame < before]
        return [self._open.pop(visit.track) for visit in sorted(over, key=lambda visit: visit.last_frame)]


def boxes_of(positions: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """x0, y0, x1, y1 of POSITIONs or DETECTIONs, given `sides_of` the figures. They may reach out of the frame."""
    (x, foot), height = positions["place"].T, positions["height"]
    left, right = sides[positions["component"]].T
    return np.column_stack([x + left * height, foot - height, x + right * height, foot])


def is_in_view(detections: np.ndarray, sides: np.ndarray, width: int) -> np.ndarray:
    """Whether the frame's sides cut off no more than a sliver of each. Less than a figure may be part of anything."""
    left, _, right, _ = boxes_of(detections, sides).T
    return np.asarray(np.maximum(-left, right - width) <= _SLIVER * (right - left))


def footprints(positions: np.ndarray, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The row and column of the pixel on which each figure stands, or of the nearest in a frame of this size."""
    x, foot = np.rint(positions["place"]).astype(int).T
    return (foot - 1).clip(0, size[0] - 1), x.clip(0, size[1] - 1)


def _holds(zone: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.asarray(zone[footprints(positions, zone.shape)])


def _along_and_across(line: Line, places: np.ndarray) -> np.ndarray:
    """For each place, its share of the way along a line, and its pixels to the line's right."""
    start, way = np.array(line[:2]), np.subtract(line[2:], line[:2])
    return np.asarray((places - start) @ np.c_[way / (way @ way), np.array([-way[1], way[0]]) / np.hypot(*way)])


def _crossed(visit: Visit, number: int, line: Line, positions: np.ndarray) -> Iterator[tuple[int, str]]:
    places = _along_and_across(line, positions["place"])
    for row in np.flatnonzero(np.abs(places[:, 1]) > _CLEAR * positions["height"]).tolist():
        before, now = visit.beside.get(number, places[row]), places[row]
        visit.beside[number] = now
        if before[1] * now[1] < 0 and 0 <= (before[0] * now[1] - now[0] * before[1]) / (now[1] - before[1]) <= 1:
            yield row, directions_of(line)[int(now[1] > 0)]


def directions_of(line: Line) -> tuple[str, str]:
    """The names of a crossing to the left of a line, as seen along it, and to its right.

    >>> directions_of((0, 5, 9, 5)), directions_of((5, 0, 5, 9))
    (('up', 'down'), ('right', 'left'))
    """
    across, down = line[2] - line[0], line[3] - line[1]
    if abs(across) > abs(down):
        return ("up", "down") if across > 0 else ("down", "up")
    return ("right", "left") if down > 0 else ("left", "right")
