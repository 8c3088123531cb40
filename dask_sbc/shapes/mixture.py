"""The weighted Bernoulli mixture: its likelihood, and the two steps of EM. Masks are flat here."""

import math
from dataclasses import dataclass

import numpy as np

from dask_sbc.jit import kernel
from dask_sbc.shapes.packed import WHOLE, Projection, pixel_sums

SMOOTHING = 0.1
"""The imagined masks, all on and all off, that each component holds besides its own."""
_NEGLIGIBLE = -40.0  # nats; a term this far below the largest is lost in a float64 sum
_DUPLICATE = 0.01


@dataclass(frozen=True)
class Mixture:
    """π (K,), μ (K, D) and v (D,)."""

    weights: np.ndarray
    means: np.ndarray
    pixel_weights: np.ndarray

    def log_joint(self) -> Projection:
        """log π_k + log of Eq. 2, which is linear in the mask."""
        on, off = self.pixel_weights * np.log(self.means), self.pixel_weights * np.log1p(-self.means)
        return Projection(on - off, np.log(self.weights) + off.sum(axis=1))

    def plain(self) -> "Mixture":
        """The same π and μ under Eq. 1. Unlike Eq. 2 it is normalised, so it gives code lengths."""
        return Mixture(self.weights, self.means, np.ones_like(self.pixel_weights))

    def smoothing_term(self) -> float:
        """What the imagined masks add to the log-likelihood. EM never lowers the sum of the two."""
        pixels = self.pixel_weights * np.log(self.means * (1 - self.means))
        return SMOOTHING * float(pixels.sum() + np.log(self.weights).sum())

    def redundant(self, masks: int) -> np.ndarray:
        """The components that hold less than half a mask, or that repeat a heavier one in every pixel."""
        order = np.argsort(-self.weights, kind="stable")
        redundant = self.weights * (masks + SMOOTHING * len(order)) - SMOOTHING < 0.5
        for rank, k in enumerate(order):
            redundant[k] |= (np.abs(self.means[order[:rank]] - self.means[k]).max(axis=1) < _DUPLICATE).any()
        return redundant


@dataclass(frozen=True)
class Statistics:
    """Σ r_nk, Σ r_nk x_nd and the log-likelihood, as whole numbers of 1 / WHOLE, so that adding them is exact."""

    members: np.ndarray
    pixels: np.ndarray
    likelihood: int

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(self.members + other.members, self.pixels + other.pixels, self.likelihood + other.likelihood)


def posterior(words: np.ndarray, log_joint: Projection) -> tuple[np.ndarray, np.ndarray]:
    """The responsibilities (n, K), and the log of each mask's factor in Eq. 3."""
    joint = log_joint(words)
    return joint, _normalise(joint)


def total_likelihood(words: np.ndarray, log_joint: Projection) -> int:
    return _exact_sum(posterior(words, log_joint)[1])


def expect(words: np.ndarray, log_joint: Projection) -> Statistics:
    """The E step on some of the masks. Responsibilities that round to 0 are skipped."""
    responsibilities, likelihoods = posterior(words, log_joint)
    shares = np.rint(responsibilities * WHOLE).astype(np.int32)
    return Statistics(shares.sum(axis=0, dtype=np.int64), pixel_sums(words, shares), _exact_sum(likelihoods))


def maximise(statistics: Statistics, pixel_weights: np.ndarray) -> Mixture:
    """The M step. v multiplies the whole of a pixel's term, so it cancels."""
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
