"""The weighted Bernoulli mixture: its likelihood, the two steps of EM, and the initialisation.

Masks are flattened to D pixels and packed by `packed.pack`. Equations are numbered as in docs/shapes.md.
"""

import math
from dataclasses import dataclass

import numpy as np

from dask_sbc.jit import kernel
from dask_sbc.shapes.packed import FIXED_ONE, LinearMap, mask_hashes, pixel_sums, unpack

SMOOTHING = 0.1
"""The pseudo-count: each component is fitted as if it also held this many full masks, and as many empty ones."""
_NEGLIGIBLE = -40.0  # nats; a term this far below the largest is lost in a float64 sum
_DUPLICATE = 0.01
_SAMPLE_MASKS, _SAMPLE_PIXELS = 2048, 2**25
_KMEANS_ROUNDS = 3
_CENTRE_WEIGHT = 0.5  # against the mean of all masks; sharper starts freeze EM in its first assignment


@dataclass(frozen=True)
class Mixture:
    """The parameters: mixing weights π (K,), means μ (K, D) and pixel weights v (D,)."""

    weights: np.ndarray
    means: np.ndarray
    pixel_weights: np.ndarray

    def log_joint(self) -> LinearMap:
        """log π_k + Σ_d v_d [x_d log μ_kd + (1 − x_d) log(1 − μ_kd)], the log of π_k times Eq. 2.

        Returns
        -------
        LinearMap
            A linear function from n packed masks to (n, K) values in nats.

        Examples
        --------
        >>> from dask_sbc.shapes.packed import pack
        >>> mixture = Mixture(np.ones(1), np.array([[0.25, 0.9]]), pixel_weights=np.array([0.5, 0]))
        >>> np.exp(mixture.log_joint()(pack(np.array([[1, 0]])))).round(3)
        array([[0.5]])
        """
        on, off = self.pixel_weights * np.log(self.means), self.pixel_weights * np.log1p(-self.means)
        return LinearMap(on - off, np.log(self.weights) + off.sum(axis=1))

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
class SufficientStatistics:
    """The sums Σ r_nk, Σ r_nk x_nd and log-likelihood, in units of 1 / FIXED_ONE so sums are exact."""

    members: np.ndarray
    pixels: np.ndarray
    likelihood: int

    def __add__(self, other: "SufficientStatistics") -> "SufficientStatistics":
        members, pixels = self.members + other.members, self.pixels + other.pixels
        return SufficientStatistics(members, pixels, self.likelihood + other.likelihood)


def posterior(words: np.ndarray, log_joint: LinearMap) -> tuple[np.ndarray, np.ndarray]:
    """Each mask's responsibilities, and its term of the log-likelihood (Eq. 3).

    Parameters
    ----------
    words : (ceil(D / 64), n) ndarray of uint64
        Packed masks.
    log_joint : LinearMap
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


def expect(words: np.ndarray, log_joint: LinearMap) -> SufficientStatistics:
    """The E step on one partition of the masks. The arguments are those of `posterior`.

    Returns
    -------
    SufficientStatistics
        N_k (K,), S_kd (K, D rounded up to 64) and the log-likelihood. Those of several partitions add up.

    Examples
    --------
    >>> from dask_sbc.shapes.packed import pack
    >>> mixture = Mixture(np.array([0.5, 0.5]), np.array([[0.9], [0.3]]), np.ones(1))
    >>> (expect(pack(np.array([[1], [1]])), mixture.log_joint()).members / FIXED_ONE).round(3)
    array([1.5, 0.5])
    """
    responsibilities, likelihoods = posterior(words, log_joint)
    shares = np.rint(responsibilities * FIXED_ONE).astype(np.int32)
    fractions, wholes = np.modf(likelihoods)  # in fixed point, their total would be too large for an exact float
    likelihood = int(wholes.sum()) * FIXED_ONE + int(np.rint(fractions * FIXED_ONE).sum())
    return SufficientStatistics(shares.sum(axis=0, dtype=np.int64), pixel_sums(words, shares), likelihood)


def maximise(statistics: SufficientStatistics, pixel_weights: np.ndarray) -> Mixture:
    """The M step: μ_kd = (S_kd + a) / (N_k + 2a) and π_k ∝ N_k + a, where a is SMOOTHING.

    Parameters
    ----------
    statistics : SufficientStatistics
        Summed over all masks.
    pixel_weights : (D,) ndarray
        Only passed on: v multiplies the whole of a pixel's term, so it cancels here.

    Returns
    -------
    Mixture

    Examples
    --------
    >>> four_masks = SufficientStatistics(np.array([4 * FIXED_ONE]), np.array([[2 * FIXED_ONE, 0]]), 0)
    >>> maximise(four_masks, np.ones(2)).means.round(3)
    array([[0.5  , 0.024]])
    """
    members, pixels = statistics.members / FIXED_ONE, statistics.pixels[:, : len(pixel_weights)] / FIXED_ONE
    weights = (members + SMOOTHING) / (members + SMOOTHING).sum()
    return Mixture(weights, (pixels + SMOOTHING) / (members[:, None] + 2 * SMOOTHING), pixel_weights)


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


@dataclass(frozen=True)
class InitialStatistics:
    """The number of masks, how often each pixel is `on`, and a sample of the masks. Those of partitions add up.

    The sample is the `capacity` distinct masks of lowest hash (`keys`), with their `counts`. It is the same however the
    masks are split.
    """

    masks: int
    on: np.ndarray
    capacity: int
    keys: np.ndarray
    counts: np.ndarray
    sample: np.ndarray

    @classmethod
    def of(cls, words: np.ndarray, pixels: int, components: int) -> "InitialStatistics":
        capacity = max(components, min(_SAMPLE_MASKS, _SAMPLE_PIXELS // pixels))
        on = pixel_sums(words, np.ones((words.shape[1], 1), np.int32))[0, :pixels]
        keys, first, counts = np.unique(mask_hashes(words), return_index=True, return_counts=True)
        return cls(words.shape[1], on, capacity, keys[:capacity], counts[:capacity], words.take(first[:capacity], 1))

    def __add__(self, other: "InitialStatistics") -> "InitialStatistics":
        keys, first, place = np.unique(np.append(self.keys, other.keys), return_index=True, return_inverse=True)
        counts, kept = np.bincount(place, np.append(self.counts, other.counts)).astype(np.int64), slice(self.capacity)
        sample = np.hstack([self.sample, other.sample]).take(first[kept], axis=1)
        masks, on = self.masks + other.masks, self.on + other.on
        return InitialStatistics(masks, on, self.capacity, keys[kept], counts[kept], sample)

    @property
    def variances(self) -> np.ndarray:
        """The pixel weights of the paper: the variance of each pixel over all masks.

        Returns
        -------
        v : (D,) ndarray
            From 0 to 1/4.

        Examples
        --------
        >>> from dask_sbc.shapes.packed import pack
        >>> InitialStatistics.of(pack(np.array([[1, 1], [1, 0]])), pixels=2, components=1).variances
        array([0.  , 0.25])
        """
        return self.on / self.masks * (1 - self.on / self.masks)


def initialise(
    initial: InitialStatistics, components: int, pixel_weights: np.ndarray, rng: np.random.Generator
) -> Mixture:
    """Initial parameters: greedy k-means++ and k-means on the sample, blended with the mean of all masks."""
    # Every pixel counts a little, so that distinct masks are never at distance 0.
    metric = pixel_weights / (pixel_weights.max() or 1) + 1e-3
    centres = _seeds(initial, components, metric, rng)
    for _ in range(_KMEANS_ROUNDS):
        nearest = _distances(initial.sample, centres, metric).argmin(axis=1)
        members = (nearest[:, None] == np.arange(components)).astype(np.int32)
        sums, sizes = pixel_sums(initial.sample, members)[:, : len(metric)], members.sum(axis=0)[:, None]
        centres = np.where(sizes > 0, sums / np.maximum(sizes, 1), centres)
    overall = (initial.on + SMOOTHING) / (initial.masks + 2 * SMOOTHING)
    means = _CENTRE_WEIGHT * centres + (1 - _CENTRE_WEIGHT) * overall
    return Mixture(np.full(components, 1 / components), means, pixel_weights)


def _distances(words: np.ndarray, centres: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """Σ metric · (x − centre)², which is linear in x since x² = x."""
    return np.maximum(LinearMap(metric * (1 - 2 * centres), (metric * centres**2).sum(axis=1))(words), 0)


def _seeds(initial: InitialStatistics, components: int, metric: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Choose `components` distinct masks of the sample by greedy k-means++."""
    chosen: list[int] = []
    nearest = np.full(len(initial.keys), metric.sum())
    for _ in range(components):
        odds = initial.counts * (nearest + 1e-9)
        odds[chosen] = 0
        tried = rng.choice(len(odds), 4 + int(2 * math.log(components)) if chosen else 1, p=odds / odds.sum())
        distances = _distances(initial.sample, unpack(initial.sample[:, tried], len(metric)).astype(float), metric)
        left = np.minimum(nearest[:, None], distances)
        best = (initial.counts[:, None] * left).sum(axis=0).argmin()
        chosen.append(int(tried[best]))
        nearest = left[:, best]
    return unpack(initial.sample[:, chosen], len(metric)).astype(float)
