"""Cutting a reference into folds: the parts that can be held out, and that count as occasions on which a thing is seen.

Neighbouring folds of video are one occasion, since a happening may last across their borders.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from dask_sbc.detection.schedule import TIME_LAPSE_FPS

MAX_PICTURES, MAX_FOLDS = 1024, 64
"""The channels learn from at most so many pictures, each a fold, and keep at most so many folds of video."""
UNIT_SECONDS = 2.0
"""A surprise of b bits means that a channel rises so high in one of 2^b normal *units* of this length."""
_FITTED_FOLDS, _SHORT_UNITS = 24, 300
_OCCASION_FOLDS = 4  # of footage that is not learned by days, so an incident may last through an eighth of a fit
_SPREAD_FOLDS = _OCCASION_FOLDS + 4  # enough to leave two occasions when three folds are held out
KEYFRAMES = 4  # in a fold
SETTLING_DAYS = 4
"""The first days of a new habit or view keep their high peaks: each was held out before two others supported it."""


def unit_steps(step_seconds: float) -> float:
    """The time steps in a unit. In a slow recording each step is one."""
    return max(1.0, round(UNIT_SECONDS / step_seconds, 9))


def counted_seconds(step_seconds: float) -> float:
    """For how long a time step counts towards a false-alarm rate: a unit at most, or in a time-lapse a few."""
    return 1 / TIME_LAPSE_FPS if step_seconds >= 1 / TIME_LAPSE_FPS else min(step_seconds, UNIT_SECONDS)


def moment(item: Any, step: Any) -> Any:
    """One number for a time step of a reference's item. `divmod(moment, 2**32)` gives both back."""
    return item * 2**32 + step


class Sample(NamedTuple):
    """Time steps of an item that belong to one fold. Of a picture, `pose` says which mirrored or turned version."""

    item: int
    steps: range
    fold: int
    pose: int = 0


def picture_samples(items: int, poses: int) -> list[Sample]:
    """A seeded draw from so many pictures, each in so many poses."""
    drawn = np.sort(np.random.default_rng(0).permutation(items * poses)[:MAX_PICTURES]).tolist()
    return [Sample(number // poses, range(1), number // poses, number % poses) for number in drawn]


class Folds(NamedTuple):
    """For each fold of video: its time `steps`, the `day` that it was learned from or 0, and whether it is `trusted`.

    A short reference shows most normal things only once, so all that it shows is trusted to be normal. What other
    folds show is normal only if it recurs on a separate occasion.
    """

    steps: np.ndarray = np.zeros(0, np.int64)
    day: np.ndarray = np.zeros(0, np.int64)
    trusted: np.ndarray = np.zeros(0, np.bool_)

    @property
    def occasion_ends(self) -> np.ndarray:
        """For each fold, the last one of the occasion that begins with it. An occasion has at most two days.

        >>> Folds(day=np.array([0, 0, 0, 0, 0, 7, 8, 9])).occasion_ends.tolist()
        [3, 4, 5, 5, 5, 6, 7, 8]
        """
        is_undated, ends = np.pad(self.day == 0, (0, _OCCASION_FOLDS)), np.arange(len(self.day)) + 1
        for _ in range(_OCCASION_FOLDS - 2):
            ends += (self.day == 0) & is_undated[ends]
        return ends

    def subsets(self, labels: np.ndarray) -> list[np.ndarray]:
        """Masks of rows with these folds, each without one occasion that is not trusted. Normal is what all show."""
        doubtful, ends = ~self.trusted[labels], self.occasion_ends
        masks = [~(doubtful & (labels >= fold) & (labels <= ends[fold])) for fold in np.unique(labels[doubtful])]
        return masks or [~doubtful]

    def held_out_with(self, sample: Sample, of_item: Sequence[Sample]) -> tuple[int, ...]:
        """The folds that a sample is scored without: its own, and the next ones if they may show the same people."""
        near = range(max(0, sample.fold - 1), min(len(self.steps), sample.fold + 2))
        own = {one.fold for one in of_item}
        return tuple(fold for fold in near if fold in own or not (self.trusted[fold] or self.trusted[sample.fold]))

    def extended(
        self, steps: dict[int, range], step_seconds: float, days: dict[int, int] | None = None
    ) -> tuple["Folds", np.ndarray, list[Sample]]:
        """Add time steps, by their items: in folds of about one length, or with their `days` in a fold for each day.

        Returns the new folds, the new number of each old one, and the items' samples. Beyond MAX_FOLDS, adding days
        drops the oldest folds, which get -1, and other footage joins the shortest neighbours.
        """
        folds = [_Fold(*row) for row in zip(*self, strict=True)]
        if days:
            samples = _add_days(folds, steps, days)
            numbers = np.maximum(np.arange(len(folds)) - max(0, len(folds) - MAX_FOLDS), -1)
            # A day may come late. Its neighbours must be the days around it, or one night would be two occasions.
            dated = [n for n, fold in enumerate(folds) if fold.day and numbers[n] >= 0]
            numbers[_by_day({n: folds[n].day for n in dated})] = numbers[dated]
        else:
            samples = _add_footage(folds, steps, step_seconds)
            numbers = np.arange(len(folds))
            while numbers[-1] >= MAX_FOLDS:
                sizes = np.bincount(numbers, [fold.steps for fold in folds])
                numbers -= numbers > (sizes[:-1] + sizes[1:]).argmin()
        table = np.array(list(map(astuple, folds)))
        groups = [table[numbers == number] for number in range(numbers.max() + 1)]
        joined = zip(*((one[:, 0].sum(), one[:, 1].max(), one[:, 2].all()) for one in groups), strict=True)
        kept = [one._replace(fold=int(numbers[one.fold])) for one in samples if numbers[one.fold] >= 0]
        return Folds(*map(np.array, joined)), numbers[: len(self.steps)], kept

    def keyframes(self, sample: Sample, step_seconds: float) -> list[int]:
        """Time steps of a sample that are spread evenly: about KEYFRAMES in its fold, and none within a unit."""
        share = min(KEYFRAMES / self.steps[sample.fold], 1 / unit_steps(step_seconds))
        count = max(1, round(len(sample.steps) * share))
        return [sample.steps[(2 * n + 1) * len(sample.steps) // (2 * count)] for n in range(count)]


@dataclass
class _Fold:
    steps: int = 0
    day: int = 0
    trusted: bool = False


def _add_days(folds: list[_Fold], steps: dict[int, range], days: dict[int, int]) -> list[Sample]:
    """Put each item's `steps` into the fold of its day. `folds` is changed."""
    samples = []
    for item in sorted(steps, key=days.__getitem__):
        if days[item] not in (fold.day for fold in folds):
            folds.append(_Fold(day=days[item]))
        number = [fold.day for fold in folds].index(days[item])
        folds[number].steps += len(steps[item])
        samples.append(Sample(item, steps[item], number))
    return samples


def _by_day(days: dict[int, int]) -> list[int]:
    """Sort folds by their days. One of a clock that was set far back stays last, or it would be the next to fade."""
    order: list[int] = []
    for fold, day in days.items():
        at = len(order)
        while at and 0 < days[order[at - 1]] - day <= MAX_FOLDS:
            at -= 1
        order.insert(at, fold)
    return order


def _add_footage(folds: list[_Fold], steps: dict[int, range], step_seconds: float) -> list[Sample]:
    """Cut the items' `steps` into folds of about one length. `folds` is changed."""
    unit, added = unit_steps(step_seconds), sum(map(len, steps.values()))
    total = sum(fold.steps for fold in folds) + added
    trusted, length = total < _SHORT_UNITS * unit, math.ceil(max(unit, total / _FITTED_FOLDS))
    if not trusted and added < _SPREAD_FOLDS * length:
        return _spread(folds, steps, unit, total)
    samples = []
    for item, part in _parts(steps, length):
        if not folds or folds[-1].day or folds[-1].trusted != trusted or folds[-1].steps >= max(1, 2 * length // 3):
            folds.append(_Fold(trusted=trusted))
        folds[-1].steps += len(part)
        samples.append(Sample(item, part, len(folds) - 1))
    return samples


def _spread(folds: list[_Fold], steps: dict[int, range], unit: float, total: int) -> list[Sample]:
    """Share out a little footage among _SPREAD_FOLDS of the latest folds, so that what lasts through it is normal.

    Folds of its own would soon crowd the others out.
    """
    added, untrusted = sum(map(len, steps.values())), takewhile(lambda fold: not fold.trusted, reversed(folds))
    spare = len(list(untrusted)) - _SPREAD_FOLDS
    folds += [_Fold() for _ in range(-spare)]
    # The first of them varies, or what happens at one hour of every appended night would stay in one fold.
    first = len(folds) - _SPREAD_FOLDS - total % (1 + min(max(spare, 0), _SPREAD_FOLDS))
    samples, done = [], 0
    for item, part in _parts(steps, math.ceil(max(unit, added / _SPREAD_FOLDS))):
        samples.append(Sample(item, part, first + (done + len(part) // 2) * _SPREAD_FOLDS // added))
        folds[samples[-1].fold].steps += len(part)
        done += len(part)
    return samples


def _parts(steps: dict[int, range], length: int) -> Iterator[tuple[int, range]]:
    """Each item's time steps, in parts of about this length. A short item is not cut."""
    for item, own in sorted(steps.items()):
        parts = max(1, round(len(own) / length))
        yield from ((item, own[len(own) * n // parts : len(own) * (n + 1) // parts]) for n in range(parts))
