"""Thresholds from the scores of normal material that was held out of the reference."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from dask_sbc.composition.search import UNLIMITED
from dask_sbc.detection.folds import UNIT_SECONDS, counted_seconds
from dask_sbc.detection.tails import PICTURE_PRIOR, ExponentialTail, TailPrior

_CONFIDENCE = 0.9
_MIN_SCORES_TO_CAP, _TAIL_END_PEAKS = 5, 10
_RAW_VIDEO_PRIOR = TailPrior(0.0, 0.0, weight=1, min_scale=0.1)
"""Unexplained bits have a ceiling. A scale in proportion to their level would put the threshold above it."""
_WHOLE_ITEM_SECONDS, _FAR_SECONDS, _NEAR_SECONDS = 60.0, 30.0, 2.0
_NEIGHBOURHOOD_CELLS = 12


class HeldOutScore(NamedTuple):
    """The peak score of `steps` time steps of a reference item, scored against the rest of the reference."""

    item: int
    start: int
    steps: int
    peak: float


class Calibration(NamedTuple):
    """The held-out scores of a reference. `step_seconds` is None for pictures.

    A score of video is the highest surprise of `tails` maps, or with 0 the composition's raw irregularity. Minutes
    are those of `counted_seconds`, and in the `empty_share` of them nothing happens.
    """

    windows: Sequence[HeldOutScore]
    step_seconds: float | None
    tails: int = 0
    empty_share: float = 0.0

    def units(self) -> tuple[list[float], int]:
        """The peak score of each held-out picture or minute, and the count of whole ones."""
        return unit_scores(self.windows, 60 / counted_seconds(self.step_seconds) if self.step_seconds else 1)

    def amount(self) -> str:
        """How much was held out, with its unit."""
        steps = sum(window.steps for window in self.windows)
        if self.step_seconds is None:
            return f"{steps} images"
        seconds = counted_seconds(self.step_seconds)
        unit = "minutes" if self.step_seconds <= UNIT_SECONDS else f"runs of {60 / seconds:.0f} time steps"
        return f"{steps * seconds / 60:.2f} {unit}"

    def threshold(self, rate: float) -> float | None:
        """The score that this share of normal pictures or minutes exceeds.

        For video it comes from the fitted tail, and the `counted_threshold` is only a floor: held-out footage shares
        the reference's light and weather, and new footage will not. That floor counts only the minutes in which
        something happens, or a camera that is nearly always empty could flag every ordinary passer-by.
        """
        if not self.windows:
            return None
        scores, units = self.units()
        if self.step_seconds is None:
            return picture_threshold(np.sort(scores), rate)
        floor = counted_threshold(scores[:units], rate * (1 - self.empty_share))
        return max(self._tail_threshold(rate, self.step_seconds), floor)

    def _tail_threshold(self, rate: float, step_seconds: float) -> float:
        bits = math.log2(60 / UNIT_SECONDS / -math.log1p(-rate))
        if self.tails:
            return bits + math.log2(self.tails)
        units = sum(window.steps for window in self.windows) * counted_seconds(step_seconds) / UNIT_SECONDS
        return ExponentialTail.fit([window.peak for window in self.windows], _RAW_VIDEO_PRIOR, units).value(bits)

    def shortfall(self, rate: float) -> str | None:
        """A warning, if too little was held out to vouch for the rate."""
        if not self.windows:
            return "nothing could be held out, so there is no threshold and nothing is flagged"
        if self.units()[1] >= units_needed(rate):
            return None
        amount, unit = self.amount().split(maxsplit=1)
        doubt = "may be higher"
        if self.step_seconds is None:
            threshold = self.threshold(rate) or 0
            above = sum(window.peak > threshold for window in self.windows)
            most = betaincinv(above + 1, len(self.windows) - above, _CONFIDENCE) if above < len(self.windows) else 1
            doubt = f"is {_CONFIDENCE:.0%} sure to be under {math.ceil(100 * most)}%"
        return (
            f"a false-alarm rate of {rate:g} needs {units_needed(rate)} held-out {unit}, and the reference has "
            f"{amount}, so the threshold is an estimate from a fitted tail and the true rate {doubt}"
        )

    def outliers(self) -> list[HeldOutScore]:
        """The pictures that stand out from the rest, the furthest first. Nine good references in ten have none."""
        if self.step_seconds is not None or not self.windows:
            return []
        tail = ExponentialTail.fit([window.peak for window in self.windows], PICTURE_PRIOR)
        limit = tail.quantile((1 - _CONFIDENCE) / len(self.windows))
        return sorted((window for window in self.windows if window.peak > limit), key=lambda window: -window.peak)


def units_needed(rate: float) -> int:
    """The fewest held-out pictures or minutes that can vouch for a false-alarm rate."""
    return max(1, math.ceil(1 / rate - 1e-9) - 1)


def picture_threshold(scores: np.ndarray, rate: float) -> float:
    """The empirical quantile of ascending held-out scores, extrapolated by their tail if the rate needs more of them.

    The quantile holds whatever their distribution. The highest score may be a defect, so it is capped above the next
    by the tail's scale, or by the extrapolated distance if that is more.

    >>> round(picture_threshold(np.arange(1.0, 100), 0.02)), round(picture_threshold(np.r_[:48.0, 500], 0.02))
    (98, 60)
    """
    count = len(scores)
    sure = np.append(scores[:-1], scores[-2]) if count >= _MIN_SCORES_TO_CAP else scores
    # A heavy tail is flatter at its end.
    tails = [ExponentialTail.fit(sure, PICTURE_PRIOR._replace(max_peaks=most)) for most in (math.inf, _TAIL_END_PEAKS)]
    beyond = max(0.0, *(tail._replace(level=0, share=1 / (count + 1)).quantile(rate) for tail in tails))
    capped = np.minimum(scores, sure[-1] + max(beyond, *(tail.scale for tail in tails)))
    counted = float(np.interp((count + 1) * (1 - rate), np.arange(1, count + 1), capped))
    return max(PICTURE_PRIOR.min_scale, counted + beyond)


def counted_threshold(scores: Sequence[float], rate: float) -> float:
    """A score that a new normal unit exceeds with a probability of at most `rate`, if there are scores enough.

    A new unit is equally likely to take any rank among the n scores, so this is the ⌈(n + 1)(1 − rate)⌉-th smallest.
    With too few it is the highest, or 0.
    """
    return sorted([0.0, *scores])[min(len(scores), max(1, math.ceil((len(scores) + 1) * (1 - rate) - 1e-9)))]


def unit_scores(windows: Sequence[HeldOutScore], steps_per_unit: float) -> tuple[list[float], int]:
    """Pool windows into pictures or minutes. Returns each one's peak, and how many are whole; the last may not be."""
    peaks: dict[int, float] = {}
    steps = 0
    for window in windows:
        unit = int(steps / steps_per_unit)
        peaks[unit] = max(window.peak, peaks.get(unit, 0.0))
        steps += window.steps
    whole = int(steps / steps_per_unit)  # a window that is longer than a minute has its peak in one of them
    return [peaks.get(unit, 0.0) for unit in range(max(whole, max(peaks, default=-1) + 1))], whole


def held_out_reach(steps: int, step_seconds: float, alone: bool) -> tuple[int, int, int] | None:
    """The `Exclusion.reach` (t, y, x) for holding out an item, or None if it is too short to be held out.

    Short items are held out whole. A long one may be its camera's only footage, so its distant parts stay.
    """
    if not alone and steps * step_seconds <= _WHOLE_ITEM_SECONDS:
        return UNLIMITED, UNLIMITED, UNLIMITED
    reach = min(steps // 3, math.ceil(_FAR_SECONDS / step_seconds))
    return (reach, UNLIMITED, UNLIMITED) if reach * step_seconds >= _NEAR_SECONDS else None


def own_neighbourhood(grid: tuple[int, int, int], step_seconds: float) -> tuple[int, int, int]:
    """The `Exclusion.reach` (t, y, x) for composing an item from itself."""
    if grid[0] >= 12:
        return max(4, min(grid[0] // 3, math.ceil(_NEAR_SECONDS / step_seconds))), UNLIMITED, UNLIMITED
    reach = max(1, min(_NEIGHBOURHOOD_CELLS, max(grid[1:]) // 3))
    return UNLIMITED, reach, reach
