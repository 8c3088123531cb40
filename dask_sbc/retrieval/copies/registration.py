"""Fitting the box, speed and shift under which a query lies in a source."""

from typing import NamedTuple

import numpy as np

from dask_sbc.imaging.filters import blur
from dask_sbc.retrieval.copies.thumbnails import Box, Frames, Thumbnails, shrunk

SPEEDS = 0.5, 2.0
_MAX_MISFIT, _MIN_GAIN = 0.3, 0.1
_MARGIN = 1.5  # pixels at a picture's edge, where the blur mixes in what the other side lacks
_SETTLED = 0.05
_MIN_SIDE = 0.2


class Framing(NamedTuple):
    """The query's frame lies in `box` of the source's. `query` and `source` are what each shows between its bars."""

    box: Box
    query: Box
    source: Box

    @property
    def shared(self) -> Box:
        """The part of the source's frame that both show."""
        return self.box.part(self.query).within(self.source)

    def window(self, size: tuple[int, int]) -> tuple[slice, slice]:
        """The rows and columns of a source's thumbnail that both show."""
        top, bottom, left, right = np.multiply(self.shared, np.repeat(size, 2))
        margin = min(_MARGIN, min(size) / 16)
        return tuple(
            slice(round(low + margin), max(round(high - margin), 0)) for low, high in ((top, bottom), (left, right))
        )  # type: ignore[return-value]


class Line(NamedTuple):
    """At `time` the query shows the source's `source_time`, and plays `speed` times as fast."""

    time: float
    source_time: float
    speed: float = 1.0

    def source_times(self, times: np.ndarray) -> np.ndarray:
        return np.asarray(self.source_time + self.speed * (times - self.time))

    def moved(self, later: float, faster: float) -> "Line":
        speed = np.clip(self.speed + faster, 0.9 * SPEEDS[0], 1.1 * SPEEDS[1])
        return Line(self.time, self.source_time + float(later), float(speed))


class Alignment(NamedTuple):
    """How a query lies in a source. Its grey levels change by `gain` for each of the source's."""

    framing: Framing
    line: Line
    gain: float | None = None


def register(
    query: Frames, source: Thumbnails, times: np.ndarray, alignment: Alignment, blurs: tuple[float, ...]
) -> Alignment | None:
    """Adjust an alignment until the query's frames at these times fit the source. None if they cannot be made to.

    Each Gauss-Newton step is taken under the next of `blurs`, since more blur reaches farther. A single frame fits
    only the box. Several also fit the shift and the speed, which on a plain background can stand in for the box.
    """
    (framing, line, gain), size, number = alignment, source.size, 0
    frames = query.at(times, source.blur / line.speed)
    y, x = ((np.arange(side, dtype=np.float32) + 0.5) / side for side in size)
    while number < len(blurs):
        rows, columns = framing.window(size)
        if min(rows.stop - rows.start, columns.stop - columns.start) < max(3, _MIN_SIDE * min(size)):
            return None
        planes = np.stack([shrunk(frames, framing.box, size), *source.at(line.source_times(times))])[..., rows, columns]
        planes = blur(np.ascontiguousarray(planes), blurs[number]) if blurs[number] else planes
        ours, theirs, rates = planes - planes.mean(axis=(2, 3), keepdims=True)
        down, across = np.gradient(theirs, axis=(1, 2))
        rates = rates * np.float32(source.period * (len(times) > 1))
        ramp = (times - line.time).astype(np.float32)[:, None, None]
        edges = down * (1 - y[rows, None]), down * y[rows, None], across * (1 - x[columns]), across * x[columns]
        terms = np.stack([theirs, np.ones_like(ours), *edges, rates, rates * ramp]).reshape(8, -1)
        solution, misfit = _robust_fit(terms, ours.ravel(), (down**2 + across**2).ravel(), gain)
        if not (gain := float(solution[0])) > _MIN_GAIN:
            return None
        # What the query shows at a place and time, the source shows so many pixels and steps further on.
        moves = np.clip(solution[2:] / gain, -3, 3)
        box = Box(*(np.array(Box()) + moves[:4] / np.repeat(size, 2)).tolist()).part(framing.box)
        framing, line = framing._replace(box=box), line.moved(*moves[4:] * source.period)
        is_settled = np.abs(moves).max() < _SETTLED * (1 + 2 * blurs[number])
        number += blurs[number:].count(blurs[number]) if is_settled else 1
    return Alignment(framing, line, gain) if misfit < _MAX_MISFIT else None


def _robust_fit(
    terms: np.ndarray, values: np.ndarray, slopes: np.ndarray, gain: float | None
) -> tuple[np.ndarray, float]:
    """Least squares that passes over what no small move explains, such as a logo. The first term's weight is the gain.

    It returns the terms' weights, and the share of the values' energy that they leave.
    """
    if gain is None:
        ours, theirs = (np.subtract(*np.quantile(one, [0.8, 0.2])) + 1 for one in (values, terms[0]))
        gain = float(ours / theirs)
    errors = values - gain * terms[0]
    errors = (errors - np.median(errors[::5])) ** 2
    for _ in range(2):
        weights = 1 / (1 + errors / (6 * float(np.median(errors[::5])) + 1 + gain**2 * slopes)) ** 2
        weighted = terms * weights
        moments = (weighted @ terms.T).astype(np.float64)
        damping = 1e-6 + 1e-3 * np.r_[0, 0, [moments.diagonal()[2:].mean()] * (len(terms) - 2)]
        solution = np.linalg.solve(moments + np.diag(damping), weighted @ values)
        errors = (values - solution.astype(np.float32) @ terms) ** 2
    return solution, float((weights @ errors) / (weights @ values**2 + 1e-6))
