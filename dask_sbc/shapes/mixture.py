"""The weighted Bernoulli mixture: its likelihood, and the two steps of EM.

Masks are flattened to D pixels and packed by `packed.pack`. Equations are numbered as in docs/shapes.md.
"""

import math
from dataclasses import dataclass

import numpy as np

from dask_sbc.jit import kernel
from dask_sbc.shapes.packed import WHOLE, Projection, pixel_sums

SMOOTHING = 0.1
"""The pseudo-count: each component is fitted as if it also held this many full masks, and as many empty ones."""
_NEGLIGIBLE = -40.0  # nats; a term this far below the largest is lost in a float64 sum
_DUPLICATE = 0.01


@dataclass(frozen=True)
class Mixture:
    """The parameters: mixing weights π (K,), means μ (K, D) and pixel weights v (D,)."""

    weights: np.ndarray
    means: np.ndarray
    pixel_weights: np.ndarray

    def log_joint(self) -> Projection:
        """log π_k + Σ_d v_d [x_d log μ_kd + (1 − x_d) log(1 − μ_kd)], the log of π_k times Eq. 2.

        Returns
        -------
        Projection
            A linear function from n packed masks to (n, K) values in nats.

        Examples
        --------
        >>> from dask_sbc.shapes.packed import pack
        >>> mixture = Mixture(np.ones(1), np.array([[0.25, 0.9]]), pixel_weights=np.array([0.5, 0]))
        >>> np.exp(mixture.log_joint()(pack(np.array([[1, 0]])))).round(3)
        array([[0.5]])
        """
        on, off = self.pixel_weights * np.log(self.means), self.pixel_weights * np.log1p(-self.means)
        return Projection(on - off, np.log(self.weights) + off.sum(axis=1))

    def plain(self) -> "Mixture":
        """The unweighted mixture of Eq. 1. Unlike Eq. 2 it is normalised, so it gives code lengths.

        Returns
        -------
        Mixture
            The same π and μ, with v = 1.

        Examples
        --------
        >>> Mixture(np.ones(1), np.array([[0.25, 0.9]]), np.array([0.5, 0])).plain().pixel_weights
        array([1., 1.])
        """
        return Mixture(self.weights, self.means, np.ones_like(self.pixel_weights))

    def smoothing_term(self) -> float:
        """The log-prior of the pseudo-counts, in nats. EM never lowers its sum with the log-likelihood."""
        pixels = self.pixel_weights * np.log(self.means * (1 - self.means))
        return SMOOTHING * float(pixels.sum() + np.log(self.weights).sum())

    def redundant(self, masks: int) -> np.ndarray:
        """Flags (K,) for components that hold under half of one of the `masks`, or duplicate a heavier one."""
        order = np.argsort(-self.weights, kind="stable")
        redundant = self.weights * (masks + SMOOTHING * len(order)) - SMOOTHING < 0.5
        for rank, k in enumerate(order):
            redundant[k] |= (np.abs(self.means[order[:rank]] - self.means[k]).max(axis=1) < _DUPLICATE).any()
        return redundant


@dataclass(frozen=True)
class Statistics:
    """The sufficient statistics Σ r_nk, Σ r_nk x_nd and log-likelihood, in units of 1 / WHOLE so sums are exact."""

    members: np.ndarray
    pixels: np.ndarray
    likelihood: int

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(self.members + other.members, self.pixels + other.pixels, self.likelihood + other.likelihood)


def posterior(words: np.ndarray, log_joint: Projection) -> tuple[np.ndarray, np.ndarray]:
    """Each mask's responsibilities, and its term of the log-likelihood (Eq. 3).

    Parameters
    ----------
    words : (ceil(D / 64), n) ndarray of uint64
        Packed masks.
    log_joint : Projection
        From `Mixture.log_joint`.

    Returns
    -------
    responsibilities : (n, K) ndarray
    log_likelihoods : (n,) ndarray
        In nats.

    Examples
    --------
    >>> from dask_sbc.shapes.packed import pack
    >>> mixture = Mixture(np.array([0.5, 0.5]), np.array([[0.9], [0.3]]), np.ones(1))
    >>> responsibilities, log_likelihoods = posterior(pack(np.array([[1]])), mixture.log_joint())
    >>> responsibilities.round(3), np.exp(log_likelihoods).round(3)
    (array([[0.75, 0.25]]), array([0.6]))
    """
    joint = log_joint(words)
    return joint, _normalise(joint)


def total_likelihood(words: np.ndarray, log_joint: Projection) -> int:
    """The log-likelihood of the packed masks, in units of 1 / WHOLE nats."""
    return _exact_sum(posterior(words, log_joint)[1])


def expect(words: np.ndarray, log_joint: Projection) -> Statistics:
    """The E step on one partition of the masks. The arguments are those of `posterior`.

    Returns
    -------
    Statistics
        N_k (K,), S_kd (K, D rounded up to 64) and the log-likelihood. Those of several partitions add up.

    Examples
    --------
    >>> from dask_sbc.shapes.packed import pack
    >>> mixture = Mixture(np.array([0.5, 0.5]), np.array([[0.9], [0.3]]), np.ones(1))
    >>> (expect(pack(np.array([[1], [1]])), mixture.log_joint()).members / WHOLE).round(3)
    array([1.5, 0.5])
    """
    responsibilities, likelihoods = posterior(words, log_joint)
    shares = np.rint(responsibilities * WHOLE).astype(np.int32)
    return Statistics(shares.sum(axis=0, dtype=np.int64), pixel_sums(words, shares), _exact_sum(likelihoods))


def maximise(statistics: Statistics, pixel_weights: np.ndarray) -> Mixture:
    """The M step: μ_kd = (S_kd + a) / (N_k + 2a) and π_k ∝ N_k + a, where a is SMOOTHING.

    Parameters
    ----------
    statistics : Statistics
        Summed over all masks.
    pixel_weights : (D,) ndarray
        Only passed on: v multiplies the whole of a pixel's term, so it cancels here.

    Returns
    -------
    Mixture

    Examples
    --------
    >>> four_masks = Statistics(np.array([4 * WHOLE]), np.array([[2 * WHOLE, 0]]), 0)
    >>> maximise(four_masks, np.ones(2)).means.round(3)
    array([[0.5  , 0.024]])
    """
    members, pixels = statistics.members / WHOLE, statistics.pixels[:, : len(pixel_weights)] / WHOLE
    weights = (members + SMOOTHING) / (members + SMOOTHING).sum()
    return Mixture(weights, (pixels + SMOOTHING) / (members[:, None] + 2 * SMOOTHING), pixel_weights)


def _exact_sum(values: np.ndarray) -> int:
    fractions, wholes = np.modf(values)
    return int(wholes.sum()) * WHOLE + int(np.rint(fractions * WHOLE).sum())


@kernel
def _normalise(joint: np.ndarray) -> np.ndarray:
    """Turn each row of logarithms into probabilities, in place, and return the log of its sum."""
    logs = np.empty(len(joint))
    for n in range(len(joint)):
        peak, total = joint[n, 0], 0.0
        for k in range(joint.shape[1]):
            peak = max(peak, joint[n, k])
        for k in range(joint.shape[1]):
            joint[n, k] = math.exp(joint[n, k] - peak) if joint[n, k] - peak > _NEGLIGIBLE else 0.0
            total += joint[n, k]
        for k in range(joint.shape[1]):
            joint[n, k] /= total
        logs[n] = peak + math.log(total)
    return logs
