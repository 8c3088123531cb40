"""Events: what rises above the threshold, followed through time, with gaps bridged and flicker dropped."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

GAP_SECONDS = 1.0
FLICKER_SECONDS = 0.2
_SKIRT = 0.85  # a box takes in what stays above this share of the threshold
_NEAR_CELLS = 8


@dataclass
class Track:
    """A box (axis, (from, until)) of cells, the strongest cell in it, and the steps at which it was seen."""

    box: np.ndarray
    peak: float
    peak_cell: tuple[int, int, int]
    steps: set[int]
    recent: np.ndarray

    def absorb(self, other: "Track") -> None:
        # Only its latest place attracts more: a box around the whole path would swallow the picture.
        same_time = other.box[0, 1] == self.box[0, 1]
        later = other.recent if other.box[0, 1] > self.box[0, 1] else self.recent
        self.recent = _union(self.recent, other.recent) if same_time else later
        self.box, self.steps = _union(self.box, other.box), self.steps | other.steps
        if other.peak > self.peak:
            self.peak, self.peak_cell = other.peak, other.peak_cell


def find_events(
    frames: Iterable[tuple[int, np.ndarray]], threshold: float, step_seconds: float, item_steps: int
) -> list[Track]:
    """Events in order of time, from (time step, irregularity (y, x)) in order. Calm steps may be left out."""
    ended: list[Track] = []
    live: list[Track] = []
    for step, irregularity in frames:
        ended += [track for track in live if (step - track.box[0, 1]) * step_seconds > GAP_SECONDS]
        live = [track for track in live if (step - track.box[0, 1]) * step_seconds <= GAP_SECONDS]
        for spot in _spots(step, irregularity, threshold):
            near = [_is_near(track.recent, spot.recent) for track in live]
            joined = [track for track, is_near in zip(live, near, strict=True) if is_near] + [spot]
            for track in joined[1:]:
                joined[0].absorb(track)
            live = [track for track, is_near in zip(live, near, strict=True) if not is_near] + joined[:1]
    shortest = min(FLICKER_SECONDS / step_seconds, item_steps / 2)
    return sorted((track for track in ended + live if len(track.steps) >= shortest), key=lambda t: t.box[:, 0].tolist())


def _spots(step: int, irregularity: np.ndarray, threshold: float) -> Iterator[Track]:
    labels, _ = ndimage.label(irregularity > _SKIRT * threshold)
    areas = ndimage.find_objects(labels)
    for label in np.unique(labels[irregularity > threshold]):
        rows, columns = area = areas[label - 1]
        values = np.where(labels[area] == label, irregularity[area], 0)
        y, x = np.unravel_index(values.argmax(), values.shape)
        box = np.array([(step, step + 1), (rows.start, rows.stop), (columns.start, columns.stop)])
        yield Track(box, float(values.max()), (step, int(rows.start + y), int(columns.start + x)), {step}, box)


def _union(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.column_stack([np.minimum(first, second)[:, 0], np.maximum(first, second)[:, 1]])


def _is_near(first: np.ndarray, second: np.ndarray) -> bool:
    return bool((np.maximum(first, second)[1:, 0] - np.minimum(first, second)[1:, 1] <= _NEAR_CELLS).all())
