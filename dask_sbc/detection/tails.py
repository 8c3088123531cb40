"""Exponential tails, fitted to the peaks of held-out normal material. They put all channels on one scale."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

_BEYOND, _BEYOND_IF_RECURRING = 4.0, 1.5
"""The highest peak lies at most so many scales above where the tail expects it."""


class TailPrior(NamedTuple):
    """What is assumed of a channel's peaks before any are seen, and which of them its tail is fitted to.

    Attributes
    ----------
    floor : float
        Values below this are never surprising.
    spread, weight : float
        The prior scale is the share `spread` of the tail's level, and counts as `weight` peaks.
    min_bits : float
        A surprise below this is commonplace, and counts as none.
    share, max_peaks : float
        The tail is this highest share of the peaks, and at most so many.
    censored : float
        This highest share of the tail counts only as being above the rest, so that defects in it do not widen it.
    min_scale : float
        The scale of a tail whose peaks are all 0.
    """

    floor: float
    spread: float
    min_bits: float = 0.0
    weight: float = 10
    share: float = 0.2
    max_peaks: float = 30
    censored: float = 0.0
    min_scale: float = 0.0


PICTURE_PRIOR = TailPrior(0.0, 0.12, weight=3, share=0.5, max_peaks=math.inf, censored=0.2, min_scale=0.25)
"""A reference has far fewer pictures than seconds of video, so more of them are used and the prior counts for less."""


class ExponentialTail(NamedTuple):
    """A `share` of normal units peaks above `level`, by `scale` on average. The scale rests on `weight` peaks.

    A unit is a picture, or a fixed length of video. If known, `body` has the values that 1/2, 1/4, ... of them exceed.

    Examples
    --------
    >>> peaks = 10 - np.log(np.arange(1, 1001) / 1000)  # the quantiles of an exponential distribution
    >>> tail = ExponentialTail.fit(peaks, PICTURE_PRIOR)
    >>> round(tail.quantile(0.02), 1), round(10 - math.log(0.02), 1)
    (13.9, 13.9)
    >>> round(float(tail.surprise(10 + math.log(2**10))))  # one in 1024 is this high
    10
    >>> peaks[:50] = 1000  # defects
    >>> round(ExponentialTail.fit(peaks, PICTURE_PRIOR).quantile(0.02), 1)
    13.9
    """

    level: float
    scale: float
    share: float
    weight: float
    body: tuple[float, ...] = ()

    @classmethod
    def fit(
        cls, peaks: Sequence[float] | np.ndarray, prior: TailPrior, units: float | None = None, recurring: float = 0
    ) -> Self:
        """Fit to held-out `peaks` that together cover so many `units`, by default one each.

        `recurring` is the highest of them that is known to be no stray one.
        """
        count = max(1, int(min(prior.share * len(peaks), prior.max_peaks)))
        ranked = np.maximum(np.sort(np.asarray(peaks if len(peaks) else [0], np.float64))[::-1], prior.floor)
        base, censored = ranked[min(count, len(ranked) - 1)], round(prior.censored * count)
        excess = np.minimum(ranked[:count], ranked[censored]) - base
        weight = np.count_nonzero(excess[censored:]) + prior.weight
        scale = (excess.sum() + prior.weight * prior.spread * base) / weight
        # The scale must be wide enough to have given the highest peak.
        scale = max(scale, excess[0] / (math.log(count) + _BEYOND), prior.min_scale)
        scale = max(scale, (recurring - base) / (math.log(count) + _BEYOND_IF_RECURRING))
        share = count / max(len(peaks) if units is None else units, 2 * count)
        return cls(float(base + max(0, excess.mean() - scale)), float(scale), float(share), float(weight))

    def with_body(self, peaks: np.ndarray) -> Self:
        """Add the `body`: empirical quantiles of a sample of all units' peaks, which hold below the tail's level."""
        bits = np.arange(1, int(min(-math.log2(self.share), math.log2(len(peaks)) - 1)))
        return self._replace(body=tuple(np.quantile(peaks, 1 - 0.5**bits).clip(max=self.level).tolist()))

    def excess(self, values: Any) -> Any:
        """How many scales these values lie above the level."""
        return (values - self.level) / self.scale

    def surprise(self, values: Any) -> np.ndarray:
        """-log2 of the share of normal units that peak above these values."""
        per_bit, at_level = np.float32(self.scale * math.log(2)), np.float32(-math.log2(self.share))
        bits = np.asarray((values - np.float32(self.level)) / per_bit + at_level)
        if self.body:
            knots = [0, *self.body, self.level], [*range(len(self.body) + 1), at_level]
            return np.where(values < self.level, np.interp(values, *knots).astype(np.float32), bits)
        return bits

    def value(self, bits: float) -> float:
        """The inverse of `surprise`."""
        if self.body and bits < (at_level := -math.log2(self.share)):
            return float(np.interp(bits, [*range(len(self.body) + 1), at_level], [0, *self.body, self.level]))
        return self.level + self.scale * (bits * math.log(2) + math.log(self.share))

    def rules_out(self, peak: float, units: float) -> bool:
        """Whether a peak is too high to be the highest of so many normal units."""
        return bool(self.excess(peak) > math.log(max(1, self.share * units)) + _BEYOND)

    def quantile(self, rate: float) -> float:
        """The value that this share of new normal units exceeds. It allows for the uncertainty of the scale."""
        return float(self.level + self.scale * self.weight * ((self.share / rate) ** (1 / self.weight) - 1))
