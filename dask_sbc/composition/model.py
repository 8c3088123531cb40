"""The probability model: the encoder of descriptors, the match model p1(d | r) and the null model p0(d).

p1 is a mixture of isotropic Gaussians around the reference's descriptor r. It is tabulated by *shell*, the integer
part of the distance between d and r. p0 is a Gaussian mixture with a wide tail around each component.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp

from dask_sbc.composition.index import KeyModel, squared_distance
from dask_sbc.jit import inner, kernel

WIDTHS = 2.0 ** np.arange(-0.5, 6.1, 0.5)
"""The standard deviations of p1's Gaussians in descriptor steps, from a near-exact copy to an unrelated cell."""
_MIN_LOOSE_WIDTH = 8
_SMOOTHING = 0.02  # share of each component's weight that is spread over all widths


@cache
def _log_profiles(dimensions: int) -> np.ndarray:
    """(widths, shells): each width's log density, normalised over every shell that two byte vectors can fall in."""
    outer = np.arange(1, int(255 * math.sqrt(dimensions)) + 2, dtype=np.float64)
    log_unit_ball = dimensions / 2 * math.log(math.pi) - gammaln(dimensions / 2 + 1)
    log_volumes = log_unit_ball + dimensions * np.log(outer) + np.log1p(-((1 - 1 / outer) ** dimensions))
    profiles = -0.5 * ((outer - 0.5) / WIDTHS[:, None]) ** 2
    return profiles - logsumexp(profiles + log_volumes, axis=1, keepdims=True)


def match_bits(weights: np.ndarray, dimensions: int) -> np.ndarray:
    """Tabulate the match model.

    Parameters
    ----------
    weights : (components, len(WIDTHS)) ndarray
        The mixture weights for each null-model component of r. Rows sum to 1.
    dimensions : int
        Of a descriptor.

    Returns
    -------
    bits : (components, shells) ndarray of float32
        −log2 p1(d | r), by r's component and the integer part of ‖d − r‖.

    Examples
    --------
    A near-exact copy costs fewer bits than a distant match.

    >>> table = match_bits(np.full((1, len(WIDTHS)), 1 / len(WIDTHS)), dimensions=16)
    >>> bool(table[0, 1] < table[0, 100])
    True
    """
    profiles = _log_profiles(dimensions)
    highest = profiles.max(axis=0)
    log_density = highest + np.log(np.einsum("kw,ws->ks", weights, np.exp(profiles - highest)))
    return (-log_density / math.log(2)).astype(np.float32)


@cache
def loose_match_bits(dimensions: int) -> np.ndarray:
    """−log2 of an even mixture of the wide profiles, for each shell."""
    wide = _log_profiles(dimensions)[WIDTHS >= _MIN_LOOSE_WIDTH]
    return (logsumexp(wide, axis=0) - math.log(len(wide))) / -math.log(2)


def fit_width_weights(shells: np.ndarray, components: np.ndarray, component_count: int, dimensions: int) -> np.ndarray:
    """Weights (components, widths) from the shells of held-out matches and their reference cells' components."""
    profiles = _log_profiles(dimensions)
    responsibility = np.exp(profiles - logsumexp(profiles, axis=0))
    counts = np.zeros((component_count, profiles.shape[1]))
    np.add.at(counts, (components, shells), 1)
    weights = counts @ responsibility.T + 1 / len(WIDTHS)
    return (1 - _SMOOTHING) * weights / weights.sum(axis=1, keepdims=True) + _SMOOTHING / len(WIDTHS)


COMPONENTS = 16
MIN_VARIANCE = 1.0
"""Descriptors are whole numbers, so no density may be sharper than their spacing."""
TAIL_SHARE = 0.04
_BATCH = 128
_NEGLIGIBLE_BITS = 24  # a term this far below the largest is lost in float32
_EXP_SERIES = tuple(np.float32(1 / math.factorial(n)) for n in range(7, -1, -1))


class NullModel(NamedTuple):
    """p0(d), a diagonal Gaussian mixture: weights (components,), means and variances (components, dimensions)."""

    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    def evaluate(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate the null model.

        Parameters
        ----------
        cells : (..., dimensions) ndarray of uint8

        Returns
        -------
        bits : (...) ndarray of float32
            −log2 p0(d).
        components : (...) ndarray of uint8
            Each descriptor's most probable component.

        Examples
        --------
        At the mean of a unit Gaussian, each of 16 dimensions costs log2(2π) / 2 bits.

        >>> null = NullModel(np.ones(1), np.full((1, 16), 128.0), np.ones((1, 16)))
        >>> null.evaluate(np.full((1, 16), 128, np.uint8))[0].round()
        array([21.], dtype=float32)
        """
        peak_bits = 0.5 * np.log2(2 * np.pi * self.variances).sum(axis=1) - np.log2((1 - TAIL_SHARE) * self.weights)
        curvature = 0.5 / math.log(2) / self.variances
        rows = np.ascontiguousarray(cells).reshape(-1, cells.shape[-1])
        peak_bits, means, curvature = (a.astype(np.float32) for a in (peak_bits, self.means, curvature))
        bits, components = _mixture_bits(rows, peak_bits, means, curvature)
        tail_bits = loose_match_bits(rows.shape[1]) - math.log2(TAIL_SHARE / len(means))
        _add_tail(rows, np.rint(self.means).clip(0, 255).astype(np.uint8, order="C"), tail_bits, bits)
        return bits.reshape(cells.shape[:-1]), components.reshape(cells.shape[:-1])


def fit_null_model(cells: np.ndarray) -> NullModel:
    """Fit to a sample of descriptors, (n, dimensions)."""
    from sklearn.mixture import GaussianMixture

    components = min(COMPONENTS, len(np.unique(cells, axis=0)))
    mixture = GaussianMixture(
        components,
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
    cells: np.ndarray, peak_bits: np.ndarray, means: np.ndarray, curvature: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    count, dimensions = cells.shape
    bits, components = np.empty(count, np.float32), np.empty(count, np.uint8)
    # A batch is transposed so that the innermost loop runs over cells, and vectorises.
    values = np.zeros((dimensions, _BATCH), np.float32)
    costs, best = np.empty((len(means), _BATCH), np.float32), np.zeros(_BATCH, np.int32)
    least, total = np.empty(_BATCH, np.float32), np.empty(_BATCH, np.float32)
    for start in range(0, count, _BATCH):
        size = min(_BATCH, count - start)
        for i in range(size):
            for d in range(dimensions):
                values[d, i] = cells[start + i, d]
        for k in range(len(means)):
            for i in range(_BATCH):
                costs[k, i] = peak_bits[k]
            for d in range(0, dimensions, 2):
                mean, weight = means[k, d], curvature[k, d]
                next_mean, next_weight = means[k, d + 1], curvature[k, d + 1]
                for i in range(_BATCH):
                    offset, next_offset = values[d, i] - mean, values[d + 1, i] - next_mean
                    costs[k, i] = costs[k, i] + offset * offset * weight + next_offset * next_offset * next_weight
        _add_densities(costs, least, total)
        best[:] = len(means) - 1
        for k in range(len(means)):
            for i in range(_BATCH):
                best[i] = min(best[i], np.int32(k + len(means) * (costs[k, i] > least[i])))
        for i in range(size):
            bits[start + i], components[start + i] = least[i] - np.log2(total[i]), best[i]
    return bits, components


@inner
def _add_densities(costs: np.ndarray, least: np.ndarray, total: np.ndarray) -> None:
    """The two parts of a log-sum-exp over `costs` (terms, _BATCH): their minimum, and Σ 2^(minimum − cost).

    With many dimensions the densities themselves would underflow.
    """
    for i in range(_BATCH):
        least[i], total[i] = np.inf, 0
    for k in range(len(costs)):
        for i in range(_BATCH):
            least[i] = costs[k, i] if costs[k, i] < least[i] else least[i]
    for k in range(len(costs)):
        for i in range(_BATCH):
            total[i] += _exp2_negative(costs[k, i] - least[i])


@inner
def _exp2_negative(bits: np.float32) -> np.float32:
    """2^−bits to the precision of float32, or nearly 0. Unlike `exp2`, this vectorises."""
    bits = bits if bits < np.float32(100) else np.float32(100)
    whole = np.int32(bits + np.float32(0.5))
    rest, power = (np.float32(whole) - bits) * np.float32(math.log(2)), np.float32(0)
    for term in _EXP_SERIES:
        power = power * rest + term
    return power * np.int32((127 - whole) << 23).view(np.float32)


@kernel
def _add_tail(cells: np.ndarray, centres: np.ndarray, tail_bits: np.ndarray, bits: np.ndarray) -> None:
    """Add the wide tail around each of `centres` to the densities 2^−bits. `tail_bits` is tabulated by shell."""
    affected = np.flatnonzero(bits > tail_bits[0] - np.log2(np.float32(len(centres))) - _NEGLIGIBLE_BITS)
    terms = np.zeros((len(centres) + 1, _BATCH), np.float32)
    least, total = np.empty(_BATCH, np.float32), np.empty(_BATCH, np.float32)
    for start in range(0, len(affected), _BATCH):
        batch = affected[start : start + _BATCH]
        for i in range(len(batch)):
            terms[-1, i] = bits[batch[i]]
            for k in range(len(centres)):
                terms[k, i] = tail_bits[np.uint32(np.sqrt(np.float32(squared_distance(cells, batch[i], centres, k))))]
        _add_densities(terms, least, total)
        for i in range(len(batch)):
            bits[batch[i]] = least[i] - np.log2(total[i])


class Encoder(NamedTuple):
    """An affine map from features to descriptors of one byte a dimension. `matrix` is (features, dimensions)."""

    matrix: np.ndarray
    offset: np.ndarray

    def encode(self, features: np.ndarray) -> np.ndarray:
        """Descriptors (..., dimensions) of features (..., features)."""
        values = features.reshape(-1, features.shape[-1]) @ self.matrix
        cells = np.empty(values.shape, np.uint8)
        _to_bytes(values.ravel(), np.tile(self.offset, _BATCH), cells.ravel())
        return cells.reshape(*features.shape[:-1], -1)

    def decode(self, cells: np.ndarray, feature: int) -> np.ndarray:
        """Recover one feature from descriptors (..., dimensions), up to rounding and any dimensions dropped."""
        is_square = self.matrix.shape[0] == self.matrix.shape[1]
        column = (np.linalg.inv(self.matrix) if is_square else np.linalg.pinv(self.matrix))[:, feature]
        return np.asarray(cells @ column + (0.5 - self.offset) @ column)


@kernel
def _to_bytes(values: np.ndarray, offsets: np.ndarray, cells: np.ndarray) -> None:
    """Add the offsets, repeated along `values`, and clip to bytes."""
    for start in range(0, len(values), len(offsets)):
        some, into = values[start : start + len(offsets)], cells[start:]
        for i in range(len(some)):
            value = np.float32(some[i] + offsets[i])
            value = value if value > 0 else np.float32(0)
            into[i] = np.int32(value if value < 255 else np.float32(255))


@dataclass(frozen=True)
class Model:
    """All that the composition learns from a reference.

    `width_weights` (components, widths) is the match model. `typical_bits` (components,) is the typical −log2 p1 of a
    held-out match, for a query cell of each component.
    """

    encoder: Encoder
    null: NullModel
    keys: KeyModel
    width_weights: np.ndarray
    typical_bits: np.ndarray

    @property
    def dimensions(self) -> int:
        return self.encoder.matrix.shape[1]

    @cached_property
    def match_bits(self) -> np.ndarray:
        return match_bits(self.width_weights, self.dimensions)
