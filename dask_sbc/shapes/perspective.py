"""How the height of a scene's usual figure depends on the row of its foot, learned from blobs of any sort."""

from typing import NamedTuple

import numpy as np

MIN_HEIGHT = 10
"""The pixels under which a figure has no shape to speak of."""
_TRIALS = 400
_HEIGHT_SPREAD, _BULK_SPREAD = 0.08, 0.18  # of the logarithms, among lone figures
_LONE = 2.0  # spreads
_LEVEL = 5.0  # pixels: feet that lie closer together than this say little of the slope
_SLOPES = -0.1, 1.5


class Blob(NamedTuple):
    """A patch of foreground, in pixels. `foot` is the row below it, and `x` its middle."""

    foot: float
    x: float
    height: float
    width: float
    area: float


class Perspective(NamedTuple):
    """On level ground a figure's height is linear in the row of its foot."""

    at_top: float
    slope: float

    def height(self, foot: np.ndarray) -> np.ndarray:
        return np.asarray(np.maximum(self.at_top + self.slope * foot, MIN_HEIGHT))


def fit_perspective(blobs: np.ndarray) -> tuple[Perspective, np.ndarray]:
    """The perspective, and which of the blobs (n, 5) are lone figures.

    Fragments and groups come in all sizes, and lone figures in one. So RANSAC seeks the line, and the bulk (area over
    height squared), that the most blobs share. Small blobs count less, and so do those that keep to one place.
    """
    foot, x, height, _, area = blobs.T.astype(float)
    bulk, cell = np.log(area / height**2), np.median(height) / 2
    _, places, crowding = np.unique(np.c_[foot, x] // cell, axis=0, return_inverse=True, return_counts=True)
    weights = height / np.sqrt(crowding[places])

    def misfits(line: Perspective, usual: float) -> np.ndarray:
        return np.asarray(np.hypot(np.log(height / line.height(foot)) / _HEIGHT_SPREAD, (bulk - usual) / _BULK_SPREAD))

    def shares(line: Perspective, usual: float) -> np.ndarray:
        return np.asarray(weights * np.exp(-0.5 * misfits(line, usual) ** 2))

    def fitted(chosen: np.ndarray | slice, weights: np.ndarray) -> tuple[Perspective, float]:
        middle, tall, usual = (np.average(one[chosen], weights=weights) for one in (foot, height, bulk))
        apart = foot[chosen] - middle
        slope = np.average(apart * height[chosen], weights=weights) / (
            np.average(apart**2, weights=weights) + _LEVEL**2
        )
        slope = np.clip(slope, *_SLOPES)
        return Perspective(float(tall - slope * middle), float(slope)), float(usual)

    pairs = np.random.default_rng(0).choice(len(blobs), (_TRIALS, 2), p=weights / weights.sum())
    best = max((fitted(pair, np.ones(2)) for pair in pairs), key=lambda trial: shares(*trial).sum())
    for _ in range(10):
        best = fitted(slice(None), shares(*best) + 1e-12)
    return best[0], misfits(*best) < _LONE
