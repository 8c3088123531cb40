"""Thresholds from the scores of normal material that was held out of the reference."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import betaincinv

from dask_sbc.composition.search import ANY
from dask_sbc.detection.spread import Spread, fitted_threshold
from dask_sbc.detection.surprise import threshold_bits

_MARGIN_BITS, _CONFIDENCE = 0.5, 0.9
_WHOLE_ITEM_SECONDS, _FAR_SECONDS, _NEAR_SECONDS = 60.0, 30.0, 2.0
_NEIGHBOURHOOD_CELLS = 12


class HeldOut(NamedTuple):
    """The peak score of a window of `steps` time steps of a reference item, composed from the rest."""

    item: int
    start: int
    steps: int
    peak: float


class Calibration(NamedTuple):
    """The held-out windows of a reference. `step_seconds` is None for images.

    With `has_tails` the threshold for any rate comes from a fitted tail. The scores of video are then surprise.
    """

    windows: Sequence[HeldOut]
    step_seconds: float | None
    has_tails: bool = False

    def units(self) -> tuple[list[float], int]:
        """The peak score of each held-out image or minute, and the count of whole ones."""
        return unit_scores(self.windows, 60 / self.step_seconds if self.step_seconds else 1)

    def amount(self) -> str:
        """How much was held out, with its unit."""
        steps = sum(window.steps for window in self.windows)
        return f"{steps * self.step_seconds / 60:.2f} minutes" if self.step_seconds else f"{steps} images"

    def threshold(self, rate: float) -> float | None:
        scores, units = self.units()
        if not (self.has_tails and scores):
            return threshold_for(scores, units, rate)
        if self.step_seconds is None:
            return fitted_threshold(scores, rate)
        # Held-out minutes can raise it and never lower it: they share the reference's weather, and new ones will not.
        counted = threshold_for(scores, units, rate) if units >= units_needed(rate) else None
        return max(threshold_bits(rate), counted or 0.0)

    def shortfall(self, rate: float) -> str | None:
        """A warning, if too little was held out to vouch for the rate."""
        if not self.windows:
            return "nothing could be held out, so there is no threshold and nothing is flagged"
        if self.units()[1] >= units_needed(rate):
            return None
        amount, unit = self.amount().split()
        how = "an estimate from a fitted tail" if self.has_tails else "set above every held-out score"
        doubt = "may be higher"
        if self.has_tails and self.step_seconds is None:
            above = sum(window.peak > (self.threshold(rate) or 0) for window in self.windows)
            most = betaincinv(above + 1, len(self.windows) - above, _CONFIDENCE) if above < len(self.windows) else 1
            doubt = f"is {_CONFIDENCE:.0%} sure to be under {math.ceil(100 * most)}%"
        return (
            f"a false-alarm rate of {rate:g} needs {units_needed(rate)} held-out {unit}, and the reference has "
            f"{amount}, so the threshold is {how} and the true rate {doubt}"
        )

    def outliers(self) -> list[HeldOut]:
        """The pictures that stand out from the rest, the furthest first. Nine good references in ten have none."""
        if not (self.has_tails and self.step_seconds is None and self.windows):
            return []
        limit = Spread.fit([window.peak for window in self.windows]).exceeded_by((1 - _CONFIDENCE) / len(self.windows))
        return sorted((window for window in self.windows if window.peak > limit), key=lambda window: -window.peak)


def units_needed(rate: float) -> int:
    """The fewest held-out images or minutes that can vouch for a false-alarm rate."""
    return max(1, math.ceil(1 / rate - 1e-9) - 1)


def threshold_for(scores: Sequence[float], units: int, rate: float) -> float | None:
    """A score that a new normal unit exceeds with a probability of at most `rate`.

    The first `units` of `scores` are whole images or minutes. A new one is equally likely to take any rank among
    them, so the threshold is the ⌈(n + 1)(1 − rate)⌉-th smallest. With too few it lies above every score.
    """
    if not scores:
        return None
    if units < units_needed(rate):
        return max(scores) + _MARGIN_BITS
    return sorted(scores[:units])[max(1, math.ceil((units + 1) * (1 - rate) - 1e-9)) - 1]


def unit_scores(windows: Sequence[HeldOut], steps_per_unit: float) -> tuple[list[float], int]:
    """The peak of each image or minute of windows, the last perhaps a part of one, and the count of whole ones."""
    peaks: dict[int, float] = {}
    steps = 0
    for window in windows:
        unit = int(steps / steps_per_unit)
        peaks[unit] = max(window.peak, peaks.get(unit, 0.0))
        steps += window.steps
    return list(peaks.values()), min(len(peaks), int(steps / steps_per_unit))


def held_out_reach(steps: int, step_seconds: float, alone: bool) -> tuple[int, int, int] | None:
    """How much of its own item a held-out cell may not use; None if that would leave it nothing.

    Short items are held out whole. A long one may be its camera's only footage, so its far parts stay.
    """
    if not alone and steps * step_seconds <= _WHOLE_ITEM_SECONDS:
        return ANY, ANY, ANY
    reach = min(steps // 3, math.ceil(_FAR_SECONDS / step_seconds))
    return (reach, ANY, ANY) if reach * step_seconds >= _NEAR_SECONDS else None


def own_neighbourhood(grid: tuple[int, int, int], step_seconds: float) -> tuple[int, int, int]:
    """What a cell may not be composed from, when an item is composed from itself."""
    if grid[0] >= 12:
        return max(4, min(grid[0] // 3, math.ceil(_NEAR_SECONDS / step_seconds))), ANY, ANY
    reach = max(1, min(_NEIGHBOURHOOD_CELLS, max(grid[1:]) // 3))
    return ANY, reach, reach
