"""Events: what rises above the threshold, followed through time, with gaps bridged and flicker dropped."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

GAP_SECONDS = 1.0
FLICKER_SECONDS = 0.2
_SKIRT = 0.85
"""A spot takes in what stays above this share of the threshold."""
_CORE = 0.65
"""A box leaves out what is below this share of its peak, since pooling spreads a strong spot far."""
_NEAR_CELLS = 8


class Track(NamedTuple):
    """A box (axis, (from, until)) of cells, and the strongest cell in it."""

    box: np.ndarray
    peak: float
    peak_cell: tuple[int, int, int]

    @property
    def moments(self) -> list[int]:
        """Its first, peak and last time step."""
        return [int(self.box[0, 0]), self.peak_cell[0], int(self.box[0, 1]) - 1]


class Trail:
    """The spots of one event so far. Only its latest place attracts more, or a long path would swallow the picture.

    Its size does not grow with its length: spots of one strength share a box, and strengths are quantised.
    """

    def __init__(self, spot: Track, flicker_steps: float) -> None:
        self._flicker_steps = flicker_steps
        self.latest, self.first = spot.box, spot.peak_cell[0]
        self.merged_into: Trail | None = None
        self._strongest, self._boxes, self._steps = spot, {spot.peak: spot.box}, {self.first}

    @property
    def steps(self) -> int:
        """In how many time steps it was seen, up to a count that is beyond any flicker."""
        return len(self._steps)

    def absorb(self, other: "Trail") -> None:
        other.merged_into, self.first = self, min(self.first, other.first)
        self._strongest = max(self._strongest, other._strongest, key=lambda spot: spot.peak)
        for peak, box in other._boxes.items():
            self._boxes[peak] = _union([box, self._boxes.get(peak, box)])
        if len(self._steps) < self._flicker_steps:
            self._steps |= other._steps
        end = max(self.latest[0, 1], other.latest[0, 1])
        self.latest = _union([box for box in (self.latest, other.latest) if box[0, 1] == end])

    def is_near(self, spot: Track) -> bool:
        gaps = np.maximum(self.latest, spot.box)[1:, 0] - np.minimum(self.latest, spot.box)[1:, 1]
        return bool((gaps <= _NEAR_CELLS).all())

    def track(self) -> Track:
        box = _union([box for peak, box in self._boxes.items() if peak >= _CORE * self._strongest.peak])
        box[0] = self.first, self.latest[0, 1]
        return self._strongest._replace(box=box)


class Tracker:
    """Follows what rises above a threshold, one time step after another. `live` holds the trails that may go on."""

    def __init__(self, threshold: float, step_seconds: float) -> None:
        self._threshold, self._step_seconds = threshold, step_seconds
        self._flicker_steps = FLICKER_SECONDS / step_seconds
        self.live: list[Trail] = []

    def add(self, step: int, irregularity: np.ndarray) -> list[Trail]:
        """Take in the map (y, x) of a later time step, and return the trails that ended before it."""
        ended = [trail for trail in self.live if (step - trail.latest[0, 1]) * self._step_seconds > GAP_SECONDS]
        self.live = [trail for trail in self.live if trail not in ended]
        if irregularity.max() > self._threshold:
            for spot in _spots(step, irregularity, self._threshold):
                first, *others = [
                    *(trail for trail in self.live if trail.is_near(spot)),
                    Trail(spot, self._flicker_steps),
                ]
                for other in others:
                    first.absorb(other)
                self.live = [*(trail for trail in self.live if trail is not first and trail not in others), first]
        return ended

    def is_established(self, trail: Trail, item_steps: int) -> bool:
        """Whether a trail has lasted too long to be flicker, in an item of so many time steps."""
        return trail.steps >= min(self._flicker_steps, item_steps / 2) - 1e-9


def find_events(
    frames: Iterable[tuple[int, np.ndarray]], threshold: float, step_seconds: float, item_steps: int
) -> list[Track]:
    """Events in order of time, from (time step, irregularity (y, x)) in order. Calm steps may be left out."""
    tracker = Tracker(threshold, step_seconds)
    trails = [trail for step, irregularity in frames for trail in tracker.add(step, irregularity)] + tracker.live
    tracks = (trail.track() for trail in trails if tracker.is_established(trail, item_steps))
    return sorted(tracks, key=lambda track: track.box[:, 0].tolist())


def _spots(step: int, irregularity: np.ndarray, threshold: float) -> Iterator[Track]:
    labels, _ = ndimage.label(irregularity > _SKIRT * threshold)
    areas = ndimage.find_objects(labels)
    for label in np.unique(labels[irregularity > threshold]):
        rows, columns = area = areas[label - 1]
        values = np.where(labels[area] == label, irregularity[area], 0)
        y, x = np.unravel_index(values.argmax(), values.shape)
        core = np.argwhere(values >= _CORE * values.max()) + np.array([rows.start, columns.start])
        box = np.array([(step, step + 1), *zip(core.min(axis=0), core.max(axis=0) + 1, strict=True)])
        yield Track(box, float(values.max()), (step, int(rows.start + y), int(columns.start + x)))


def _union(boxes: list[np.ndarray]) -> np.ndarray:
    return np.column_stack([np.min(boxes, axis=0)[:, 0], np.max(boxes, axis=0)[:, 1]])
