"""The null model p0(d): a mixture of Gaussians with diagonal covariance. Its components are the kinds of cell.

A small share of it is a loose match to one of their means. Without that tail, a cell unlike the whole reference would
be so improbable that any piece at all explained it better, and noise would have more evidence than a true match.
"""

import math
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.distance import squared_distance
from dask_sbc.composition.match_model import loose_match_bits
from dask_sbc.jit import kernel

KINDS = 16
MIN_VARIANCE = 1.0
"""Descriptors are whole numbers, so no density may be sharper than their spacing."""
TAIL_SHARE = 0.04
_BATCH = 128
_NEGLIGIBLE_BITS = 24  # a term this far below the largest is lost in float32


class NullModel(NamedTuple):
    """Weights (kinds,), means and variances (kinds, dimensions)."""

    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    def evaluate(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return −log2 p0 and the most probable kind of each descriptor in (..., dimensions)."""
        peak_bits = 0.5 * np.log2(2 * np.pi * self.variances).sum(axis=1) - np.log2((1 - TAIL_SHARE) * self.weights)
        curvature = 0.5 / math.log(2) / self.variances
        rows = np.ascontiguousarray(cells).reshape(-1, cells.shape[-1])
        bits, kinds = np.empty(len(rows), np.float32), np.empty(len(rows), np.uint8)
        peak_bits, means, curvature = (a.astype(np.float32) for a in (peak_bits, self.means, curvature))
        _mixture_bits(rows, peak_bits, means, curvature, bits, kinds)
        tail = TAIL_SHARE / len(means) * np.exp2(-loose_match_bits(rows.shape[1]))
        _add_tail(rows, np.rint(self.means).clip(0, 255).astype(np.uint8, order="C"), tail, bits)
        return bits.reshape(cells.shape[:-1]), kinds.reshape(cells.shape[:-1])


def fit_null_model(cells: np.ndarray) -> NullModel:
    """Fit to a sample of descriptors, (n, dimensions)."""
    from sklearn.mixture import GaussianMixture

    kinds = min(KINDS, len(np.unique(cells, axis=0)))
    mixture = GaussianMixture(
        kinds,
        covariance_type="diag",
        reg_covar=MIN_VARIANCE,
        tol=0.05,
        max_iter=500,
        init_params="k-means++",
        random_state=0,
    )
    mixture.fit(np.resize(cells, (max(len(cells), 2), cells.shape[1])).astype(np.float64))
    return NullModel(mixture.weights_, mixture.means_, mixture.covariances_)


@kernel
def _mixture_bits(
    cells: np.ndarray,
    peak_bits: np.ndarray,
    means: np.ndarray,
    curvature: np.ndarray,
    bits: np.ndarray,
    kinds: np.ndarray,
) -> None:
    count, dimensions = cells.shape
    # A batch is transposed so that the innermost loop runs over cells, and vectorises.
    values = np.zeros((dimensions, _BATCH), np.float32)
    costs = np.empty((len(means), _BATCH), np.float32)
    for start in range(0, count, _BATCH):
        size = min(_BATCH, count - start)
        for i in range(size):
            for d in range(dimensions):
                values[d, i] = cells[start + i, d]
        for k in range(len(means)):
            for i in range(_BATCH):
                costs[k, i] = peak_bits[k]
            for d in range(dimensions):
                mean, weight = means[k, d], curvature[k, d]
                for i in range(_BATCH):
                    offset = values[d, i] - mean
                    costs[k, i] += offset * offset * weight
        for i in range(size):
            best, least = 0, costs[0, i]
            for k in range(1, len(means)):
                if costs[k, i] < least:
                    best, least = k, costs[k, i]
            total = np.float32(1)
            for k in range(len(means)):
                if k != best and costs[k, i] - least < _NEGLIGIBLE_BITS:
                    total += np.exp2(least - costs[k, i])
            bits[start + i] = least - np.log2(total)
            kinds[start + i] = best


@kernel
def _add_tail(cells: np.ndarray, centres: np.ndarray, tail: np.ndarray, bits: np.ndarray) -> None:
    """`tail` is the density that each centre adds on each shell around it."""
    felt_from = -np.log2(tail[0] * len(centres)) - _NEGLIGIBLE_BITS
    for i in range(len(cells)):
        if bits[i] > felt_from:
            density = np.exp2(-np.float64(bits[i]))
            for k in range(len(centres)):
                density += tail[np.uint32(np.sqrt(np.float32(squared_distance(cells, i, centres, k))))]
            bits[i] = -np.log2(density)
