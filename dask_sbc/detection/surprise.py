"""One scale for all channels: bits of surprise, from a tail fitted to each channel's held-out peaks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.detection.channels import CHANNELS, Readings
from dask_sbc.imaging.filters import soft_floor

UNIT_SECONDS = 2.0
"""A surprise of b bits means that a channel rises so high in one of 2^b normal stretches of this length."""
FAULT_BITS = 100.0
_MOST_IN_TAIL, _PRIOR_WEIGHT, _BEYOND_HIGHEST = 30, 10, 4.0
_FADE_BITS = 3.0
_IDLE_BITS = 5.0
_LIGHT_SHARE = 0.5
_FAULT_MARGIN = 1.5


class Prior(NamedTuple):
    """What is assumed of a channel before any footage: values below `floor` are never surprising, and its tail falls
    by a factor e each time the value rises by the share `spread`. Below `counts_from` bits it says nothing."""

    floor: float
    spread: float
    counts_from: float = 0.0


PRIORS = dict(
    zip(
        CHANNELS,
        [
            Prior(20.0, 0.05),
            Prior(0.7, 0.055, 2.0),
            Prior(2.0, 0.12, 7.0),
            Prior(0.04, 0.12, 7.0),
            Prior(1.1, 0.12, 8.5),
        ],
        strict=True,
    )
)


class Tail(NamedTuple):
    """An exponential tail: the raw value `level` has a surprise of `bits`, and each `per_bit` more adds one."""

    level: float
    bits: float
    per_bit: float

    def surprise(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((values - np.float32(self.level)) / np.float32(self.per_bit) + np.float32(self.bits))

    def value(self, surprise: float) -> float:
        return self.level + (surprise - self.bits) * self.per_bit


def fit_tail(peaks: Sequence[float], units: float, prior: Prior) -> Tail:
    """Fit to the highest fifth of the held-out `peaks`, which together cover so many units of normal material.

    A short reference has too few for a slope, so the prior's counts as ten of them.

    Examples
    --------
    >>> peaks = 1 - 0.1 * np.log(np.arange(1, 4097) / 4096)  # the quantiles of an exponential distribution
    >>> tail = fit_tail(peaks, len(peaks), Prior(floor=0.5, spread=0.06))
    >>> round(float(tail.surprise(1 + 0.1 * np.log(2**10))))  # one in 1024 is this high
    10
    """
    count = max(1, min(len(peaks) // 5, _MOST_IN_TAIL))
    ranked = np.maximum(np.sort(np.asarray(peaks, np.float64))[::-1], prior.floor)
    highest, base = (
        (ranked[:count], ranked[min(count, len(ranked) - 1)]) if len(ranked) else (np.array([prior.floor]), prior.floor)
    )
    excess = highest - base
    scale = (excess.sum() + _PRIOR_WEIGHT * prior.spread * base) / (np.count_nonzero(excess) + _PRIOR_WEIGHT)
    # However far the highest peak stands out, it did happen.
    scale = max(scale, excess[0] / (math.log(count) + _BEYOND_HIGHEST))
    level = max(base, highest.mean() - scale)
    return Tail(float(level), math.log2(max(units / count, 2)), float(scale * math.log(2)))


def threshold_bits(rate: float) -> float:
    """The surprise that some channel exceeds in this share of normal minutes, if the tails are right."""
    return math.log2(60 / UNIT_SECONDS * len(CHANNELS) / -math.log1p(-rate))


def without_light(irregularity: np.ndarray) -> np.ndarray:
    """The composition's irregularity (t, y, x), less part of what the whole picture shares: light, rain or shake.

    Unexplained bits level off, so what hardly stands out from the rest of its picture loses all that it shares.
    """
    common = np.median(irregularity[:, ::2, ::2], axis=(1, 2), keepdims=True)
    share = np.clip(common / np.maximum(irregularity, np.float32(1e-3)), np.float32(_LIGHT_SHARE), np.float32(1))
    return np.asarray(irregularity - share * common)


class Verdict(NamedTuple):
    """What the channels beside composition say of each cell (t, y, x): the highest surprise and its cause, which is a
    number in CHANNELS followed by FAULTS. Composition counts in full where `active`, and not at all where `muted`."""

    surprise: np.ndarray
    causes: np.ndarray
    active: np.ndarray
    muted: np.ndarray

    def during(self, rows: slice) -> "Verdict":
        return Verdict(*(values[rows] for values in self))


class Scales(NamedTuple):
    """A tail for each of CHANNELS, and for each of FAULTS the severity beyond which it is one for this camera."""

    tails: tuple[Tail, ...]
    fault_limits: tuple[float, ...]

    @classmethod
    def fit(cls, peaks: Sequence[Sequence[float]], seconds: Sequence[float], worst_faults: np.ndarray) -> "Scales":
        """From each channel's held-out peaks and the time that they cover. What the reference shows is no fault."""
        tails = (
            fit_tail(p, s / UNIT_SECONDS, PRIORS[name]) for name, p, s in zip(CHANNELS, peaks, seconds, strict=True)
        )
        return cls(tuple(tails), tuple(np.maximum(1.0, _FAULT_MARGIN * worst_faults).tolist()))

    def of_composition(self, values: np.ndarray) -> np.ndarray:
        """The surprise of values `without_light`. Its floor at 0 is soft, so that low ones keep their order."""
        return soft_floor(self.tails[0].surprise(values), 1)

    def of_channels(self, values: np.ndarray) -> np.ndarray:
        """The surprise of raw values (t, channels after composition, ...).

        What is commonplace in a channel fades to nothing, so that among ordinary frames the composition sets the order.
        """
        bits = np.stack([tail.surprise(values[:, number]) for number, tail in enumerate(self.tails[1:])], axis=1)
        starts = np.array([PRIORS[name].counts_from for name in CHANNELS[1:]], np.float32)
        starts = starts.reshape(-1, *[1] * (values.ndim - 2))
        faded = np.minimum(bits, (bits - starts) * (1 + starts / _FADE_BITS))
        return np.asarray(np.maximum(faded, 0) * (values > 0))

    def judge(self, readings: Readings, cells: Sequence[int], ignored: np.ndarray | None = None) -> Verdict:
        """Bring readings to one scale and to a grid of `cells` (y, x). A fault hides all else, also just around it."""
        values = _to_cells(readings.values, cells)
        surprise, causes = np.zeros_like(values[:, 0]), np.ones(values[:, 0].shape, np.uint8)
        # Few cells have any surprise, and only those are worked out.
        quiet = np.array(
            [tail.value(PRIORS[name].counts_from) for name, tail in zip(CHANNELS, self.tails, strict=True)]
        )
        t, y, x = np.nonzero((values > quiet[1:, None, None].astype(np.float32).clip(0)).any(axis=1))
        bits = self.of_channels(values[t, :, y, x])
        surprise[t, y, x], causes[t, y, x] = bits.max(axis=1), 1 + bits.argmax(axis=1)
        faults, muted = readings.faults > self.fault_limits, (readings.faults_nearby > self.fault_limits).any(axis=1)
        surprise[muted] = 0
        for step in np.flatnonzero(faults.any(axis=1)):
            surprise[step], causes[step] = FAULT_BITS, len(CHANNELS) + faults[step].argmax()
        if ignored is not None:
            surprise[:, ignored] = 0
        return Verdict(surprise, causes, _widened(_to_cells(readings.active, cells)), np.asarray(muted))

    def combine(self, composition: np.ndarray, verdict: Verdict) -> tuple[np.ndarray, np.ndarray]:
        """The irregularity of each cell, which is the highest surprise of any channel, and its cause."""
        bits = self.of_composition(without_light(composition))
        # Where nothing happens, it is only the light that is new to the composition.
        bits = np.where(verdict.active, bits, np.minimum(bits, np.float32(_IDLE_BITS)))
        bits *= ~verdict.muted[:, None, None] & (composition > 0)
        causes = np.where(bits > verdict.surprise, np.uint8(0), verdict.causes)
        return np.rint(np.maximum(bits, verdict.surprise) * 64) / np.float32(64), causes


def _widened(marked: np.ndarray, reach: int = 2) -> np.ndarray:
    """Also the cells of (t, y, x) near a marked one."""
    padded = np.pad(marked, [(0, 0), (0, reach), (0, reach)])
    wide = padded.ravel()  # long runs are fast, and the padding keeps rows and frames apart
    for stride in 1, padded.shape[2]:
        before = wide.copy()
        for step in range(stride, (reach + 1) * stride, stride):
            wide[step:] |= before[:-step]
            wide[:-step] |= before[step:]
    return padded[:, :-reach, :-reach]


def _to_cells(sites: np.ndarray, cells: Sequence[int]) -> np.ndarray:
    """A small picture has four sites to a cell, which takes the highest."""
    if sites.shape[-1] == cells[-1]:
        return sites
    return np.asarray(np.max([sites[..., y::2, x::2] for y in (0, 1) for x in (0, 1)], axis=0))
