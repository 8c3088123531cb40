"""Initialising EM: the statistics of one pass over the masks, and the first parameters drawn from them."""

import math
from dataclasses import dataclass

import numpy as np

from dask_sbc.shapes.mixture import SMOOTHING, Mixture
from dask_sbc.shapes.packed import Projection, hashes, pixel_sums, unpack

_SAMPLE_MASKS, _SAMPLE_PIXELS = 2048, 2**25
_ROUNDS = 3
_CENTRE_WEIGHT = 0.5  # against the mean of all masks; sharper starts freeze EM in its first assignment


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
        keys, first, counts = (a[:capacity] for a in np.unique(hashes(words), return_index=True, return_counts=True))
        return cls(words.shape[1], on, capacity, keys, counts, words.take(first, axis=1))

    def __add__(self, other: "InitialStatistics") -> "InitialStatistics":
        keys, first, place = np.unique(np.append(self.keys, other.keys), return_index=True, return_inverse=True)
        counts, kept = np.bincount(place, np.append(self.counts, other.counts)).astype(np.int64), slice(self.capacity)
        sample = np.hstack([self.sample, other.sample]).take(first[kept], axis=1)
        return InitialStatistics(
            self.masks + other.masks, self.on + other.on, self.capacity, keys[kept], counts[kept], sample
        )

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
        return np.asarray(self.on / self.masks * (1 - self.on / self.masks))


def start(initial: InitialStatistics, components: int, pixel_weights: np.ndarray, rng: np.random.Generator) -> Mixture:
    """Initial parameters: greedy k-means++ and k-means on the sample, blended with the mean of all masks."""
    # Every pixel counts a little, so that distinct masks are never at distance 0.
    metric = pixel_weights / (pixel_weights.max() or 1) + 1e-3
    centres = _seeds(initial, components, metric, rng)
    for _ in range(_ROUNDS):
        nearest = _distances(initial.sample, centres, metric).argmin(axis=1)
        members = (nearest[:, None] == np.arange(components)).astype(np.int32)
        sums, sizes = pixel_sums(initial.sample, members)[:, : len(metric)], members.sum(axis=0)[:, None]
        centres = np.where(sizes > 0, sums / np.maximum(sizes, 1), centres)
    overall = (initial.on + SMOOTHING) / (initial.masks + 2 * SMOOTHING)
    return Mixture(
        np.full(components, 1 / components), _CENTRE_WEIGHT * centres + (1 - _CENTRE_WEIGHT) * overall, pixel_weights
    )


def _distances(words: np.ndarray, centres: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """Σ metric · (x − centre)², which is linear in x since x² = x."""
    return np.maximum(Projection(metric * (1 - 2 * centres), (metric * centres**2).sum(axis=1))(words), 0)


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
