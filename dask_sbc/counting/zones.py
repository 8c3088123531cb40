"""Statistics of tracks: boxes, counts and dwell times in zones, crossings of lines, and a summary for the page."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dask_sbc.counting.tracking import POSITION

Line = tuple[float, float, float, float]
"""x0, y0, x1, y1."""
FRAME = np.dtype([("frame", "i8"), ("start", "f8"), ("end", "f8"), ("is_usable", "?")])
"""A source frame with its times in seconds. It is not usable if it does not show the scene."""
MAP_CELL = 4
_MAX_CUT_OFF = 0.1  # of a figure's width
_HYSTERESIS = 0.15  # heights, so that a figure that stands on a line does not cross it again and again
_NEAR_SIDE = 0.6  # heights
_CURVE_POINTS, _BUSIEST_SECONDS = 600, 20.0


class Crossing(NamedTuple):
    """A track's crossing of a line. `line` counts from 1, and `direction` is left, right, up or down in the picture."""

    track: int
    line: int
    frame: int
    seconds: float
    direction: str


@dataclass
class Visit:
    """One track's time in view. `seconds` has its dwell time in the whole picture, and then in each zone."""

    track: int
    first_frame: int
    start: float
    seconds: np.ndarray
    last_frame: int = 0
    end: float = 0.0
    last: Any = None
    """Its latest POSITION."""
    sides: dict[int, tuple[float, np.ndarray, tuple[int, float] | None]] = field(default_factory=dict)
    """For each line: the side that it was last clearly on, its latest point in `_line_coordinates`, and the frame and
    second at which it last stepped over the line between its ends."""


class ZoneCounter:
    """Counts tracks in zones (masks) and across lines, through consecutive runs of frames. All share one pixel grid."""

    def __init__(self, zones: Sequence[np.ndarray], lines: Sequence[Line], width: int) -> None:
        self._zones, self._lines, self._width = zones, lines, width
        self._visits: dict[int, Visit] = {}

    def update(self, frames: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, list[Crossing]]:
        """Add FRAMEs with their POSITIONs. Returns the counts (frames, whole picture + zones), and the crossings."""
        rows = positions["frame"] - frames["frame"][0]
        in_zones = (zone[_foot_pixels(positions, zone.shape)] for zone in self._zones)
        is_within = np.column_stack([np.ones(len(rows), bool), *in_zones])
        crossings: list[Crossing] = []
        for track in np.unique(positions["track"]).tolist():
            own = positions["track"] == track
            seen = frames[rows[own]]
            new = Visit(track, int(seen["frame"][0]), float(seen["start"][0]), np.zeros(is_within.shape[1]))
            visit = self._visits.setdefault(track, new)
            if visit is new and new.first_frame:
                self._crossings(visit, seen[:1], self._beyond_side(positions[own][:1]))
            visit.last = positions[own][-1:]
            visit.last_frame, visit.end = int(seen["frame"][-1]), float(seen["end"][-1])
            visit.seconds += (seen["end"] - seen["start"]) @ is_within[own]
            crossings += self._crossings(visit, seen, positions[own])
        counts = np.transpose([np.bincount(rows[column], minlength=len(frames)) for column in is_within.T])
        return counts, sorted(crossings, key=lambda crossing: crossing.frame)

    def pop_ended(self, before: int, end: int) -> tuple[list[Visit], list[Crossing]]:
        """Remove the visits that ended `before` this frame. Returns them, and the lines that they cross on leaving.

        A visit that lasts until the frame `end` is cut off by the end of the footage, and does not leave.
        """
        visits = sorted(self._visits.values(), key=lambda visit: visit.last_frame)
        ended = [self._visits.pop(visit.track) for visit in visits if visit.last_frame < before]
        crossings = []
        for visit in (visit for visit in ended if visit.last_frame < end):
            frames = np.array([(visit.last_frame, visit.end, visit.end, True)], FRAME)
            crossings += self._crossings(visit, frames, self._beyond_side(visit.last))
        return ended, crossings

    def _beyond_side(self, position: np.ndarray) -> np.ndarray:
        """Move a first or last position near the picture's side out of the picture. Cut-off figures are not seen."""
        beyond, x, height = position.copy(), position["place"][0, 0], position["height"][0]
        if min(x, self._width - x) < _NEAR_SIDE * height:
            beyond["place"][0, 0] = -height if 2 * x < self._width else self._width + height
        return beyond

    def _crossings(self, visit: Visit, frames: np.ndarray, positions: np.ndarray) -> list[Crossing]:
        """A crossing counts once the figure is clear of the line, and has the time at which it stepped over."""
        crossings = []
        for number, line in enumerate(self._lines, 1):
            points = _line_coordinates(line, positions["place"])
            side, (u0, v0), stepped = visit.sides.get(number, (0.0, points[0], None))
            for row, (u1, v1) in enumerate(points.tolist()):
                if (v0 > 0) != (v1 > 0):
                    is_between = 0 <= (u0 * v1 - u1 * v0) / (v1 - v0) <= 1
                    stepped = frames[["frame", "start"]][row].item() if is_between else None
                if abs(v1) > _HYSTERESIS * positions["height"][row]:
                    if side * v1 < 0 and stepped:
                        frame, seconds = stepped
                        crossings.append(Crossing(visit.track, number, frame, seconds, directions_of(line)[v1 > 0]))
                    side = v1
                u0, v0 = u1, v1
            visit.sides[number] = side, points[-1], stepped
        return crossings


class ActivitySummary(NamedTuple):
    """What the page shows of an item. Its size does not grow with the footage.

    Attributes
    ----------
    curve : (n, 4) ndarray
        For each run of frames: its start in seconds, its usable frames, the sum of their counts, and the highest.
    visited : (y, x) ndarray
        The seconds for which figures stood in each square of MAP_CELL working pixels.
    frames, positions : ndarray
        The FRAMEs and POSITIONs of the busiest few seconds.
    """

    curve: np.ndarray
    visited: np.ndarray
    frames: np.ndarray
    positions: np.ndarray

    @classmethod
    def empty(cls, frames: int, size: tuple[int, int]) -> "ActivitySummary":
        curve = np.tile([np.inf, 0, 0, 0], (min(frames, _CURVE_POINTS), 1))
        return cls(curve, np.zeros(-(-np.array(size) // MAP_CELL)), np.zeros(0), np.zeros(0, POSITION))

    def including(self, frames: np.ndarray, counts: np.ndarray, positions: np.ndarray, total: int) -> "ActivitySummary":
        """Add some of the item's `total` frames. The curve and the map are changed in place."""
        points, counts = frames["frame"] * len(self.curve) // total, counts * frames["is_usable"]
        np.minimum.at(self.curve[:, 0], points, frames["start"])
        np.add.at(self.curve[:, 1:3], points, np.c_[frames["is_usable"], counts])
        np.maximum.at(self.curve[:, 3], points, counts)
        lengths, rows = frames["end"] - frames["start"], positions["frame"] - frames["frame"][0]
        y, x = _foot_pixels(positions, tuple(MAP_CELL * side for side in self.visited.shape))
        np.add.at(self.visited, (y // MAP_CELL, x // MAP_CELL), lengths[rows])

        shown = min(len(frames), max(1, round(_BUSIEST_SECONDS / np.median(lengths))))
        sums = np.cumsum(np.r_[0, counts])
        first = int((sums[shown:] - sums[:-shown]).argmax())
        busiest = positions[(rows >= first) & (rows < first + shown)]
        if len(self.frames) and len(busiest) <= len(self.positions):
            return self
        return self._replace(frames=frames[first : first + shown], positions=busiest)


def boxes_of(positions: np.ndarray, extents: np.ndarray) -> np.ndarray:
    """x0, y0, x1, y1 of POSITIONs or DETECTIONs, given `FigureModel.extents`. They may reach out of the frame."""
    (x, foot), height = positions["place"].T, positions["height"]
    left, right = extents[positions["component"]].T
    return np.column_stack([x + left * height, foot - height, x + right * height, foot])


def is_in_view(detections: np.ndarray, extents: np.ndarray, width: int) -> np.ndarray:
    """Flags for the detections that lie almost wholly between the frame's sides. Others are unreliable."""
    left, _, right, _ = boxes_of(detections, extents).T
    return np.maximum(-left, right - width) <= _MAX_CUT_OFF * (right - left)


def directions_of(line: Line) -> tuple[str, str]:
    """The names of a crossing to the left of a line, as seen along it, and to its right.

    >>> directions_of((0, 5, 9, 5)), directions_of((5, 0, 5, 9))
    (('up', 'down'), ('right', 'left'))
    """
    across, down = line[2] - line[0], line[3] - line[1]
    if abs(across) > abs(down):
        return ("up", "down") if across > 0 else ("down", "up")
    return ("right", "left") if down > 0 else ("left", "right")


def _foot_pixels(positions: np.ndarray, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The row and column of the pixel on which each figure stands, clipped to a frame of this size."""
    x, foot = np.rint(positions["place"]).astype(int).T
    return (foot - 1).clip(0, size[0] - 1), x.clip(0, size[1] - 1)


def _line_coordinates(line: Line, points: np.ndarray) -> np.ndarray:
    """For each point, its position along the line from 0 to 1, and its distance to the line's right in pixels."""
    start, along = np.array(line[:2]), np.subtract(line[2:], line[:2])
    normal = np.array([-along[1], along[0]]) / np.hypot(*along)
    return (points - start) @ np.c_[along / (along @ along), normal]
