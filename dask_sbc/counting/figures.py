"""Learning a camera's usual figure from blobs: its height at each row of the frame, and the prototypes of its shape."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.imaging.background import ON, STRONG, Background, interior_blobs
from dask_sbc.imaging.resampling import resize

MIN_HEIGHT = 10
"""A figure of fewer pixels has no usable shape."""
BODY, MARGIN, WIDEST = 32, 2, 160
"""A normalised figure is BODY rows tall, with MARGIN rows above and below, and at most WIDEST columns wide."""
_CLOSING = 5, 3  # or a belt of the ground's colour would cut a figure in two
_MIN_AREA, _MIN_FILL, _MIN_STRONG = 40, 0.3, 0.25
_RANSAC_TRIALS = 400
_HEIGHT_SIGMA, _BULK_SIGMA = 0.08, 0.18  # of the logarithms, among lone figures
_INLIER_SIGMAS = 2.0
_RIDGE = 5.0  # pixels; feet whose rows differ by less say little of the slope
_SLOPES = -0.1, 1.5
_SMALLER = 0.6
"""The least height of a figure for a camera at eye level, as a share of the 5% quantile. Smaller blobs are heads."""
_SINGLE_AREAS = 0.7, 1.4  # times the median area
_RARE = 0.02
_OUTLINE_PROBABILITY = 0.2


class Perspective(NamedTuple):
    """On level ground a figure's height in pixels is linear in the row of its feet.

    Where it would be under `least`, no figure stands. `usual` is the median height, if it is known.
    """

    at_top: float
    slope: float
    least: float = 0.0
    usual: float = 0.0

    def height(self, foot: np.ndarray) -> np.ndarray:
        return np.asarray(np.maximum(self.at_top + self.slope * foot, max(MIN_HEIGHT, self.least)))


class FigureModel(NamedTuple):
    """The `perspective` in frames of this `size`, and the `weights` (K,) and `means` (K, y, x) of single figures."""

    size: tuple[int, int]
    perspective: Perspective
    weights: np.ndarray
    means: np.ndarray

    def render(self, component: int, height: float) -> np.ndarray:
        """A prototype (y, x) with its margins, resized so that the figure is `height` pixels tall."""
        rows, columns = (max(1, round(side * height / BODY)) for side in self.means.shape[1:])
        return resize(self.means[component], (rows, columns))

    def extents(self) -> np.ndarray:
        """The left and right edges (K, 2) of each prototype, from its middle and in units of the figure's height."""
        is_inside = self.means.max(axis=1) > _OUTLINE_PROBABILITY
        half = is_inside.shape[1] / 2
        return np.c_[is_inside.argmax(axis=1) - half, half - is_inside[:, ::-1].argmax(axis=1)] / BODY


def fit_perspective(blobs: np.ndarray) -> tuple[Perspective, np.ndarray]:
    """Fit the perspective by RANSAC, and return it with flags (n,) for its inliers, which are the lone figures.

    `blobs` (n, 4) has the row below each blob, its middle column, its height and its area, in pixels. Fragments and
    groups come in all sizes, so only lone figures share one line and one bulk (area over height squared). Small blobs
    count less, and so do those that recur in one place.
    """
    foot, x, height, area = blobs.T.astype(float)
    bulk, cell = np.log(area / height**2), np.median(height) / 2
    _, cells, crowding = np.unique(np.c_[foot, x] // cell, axis=0, return_inverse=True, return_counts=True)
    weights = height / np.sqrt(crowding[cells])

    def residuals(line: Perspective, usual: float) -> np.ndarray:
        return np.hypot(np.log(height / line.height(foot)) / _HEIGHT_SIGMA, (bulk - usual) / _BULK_SIGMA)

    def support(line: Perspective, usual: float) -> np.ndarray:
        return weights * np.exp(-0.5 * residuals(line, usual) ** 2)

    def regress(rows: np.ndarray | slice, weights: np.ndarray) -> tuple[Perspective, float]:
        mean_foot, mean_height, usual = (np.average(one[rows], weights=weights) for one in (foot, height, bulk))
        offsets = foot[rows] - mean_foot
        variance = np.average(offsets**2, weights=weights) + _RIDGE**2
        slope = np.clip(np.average(offsets * height[rows], weights=weights) / variance, *_SLOPES)
        return Perspective(float(mean_height - slope * mean_foot), float(slope)), float(usual)

    pairs = np.random.default_rng(0).choice(len(blobs), (_RANSAC_TRIALS, 2), p=weights / weights.sum())
    best = max((regress(pair, np.ones(2)) for pair in pairs), key=lambda trial: support(*trial).sum())
    for _ in range(10):
        best = regress(slice(None), support(*best) + 1e-12)
    is_lone = residuals(*best) < _INLIER_SIGMAS
    small, usual = np.quantile(height[is_lone] if is_lone.any() else height, [0.05, 0.5]).tolist()
    return best[0]._replace(least=_SMALLER * small * min(1, max(0, best[0].slope)), usual=usual), is_lone


def solid_blobs(frame: np.ndarray, background: Background) -> Iterator[tuple[tuple[float, ...], np.ndarray]]:
    """The blobs that may each be one whole figure. Leaves and ripples give ragged and faint ones, which are left out.

    Each comes as its measures for `fit_perspective`, and its normalised mask.
    """
    classes = background.classify(frame)
    is_on = classes >= ON
    majority = ndimage.uniform_filter(is_on * np.uint8(90), 3) > 45
    for (rows, columns), blob in interior_blobs(ndimage.grey_closing(majority, _CLOSING), margin=2):
        mask = blob & is_on[rows, columns]
        area, strong = int(mask.sum()), (classes[rows, columns][mask] == STRONG).sum()
        if len(mask) >= MIN_HEIGHT and area >= max(_MIN_AREA, _MIN_FILL * mask.size) and strong >= _MIN_STRONG * area:
            yield (rows.stop, (columns.start + columns.stop) / 2, len(mask), area), _normalise_blob(mask)


def _normalise_blob(blob: np.ndarray) -> np.ndarray:
    """Scale a cropped mask to BODY rows, and centre it by its centroid on a grid of (BODY + 2 MARGIN, WIDEST)."""
    scale, middle = len(blob) / BODY, np.nonzero(blob)[1].mean()
    smooth = ndimage.uniform_filter(np.pad(blob, 1).astype(np.float32), 2 * int(scale / 2) + 1, mode="constant")
    offset = (0.5 - MARGIN) * scale + 0.5, (0.5 - WIDEST / 2) * scale + middle + 1
    return ndimage.affine_transform(smooth, [scale] * 2, offset, (BODY + 2 * MARGIN, WIDEST), order=1) > 0.5


def trim_columns(masks: np.ndarray) -> np.ndarray:
    """Crop normalised masks (n, y, WIDEST) equally on both sides, by the columns that hardly any of them reaches."""
    reached = np.flatnonzero(masks.any(axis=1).mean(axis=0) > _RARE)
    spare = max(0, min(reached[0], WIDEST - 1 - reached[-1]) - MARGIN)
    return masks[:, :, spare : WIDEST - spare]


def single_figures(weights: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Flags (K,) for the components that are one figure. Pairs and fragments have an area far from the median."""
    areas = means.sum(axis=(1, 2))
    ratios = areas / np.quantile(areas, 0.5, weights=weights, method="inverted_cdf")
    return (ratios > _SINGLE_AREAS[0]) & (ratios < _SINGLE_AREAS[1]) & (weights >= _RARE)
