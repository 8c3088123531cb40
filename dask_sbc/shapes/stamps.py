"""A camera's prototypes drawn at every size, with the bits that placing one costs and saves."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from dask_sbc.shapes.figures import BODY, Figures

STRAY = 0.02
"""The chance that a pixel is foreground where no figure is."""
_CERTAIN = 0.95
UNIT, WHOLE_PIXEL = 64, 4096
"""Bits are integers, so that sums are exact: a pixel's in 1 / UNIT, and its weight in 1 / WHOLE_PIXEL."""
BIT = UNIT * WHOLE_PIXEL
_SIZE_STEP, _SIZES_AROUND, _SIZE_SPREAD = 1.05, 6, 0.07
_CELLS = 18.0
_PLACES_PER_HEIGHT = 8
_OUTLINE = 0.2


class Stamps(NamedTuple):
    """Each of S sizes of each of K prototypes, for frames of one size.

    Attributes
    ----------
    on, off : ndarray of int16
        All stamps end to end: the bits that each saves of a pixel that is foreground, and of one that is not.
    starts : (S, K) ndarray
        Where each stamp begins in those.
    layout : (S, 4) ndarray
        The figure's height, and the stamp's rows, columns, and rows above the foot.
    usual : (feet,) ndarray
        The usual size for each row of the foot, which may lie below the frame.
    prices : (feet, S) and component_prices : (K,) ndarray
        The bits of a figure's place and size, negative for a size that is not allowed there; and of its component.
    weights : (y,) ndarray
        What a pixel counts in each row. Neighbours repeat each other, so any figure counts as the same few cells.
    """

    on: np.ndarray
    off: np.ndarray
    starts: np.ndarray
    layout: np.ndarray
    usual: np.ndarray
    prices: np.ndarray
    component_prices: np.ndarray
    weights: np.ndarray


def stamps_of(figures: Figures) -> Stamps:
    (rows, columns), perspective = figures.size, figures.perspective
    expected = np.minimum(perspective.height(np.arange(rows + int(perspective.height(np.array(rows)) / 2))), 1.5 * rows)
    steps = np.log(expected / expected.min()) / math.log(_SIZE_STEP) + _SIZES_AROUND
    heights = expected.min() * _SIZE_STEP ** (np.arange(round(steps.max()) + _SIZES_AROUND + 1) - _SIZES_AROUND)
    layout = np.array([_layout(height, figures.means.shape[1:]) for height in heights])
    drawn = [drawn_at(mean, shape).clip(STRAY, _CERTAIN).ravel() for shape in layout[:, 1:3] for mean in figures.means]
    chances, starts = np.concatenate(drawn), np.cumsum([0, *map(len, drawn[:-1])]).reshape(len(heights), -1)
    on, off = (
        np.rint(UNIT * np.log2(odds)).astype(np.int16) for odds in (chances / STRAY, (1 - chances) / (1 - STRAY))
    )

    apart = np.arange(len(heights)) - steps[:, None]
    likelihoods = np.exp(-0.5 * (apart * math.log(_SIZE_STEP) / _SIZE_SPREAD) ** 2) + 1e-30
    places = (columns * (_PLACES_PER_HEIGHT / expected) ** 2).sum()
    prices = np.where(
        np.abs(apart) <= _SIZES_AROUND, np.log2(places * likelihoods.sum(axis=1)[:, None] / likelihoods), -1
    )

    middles = np.maximum.accumulate(np.arange(len(expected)) - expected / 2)
    areas = (
        figures.weights @ figures.means.sum(axis=(1, 2)) * (np.interp(np.arange(rows), middles, expected) / BODY) ** 2
    )
    whole = (BIT * prices, -BIT * np.log2(figures.weights), np.maximum(WHOLE_PIXEL * _CELLS / areas, 1))
    return Stamps(
        on, off, starts, layout, np.rint(steps).astype(np.int64), *(np.rint(one).astype(np.int64) for one in whole)
    )


def _layout(height: float, grid: tuple[int, ...]) -> tuple[int, int, int, int]:
    rows, columns = (max(1, round(side * height / BODY)) for side in grid)
    return round(height), rows, columns, round((rows + height) / 2)


def drawn_at(mean: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """A prototype at so many rows and columns."""
    return np.asarray(Image.fromarray(mean.astype(np.float32)).resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def sides_of(figures: Figures) -> np.ndarray:
    """How far (K, 2) each prototype's box reaches to the left and right of its middle, in heights of the figure."""
    is_reached = figures.means.max(axis=1) > _OUTLINE
    columns = is_reached.shape[1]
    return (
        np.asarray(np.c_[is_reached.argmax(axis=1), columns - is_reached[:, ::-1].argmax(axis=1)] - columns / 2) / BODY
    )
