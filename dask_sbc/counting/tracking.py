"""Multi-object tracking: detections are assigned to tracks frame by frame, and tracks rejoined after an occlusion.

Distances are in units of the figure's height. An assignment is scored by its log-likelihood ratio in bits, from the
position and the colours. Only the last few seconds are held in memory, so footage may be of any length.
"""

from itertools import pairwise

import numpy as np

from dask_sbc.counting.detection import DETECTION

POSITION = np.dtype([("frame", "i8"), ("track", "i8"), ("component", "i2"), ("place", "f4", 2), ("height", "f4")])
"""A track's position in one source frame. The fields mean what they do in DETECTION."""
_WALKING_SPEED = 0.8  # heights a second
_POSITION_SIGMA, _VELOCITY_SIGMA = 0.07, 0.35  # of a detection, and of the change of velocity in a second
_BIRTH_AREA = 60.0  # square heights over which a new figure is equally likely to appear
_SAME_COLOUR, _OTHER_COLOUR = 12.0, 40.0  # the mean colour difference within one figure's track, and between two
_COLOUR_OUTLIERS = 0.1
_COAST, _OCCLUSION, _PROBATION = 0.45, 3.0, 8.0  # seconds to predict a missed track, to rejoin one, and to confirm one
_MISS_BITS = 1.5  # the penalty for each second that a figure is hidden
_CORRELATION_TIME = 0.5  # seconds; frames that are closer share their evidence
_MAX_BITS, _CONFIRM_BITS = 25.0, 15.0  # the most evidence from one detection, and the total that confirms a track
_MIN_TRAVEL = 0.15
"""A new figure must move by its height, or by this share of the picture's. An opened door or a flicker does not."""
_GROUP_RADIUS = 2.0  # heights
_LATENCY = _OCCLUSION + _PROBATION + 1
_SMOOTHING = 0.8  # seconds each way
_HISTORY = 32  # detections that a track keeps, for smoothing, after they have been reported


class _KalmanTrack:
    """One figure's latest detections and constant-velocity Kalman filter. Its `number` is 0 until it is confirmed."""

    def __init__(self, first: np.void, time: float, must_move: bool) -> None:
        self.found, self.times = [first], [time]
        self.place, self.velocity = first["place"].astype(float), np.zeros(2)
        self.covariance = _POSITION_SIGMA**2, 0.0, _WALKING_SPEED**2
        self.colours, self.height = first["colours"].astype(float), float(first["height"])
        self.origin = self.place if must_move else None
        self.bits, self.number = 0.0, 0

    def has_moved(self, enough: float) -> bool:
        """Whether the track has travelled far, and for longer than a fragment that splits off another figure does."""
        if self.origin is None:
            return True
        is_far = np.hypot(*(self.place - self.origin)) > min(enough, self.height)
        return bool(is_far and self.times[-1] - self.times[0] >= _CORRELATION_TIME)

    def predict(self, time: float) -> tuple[np.ndarray, tuple[float, float, float]]:
        """The position at a time, and the covariances position-position, position-velocity and velocity-velocity."""
        step, (pp, pv, vv), noise = time - self.times[-1], self.covariance, _VELOCITY_SIGMA**2
        covariance = pp + step * (2 * pv + step * (vv + step * noise / 3)), pv + step * (vv + step * noise / 2)
        return self.place + step * self.velocity, (*covariance, vv + step * noise)

    def add(self, one: np.void, time: float) -> None:
        place, (pp, pv, vv) = self.predict(time)
        total, error = pp + _POSITION_SIGMA**2, one["place"] - place
        self.place, self.velocity = place + pp / total * error, self.velocity + pv / total * error
        self.covariance = pp - pp * pp / total, pv - pp * pv / total, vv - pv * pv / total
        rate = max(1 / (len(self.found) + 1), min(0.5, (time - self.times[-1]) / 2))
        self.colours += rate * (one["colours"] - self.colours)
        self.height += 0.5 * (float(one["height"]) - self.height)
        self.found.append(one)
        self.times.append(time)
        if not self.number and time - self.times[0] > _PROBATION:
            del self.found[0], self.times[0]


class FigureTracker:
    """Tracks figures through consecutive runs of frames. Tracks are numbered from 1."""

    def __init__(self, picture_height: int) -> None:
        self._travel = _MIN_TRAVEL * picture_height
        self._tracks: list[_KalmanTrack] = []
        self._count, self._time, self._resumed, self._seconds = 0, 0.0, 0.0, -np.inf
        self._recent: list[tuple[int, float]] = []

    def update(self, detections: np.ndarray, frames: np.ndarray, seconds: np.ndarray) -> None:
        """Add the DETECTIONs of the next sampled frames, whose source numbers and times are given."""
        by_frame = np.split(detections, np.searchsorted(detections["frame"], frames[1:]))
        interval = float(np.median(np.diff(seconds))) if len(seconds) > 1 else _CORRELATION_TIME
        # Time is rescaled so that figures move at walking speed, also in a time lapse or if they are vehicles.
        speedup = max(1.0, _median_displacement(by_frame) / (_WALKING_SPEED * max(interval, 1e-3)))
        for frame, now, found in zip(frames.tolist(), seconds.tolist(), by_frame, strict=False):
            step = min(speedup * max(now - self._seconds, 1e-3), 2 * _LATENCY)
            before, self._time, self._seconds = self._time, self._time + step, now
            self._resumed = self._time if step > _OCCLUSION else self._resumed
            self._recent.append((frame, self._time))
            self._associate(found, before, min(speedup * interval / _CORRELATION_TIME, 1))
            self._confirm()

    def final_before(self) -> int:
        """The source frame before which later updates cannot change any position."""
        self._recent = self._recent[max(0, sum(time < self._time - _LATENCY for _, time in self._recent) - 2) :]
        return self._recent[0][0] if self._recent else 0

    def positions(self, start: int, stop: int, stride: int) -> np.ndarray:
        """The POSITIONs in a range of source frames, sampled at `stride`. A range can be taken only once."""
        parts = [np.zeros(0, POSITION)]
        for track in self._tracks:
            if track.number:
                found = _smoothed(np.array(track.found, DETECTION), np.array(track.times))
                first, last = found["frame"][0] - (stride - 1) // 2, found["frame"][-1] + stride // 2
                parts.append(_interpolate(found, np.arange(max(start, first), min(stop, last + 1)), track.number))
                spent = max(0, int(np.searchsorted(found["frame"], stop)) - _HISTORY)
                del track.found[:spent], track.times[:spent]
        self._tracks = [track for track in self._tracks if track.found[-1]["frame"] + stride >= stop]
        rows = np.concatenate(parts)
        return rows[np.lexsort((rows["track"], rows["frame"]))]

    def _associate(self, found: np.ndarray, before: float, evidence_weight: float) -> None:
        now = self._time
        self._tracks = [track for track in self._tracks if track.number or before - track.times[-1] <= _COAST]
        near = [track for track in self._tracks if before - track.times[-1] <= _COAST and now - before <= _OCCLUSION]
        owners = {}
        if near and len(found):
            places, covariances = zip(*(track.predict(now) for track in near), strict=True)
            heights, hidden = np.array([(track.height, before - track.times[-1]) for track in near]).T
            offsets = (np.array(places)[:, None] - found["place"]) / heights[:, None, None]
            bits = _position_bits(offsets, np.array(covariances)[:, :1] + _POSITION_SIGMA**2)
            bits += _colour_bits(np.array([track.colours for track in near]), found["colours"])
            bits += np.array([(track.number > 0) for track in near])[:, None] - _MISS_BITS * hidden[:, None]
            owners = {column: near[row] for row, column in _assign(bits)}
        for number, one in enumerate(found):
            if track := owners.get(number):
                track.add(one, now)
            else:
                self._tracks.append(track := _KalmanTrack(one, now, must_move=not self._could_be_hidden(one)))
            track.bits += evidence_weight * min(float(one["bits"]), _MAX_BITS)

    def _could_be_hidden(self, one: np.void) -> bool:
        """Whether a new figure may have been present already: at the start of the footage, or within a group."""
        others = (track for track in self._tracks if track.number and self._time - track.times[-1] <= _OCCLUSION)
        beside = sum(np.hypot(*(track.place - one["place"])) < _GROUP_RADIUS * one["height"] for track in others)
        return bool(self._time - self._resumed <= _COAST or beside > 1)

    def _confirm(self) -> None:
        """Number the tracks that have enough evidence: as the lost track that one continues, or else anew."""
        confirmed = [track for track in self._tracks if not track.number and track.bits >= _CONFIRM_BITS]
        if not confirmed:
            return
        lost = [track for track in self._tracks if track.number and 0 < self._time - track.times[-1] < _LATENCY]
        bits = np.array([_rejoin_bits(old, new) for old in lost for new in confirmed]).reshape(-1, len(confirmed))
        for row, column in _assign(bits):
            old, new = lost[row], confirmed[column]
            for one, time in zip(new.found, new.times, strict=True):
                if time > old.times[-1]:
                    old.add(one, time)
            new.number = old.number
            self._tracks.remove(new)
        for track in confirmed:
            if not track.number and track.has_moved(self._travel):
                track.number = self._count = self._count + 1


def _median_displacement(by_frame: list[np.ndarray]) -> float:
    """The median distance from a detection to the nearest one in the next frame, or 0 if there are too few."""
    distances = [
        np.linalg.norm(one["place"][:, None] - other["place"], axis=2).min(axis=1) / one["height"]
        for one, other in pairwise(by_frame)
        if len(one) and len(other)
    ]
    return float(np.median(np.concatenate(distances))) if len(distances) > 10 else 0.0


def _position_bits(offsets: np.ndarray, variance: np.ndarray | float) -> np.ndarray:
    """The log-likelihood ratio of prediction errors (..., 2). Student's t allows for misplaced feet."""
    density = (1 + np.square(offsets).sum(axis=-1) / (6 * variance)) ** -4 / (2 * np.pi * variance)
    return np.log2(_BIRTH_AREA * density)


def _colour_bits(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The log-likelihood ratio (n, m) that two sets of colours are one figure's. Occlusions cause outliers."""
    offsets = np.abs(ours[:, None] - theirs).mean(axis=2)
    odds = _OTHER_COLOUR / _SAME_COLOUR * np.exp(offsets / _OTHER_COLOUR - offsets / _SAME_COLOUR)
    return 2 * np.log2(_COLOUR_OUTLIERS + (1 - _COLOUR_OUTLIERS) * odds)


def _rejoin_bits(old: _KalmanTrack, new: _KalmanTrack) -> float:
    """The log-likelihood ratio that a new track continues a lost one, at their mean velocity across the gap."""
    gap = new.times[0] - old.times[-1]
    if not -_COAST < gap <= _OCCLUSION:
        return -np.inf
    offsets = new.found[0]["place"] - old.place - gap * (old.velocity + new.velocity) / 2
    variance = (
        8 * _POSITION_SIGMA**2 + gap**2 * (old.covariance[2] + new.covariance[2] + abs(gap) * _VELOCITY_SIGMA**2) / 4
    )
    colour_bits = _colour_bits(old.colours[None], new.colours[None]).item()
    return float(_position_bits(offsets / old.height, variance) + colour_bits - _MISS_BITS * max(gap, 0))


def _assign(bits: np.ndarray) -> list[tuple[int, int]]:
    """The one-to-one pairs (row, column) of the highest total bits. Pairs of 0 bits or less are left out."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and every command loads this module

    rows, columns = linear_sum_assignment(np.maximum(bits, 0), maximize=True)
    return [(int(row), int(column)) for row, column in zip(rows, columns, strict=True) if bits[row, column] > 0]


def _smoothed(found: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Smooth positions and heights by local linear regression. A half-hidden figure has few bits, and counts less."""
    offsets = times - times[:, None]
    weights = np.maximum(1 - np.square(offsets / _SMOOTHING), 0) ** 2 * found["bits"]
    total, first, second = ((weights * offsets**power).sum(axis=1, keepdims=True) for power in range(3))
    weights *= second + 1e-6 * total - first * offsets
    weights /= weights.sum(axis=1, keepdims=True)
    found["place"], found["height"] = weights @ found["place"], weights @ found["height"]
    return found


def _interpolate(found: np.ndarray, frames: np.ndarray, number: int) -> np.ndarray:
    rows = np.zeros(len(frames), POSITION)
    rows["frame"], rows["track"] = frames, number
    rows["component"] = found["component"][np.maximum(np.searchsorted(found["frame"], frames, "right") - 1, 0)]
    rows["place"] = np.transpose([np.interp(frames, found["frame"], axis) for axis in found["place"].T])
    rows["height"] = np.interp(frames, found["frame"], found["height"])
    return rows
