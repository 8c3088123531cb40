"""The mixture as a prior on regions of any size: code the bounding box, then every cell in it.

The prototypes are resampled to the box. Resampling the region to the model's grid would lose information, and
be no code.
"""

import math
from typing import NamedTuple

import numpy as np

from dask_sbc.jit import kernel

_MIN_PROBABILITY = 0.02
"""Means are kept this far from 0 and 1, so that one unexpected cell cannot cost more than the rest of a shape."""


class ShapePrior(NamedTuple):
    """A mixture as code lengths: −log2 π (K,), and the bits of an empty and a filled cell, (t, y, x, 2, K).

    With 2-D prototypes each time slice of a region is a mask of its own, with its own component.
    """

    component_bits: np.ndarray
    cell_bits: np.ndarray
    by_slice: bool

    @classmethod
    def of(cls, weights: np.ndarray, means: np.ndarray) -> "ShapePrior":
        """Build the prior from a mixture's weights (K,) and its means, (K, y, x) or (K, t, y, x)."""
        used = weights > 0
        filled = np.moveaxis(np.clip(means[used], _MIN_PROBABILITY, 1 - _MIN_PROBABILITY), 0, -1).astype(np.float64)
        bits = -np.log2(np.stack([1 - filled, filled], axis=-2))
        component_bits = -np.log2(weights[used] / weights.sum(dtype=np.float64))
        return cls(component_bits, np.array(bits, order="C", ndmin=5), means.ndim == 3)

    def lengths(self, labels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """length(s) = −log2 P(s) of each region: its box's corner and sides, and every cell in the box.

        Parameters
        ----------
        labels : (t, y, x) ndarray of int32
            A window of cells, with regions numbered 1..n and 0 elsewhere.
        boxes : (n, 3, 2) ndarray of int
            Each region's (start, stop) along t, y and x.

        Returns
        -------
        bits : (n,) ndarray

        Examples
        --------
        The corner is one of two cells, a width of 2 has the probability 1/3, and each cell costs a bit.

        >>> prior = ShapePrior.of(np.ones(1), np.full((1, 4, 4), 0.5))
        >>> prior.lengths(np.ones((1, 1, 2), np.int32), np.array([[(0, 1), (0, 1), (0, 2)]])).round(2)
        array([4.58])
        """
        bits = np.full(len(boxes), math.log2(labels.size))  # the box's corner
        for axis, size in enumerate(labels.shape):  # a side of length n has a probability in proportion to 1 / n
            bits += np.log2((boxes[:, axis, 1] - boxes[:, axis, 0]) * (1 / np.arange(1, size + 1)).sum())
        _add_cell_bits(labels, boxes, self, bits)
        return bits


@kernel
def _add_cell_bits(labels: np.ndarray, boxes: np.ndarray, prior: ShapePrior, bits: np.ndarray) -> None:
    table, costs = prior.cell_bits, prior.component_bits.copy()
    for region in range(len(boxes)):
        t0, y0, x0 = boxes[region, 0, 0], boxes[region, 1, 0], boxes[region, 2, 0]
        depth, height, width = boxes[region, 0, 1] - t0, boxes[region, 1, 1] - y0, boxes[region, 2, 1] - x0
        for t in range(depth):
            at_t = (2 * t + 1) * table.shape[0] // (2 * depth)  # the prototype's pixel under the cell's centre
            for y in range(height):
                at_y = (2 * y + 1) * table.shape[1] // (2 * height)
                for x in range(width):
                    at_x = (2 * x + 1) * table.shape[2] // (2 * width)
                    filled = np.int64(labels[t0 + t, y0 + y, x0 + x] == region + 1)
                    for k in range(len(costs)):
                        costs[k] += table[at_t, at_y, at_x, filled, k]
            if prior.by_slice or t == depth - 1:
                least, total = costs.min(), 0.0
                for k in range(len(costs)):
                    total += 2.0 ** (least - costs[k])
                    costs[k] = prior.component_bits[k]
                bits[region] += least - math.log2(total)
