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


class _Trail:
    """The spots of one event so far. Only its latest place attracts more, or a long path would swallow the picture."""

    def __init__(self, spots: list[Track], latest: np.ndarray) -> None:
        self.spots, self.latest = spots, latest

    def absorb(self, other: "_Trail") -> None:
        self.spots += other.spots
        end = max(self.latest[0, 1], other.latest[0, 1])
        self.latest = _union([box for box in (self.latest, other.latest) if box[0, 1] == end])

    def is_near(self, spot: Track) -> bool:
        gaps = np.maximum(self.latest, spot.box)[1:, 0] - np.minimum(self.latest, spot.box)[1:, 1]
        return bool((gaps <= _NEAR_CELLS).all())

    def track(self) -> Track:
        strongest = max(self.spots, key=lambda spot: spot.peak)
        box = _union([spot.box for spot in self.spots if spot.peak >= _CORE * strongest.peak])
        box[0] = _union([spot.box for spot in self.spots])[0]
        return strongest._replace(box=box)


def find_events(
    frames: Iterable[tuple[int, np.ndarray]], threshold: float, step_seconds: float, item_steps: int
) -> list[Track]:
    """Events in order of time, from (time step, irregularity (y, x)) in order. Calm steps may be left out."""
    ended: list[_Trail] = []
    live: list[_Trail] = []
    for step, irregularity in frames:
        ended += [trail for trail in live if (step - trail.latest[0, 1]) * step_seconds > GAP_SECONDS]
        live = [trail for trail in live if (step - trail.latest[0, 1]) * step_seconds <= GAP_SECONDS]
        for spot in _spots(step, irregularity, threshold):
            first, *others = [*(trail for trail in live if trail.is_near(spot)), _Trail([spot], spot.box)]
            for other in others:
                first.absorb(other)
            live = [*(trail for trail in live if trail is not first and trail not in others), first]
    shortest = min(FLICKER_SECONDS / step_seconds, item_steps / 2) - 1e-9
    lasting = (trail for trail in ended + live if len({spot.peak_cell[0] for spot in trail.spots}) >= shortest)
    return sorted((trail.track() for trail in lasting), key=lambda track: track.box[:, 0].tolist())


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
