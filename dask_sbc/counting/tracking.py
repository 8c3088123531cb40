"""Tracks: detections linked from frame to frame by assignment, and joined again after an occlusion.

Distances are in heights of the figure, and the worth of a link is in bits: what knowing a figure's past saves of its
place and its colours. Only the last few seconds are held, so footage may be of any length.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.optimize import linear_sum_assignment

from dask_sbc.counting.detections import DETECTION

POSITION = np.dtype([("frame", "i8"), ("track", "i8"), ("component", "i2"), ("place", "f4", 2), ("height", "f4")])
"""Where a track is in a source frame, as in DETECTION."""
_WALK = 0.8  # heights a second
_JITTER, _SWERVE = 0.07, 0.35  # of a placed foot, and of the velocity after a second
_ELSEWHERE = 60.0  # the square heights in which a new figure might as well appear
_SAME_COLOURS, _OTHER_COLOURS, _MISCOLOURED = 12.0, 40.0, 0.1
_COAST, _OCCLUSION, _PROBATION = 0.45, 3.0, 8.0  # seconds
_MISS_BITS = 1.5  # for each second that a figure is hidden
_LOOK, _MOST_BITS, _TRACK_BITS = 0.5, 25.0, 15.0
"""Frames that lie within _LOOK seconds repeat each other. A track is real once its figures have saved _TRACK_BITS."""
_ARRIVAL, _GROUP = 1.0, 2.0  # heights
"""A new figure must move by _ARRIVAL, which an opened door or a flicker does not. One need not that was there when the
footage began, or that may have been hidden in a group."""
_SETTLED = _OCCLUSION + _PROBATION + 1
_SMOOTHING = 0.8  # seconds each way
_RECENT = 32  # detections that a track keeps after they are handed over


@dataclass(eq=False)
class _Track:
    """The latest detections of one figure, and its motion by a Kalman filter. One on probation has the `number` 0."""

    found: list[np.void]
    times: list[float]
    place: np.ndarray
    velocity: np.ndarray
    spread: tuple[float, float, float]
    colours: np.ndarray
    height: float
    origin: np.ndarray | None
    bits: float = 0.0
    number: int = 0

    @classmethod
    def of(cls, one: np.void, time: float, must_arrive: bool) -> "_Track":
        place, colours = one["place"].astype(float), one["colours"].astype(float)
        spread, origin = (_JITTER**2, 0, _WALK**2), place if must_arrive else None
        return cls([one], [time], place, np.zeros(2), spread, colours, float(one["height"]), origin)

    def has_arrived(self) -> bool:
        return self.origin is None or bool(np.hypot(*(self.place - self.origin)) > _ARRIVAL * self.height)

    def expected(self, time: float) -> tuple[np.ndarray, tuple[float, float, float]]:
        """The place at a time; and the variance of that, its covariance with the velocity, and the velocity's."""
        step, (pp, pv, vv), noise = time - self.times[-1], self.spread, _SWERVE**2
        spread = pp + step * (2 * pv + step * (vv + step * noise / 3)), pv + step * (vv + step * noise / 2)
        return self.place + step * self.velocity, (*spread, vv + step * noise)

    def add(self, one: np.void, time: float) -> None:
        place, (pp, pv, vv) = self.expected(time)
        total, error = pp + _JITTER**2, one["place"] - place
        self.place, self.velocity = place + pp / total * error, self.velocity + pv / total * error
        self.spread = pp - pp * pp / total, pv - pp * pv / total, vv - pv * pv / total
        rate = max(1 / (len(self.found) + 1), min(0.5, (time - self.times[-1]) / 2))
        self.colours += rate * (one["colours"] - self.colours)
        self.height += 0.5 * (float(one["height"]) - self.height)
        self.found.append(one)
        self.times.append(time)
        if not self.number and time - self.times[0] > _PROBATION:
            del self.found[0], self.times[0]


class Tracker:
    """Follows figures through the frames that it is given in order. Tracks are numbered from 1."""

    def __init__(self) -> None:
        self._tracks: list[_Track] = []
        self._count, self._time, self._resumed, self._seconds = 0, 0.0, 0.0, -np.inf
        self._seen: list[tuple[int, float]] = []

    def follow(self, detections: np.ndarray, frames: np.ndarray, seconds: np.ndarray) -> None:
        """Take some frames that were looked at, with their times and all their DETECTIONs."""
        each = np.split(detections, np.searchsorted(detections["frame"], frames[1:]))
        usual = float(np.median(np.diff(seconds))) if len(seconds) > 1 else _LOOK
        haste = max(1.0, _usual_stride(each) / (_WALK * max(usual, 1e-3)))  # as in a time lapse, or among vehicles
        for frame, now, found in zip(frames.tolist(), seconds.tolist(), each, strict=False):
            step = min(haste * max(now - self._seconds, 1e-3), 2 * _SETTLED)
            before, self._time, self._seconds = self._time, self._time + step, now
            self._resumed = self._time if step > _OCCLUSION else self._resumed
            self._seen.append((frame, self._time))
            self._link(found, before, min(haste * usual / _LOOK, 1))
            self._confirm()

    def settled(self) -> int:
        """The source frame before which nothing will change any more."""
        self._seen = self._seen[max(0, sum(time < self._time - _SETTLED for _, time in self._seen) - 2) :]
        return self._seen[0][0] if self._seen else 0

    def positions(self, start: int, stop: int, stride: int) -> np.ndarray:
        """The POSITIONs in a range of source frames, of which one in `stride` was looked at. Ask once for each."""
        parts = [np.zeros(0, POSITION)]
        for track in self._tracks:
            if track.number:
                found = _smoothed(np.array(track.found, DETECTION), np.array(track.times))
                first, last = found["frame"][0] - (stride - 1) // 2, found["frame"][-1] + stride // 2
                parts.append(_between(found, np.arange(max(start, first), min(stop, last + 1)), track.number))
                spent = max(0, int(np.searchsorted(found["frame"], stop)) - _RECENT)
                del track.found[:spent], track.times[:spent]
        self._tracks = [track for track in self._tracks if track.found[-1]["frame"] + stride >= stop]
        rows = np.concatenate(parts)
        return rows[np.lexsort((rows["track"], rows["frame"]))]

    def _link(self, found: np.ndarray, before: float, share: float) -> None:
        now = self._time
        self._tracks = [track for track in self._tracks if track.number or before - track.times[-1] <= _COAST]
        near = [track for track in self._tracks if before - track.times[-1] <= _COAST and now - before <= _OCCLUSION]
        owners = {}
        if near and len(found):
            places, spreads = zip(*(track.expected(now) for track in near), strict=True)
            heights, hidden = np.array([(track.height, before - track.times[-1]) for track in near]).T
            apart = (np.array(places)[:, None] - found["place"]) / heights[:, None, None]
            worth = _nearness(apart, np.array(spreads)[:, :1] + _JITTER**2)
            worth += _likeness(np.array([track.colours for track in near]), found["colours"])
            worth += np.array([(track.number > 0) for track in near])[:, None] - _MISS_BITS * hidden[:, None]
            owners = {column: near[row] for row, column in _best_pairs(worth)}
        for number, one in enumerate(found):
            if track := owners.get(number):
                track.add(one, now)
            else:
                self._tracks.append(track := _Track.of(one, now, must_arrive=not self._may_have_been_there(one)))
            track.bits += share * min(float(one["bits"]), _MOST_BITS)

    def _may_have_been_there(self, one: np.void) -> bool:
        others = (track for track in self._tracks if track.number and self._time - track.times[-1] <= _OCCLUSION)
        beside = sum(np.hypot(*(track.place - one["place"])) < _GROUP * one["height"] for track in others)
        return bool(self._time - self._resumed <= _COAST or beside > 1)

    def _confirm(self) -> None:
        """Give each track that has proved real a number: that of a lost one which it continues, or a new one."""
        proved = [track for track in self._tracks if not track.number and track.bits >= _TRACK_BITS]
        if not proved:
            return
        lost = [track for track in self._tracks if track.number and 0 < self._time - track.times[-1] < _SETTLED]
        worth = np.array([[_continuation(old, new) for new in proved] for old in lost]).reshape(len(lost), len(proved))
        for row, column in _best_pairs(worth):
            old, new = lost[row], proved[column]
            for one, time in zip(new.found, new.times, strict=True):
                if time > old.times[-1]:
                    old.add(one, time)
            new.number = old.number
            self._tracks.remove(new)
        for track in proved:
            if not track.number and track.has_arrived():
                track.number = self._count = self._count + 1


def _usual_stride(each: list[np.ndarray]) -> float:
    """How far the nearest figure of the next frame lies from most figures."""
    strides = [
        np.linalg.norm(one["place"][:, None] - other["place"], axis=2).min(axis=1) / one["height"]
        for one, other in pairwise(each)
        if len(one) and len(other)
    ]
    return float(np.median(np.concatenate(strides))) if len(strides) > 10 else 0.0


def _nearness(apart: np.ndarray, variance: np.ndarray | float) -> np.ndarray:
    """The bits that a prediction saves of a place (..., 2). Student's tails allow for a misplaced foot."""
    density = (1 + np.square(apart).sum(axis=-1) / (6 * variance)) ** -4 / (2 * np.pi * variance)
    return np.asarray(np.log2(_ELSEWHERE * density))


def _likeness(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The bits (n, m) for two sets of colours being one figure's. In an occlusion they may be another's."""
    apart = np.abs(ours[:, None] - theirs).mean(axis=2)
    odds = _OTHER_COLOURS / _SAME_COLOURS * np.exp(apart / _OTHER_COLOURS - apart / _SAME_COLOURS)
    return np.asarray(2 * np.log2(_MISCOLOURED + (1 - _MISCOLOURED) * odds))


def _continuation(old: _Track, new: _Track) -> float:
    """The bits for a new track being a lost one, which would have crossed the gap at their mean velocity."""
    gap = new.times[0] - old.times[-1]
    if not -_COAST < gap <= _OCCLUSION:
        return -np.inf
    apart = new.found[0]["place"] - old.place - gap * (old.velocity + new.velocity) / 2
    variance = 8 * _JITTER**2 + gap**2 * (old.spread[2] + new.spread[2] + abs(gap) * _SWERVE**2) / 4
    likeness = _likeness(old.colours[None], new.colours[None]).item()
    return float(_nearness(apart / old.height, variance) + likeness - _MISS_BITS * max(gap, 0))


def _best_pairs(worth: np.ndarray) -> list[tuple[int, int]]:
    """The rows and columns, each used once, that are worth the most together."""
    rows, columns = linear_sum_assignment(np.maximum(worth, 0), maximize=True)
    return [
        (row, column) for row, column in zip(rows.tolist(), columns.tolist(), strict=True) if worth[row, column] > 0
    ]


def _smoothed(found: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Places and heights by a line through their neighbours. A half-hidden figure saved few bits, and counts less."""
    apart = times - times[:, None]
    weights = np.maximum(1 - np.square(apart / _SMOOTHING), 0) ** 2 * found["bits"]
    total, first, second = ((weights * apart**power).sum(axis=1, keepdims=True) for power in range(3))
    weights *= second + 1e-6 * total - first * apart
    weights /= weights.sum(axis=1, keepdims=True)
    found["place"], found["height"] = weights @ found["place"], weights @ found["height"]
    return found


def _between(found: np.ndarray, frames: np.ndarray, number: int) -> np.ndarray:
    rows = np.zeros(len(frames), POSITION)
    rows["frame"], rows["track"] = frames, number
    rows["component"] = found["component"][np.maximum(np.searchsorted(found["frame"], frames, "right") - 1, 0)]
    rows["place"] = np.transpose([np.interp(frames, found["frame"], axis) for axis in found["place"].T])
    rows["height"] = np.interp(frames, found["frame"], found["height"])
    return rows
