"""The usual figure of one camera: its size at each place, and the prototypes of its shape."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.shapes.perspective import Perspective

BODY, MARGIN, WIDEST = 32, 2, 160
"""On the grid of figures, a figure is BODY rows tall, with MARGIN rows above and below. The middle is its centroid."""
_SINGLE = 0.7, 1.4  # times the usual area
_RARE = 0.02


class Figures(NamedTuple):
    """The `perspective` in frames of this `size`, and the `weights` (K,) and `means` (K, y, x) of single figures."""

    size: tuple[int, int]
    perspective: Perspective
    weights: np.ndarray
    means: np.ndarray


def upright_mask(blob: np.ndarray) -> np.ndarray:
    """A mask that is cropped to its blob, on the grid of figures (BODY + 2 MARGIN, WIDEST)."""
    scale, middle = len(blob) / BODY, np.nonzero(blob)[1].mean()
    smooth = ndimage.uniform_filter(np.pad(blob, 1).astype(np.float32), 2 * int(scale / 2) + 1, mode="constant")
    offset = (0.5 - MARGIN) * scale + 0.5, (0.5 - WIDEST / 2) * scale + middle + 1
    return np.asarray(ndimage.affine_transform(smooth, [scale] * 2, offset, (BODY + 2 * MARGIN, WIDEST), order=1) > 0.5)


def narrowed(masks: np.ndarray) -> np.ndarray:
    """Masks (n, y, WIDEST) without the columns on both sides that hardly any of them reaches."""
    reached = np.flatnonzero(masks.any(axis=1).mean(axis=0) > _RARE)
    spare = max(0, min(reached[0], WIDEST - 1 - reached[-1]) - MARGIN)
    return masks[:, :, spare : WIDEST - spare]


def single_figures(weights: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Which components are one figure. That of a pair covers much more than the usual one, and a fragment's less."""
    areas = means.sum(axis=(1, 2))
    ratios = areas / np.quantile(areas, 0.5, weights=weights, method="inverted_cdf")
    return np.asarray((ratios > _SINGLE[0]) & (ratios < _SINGLE[1]) & (weights >= _RARE))
