"""Cutting a reference into folds: the parts that can be held out, and that count as occasions on which a thing is seen.

Neighbouring folds of video are one occasion, since a happening may cross their border.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_sbc.detection.schedule import TIME_LAPSE_FPS, SamplingSchedule

MAX_PICTURES, MAX_FOLDS = 1024, 64
"""The channels learn from at most so many pictures, each a fold, and keep at most so many folds of video."""
UNIT_SECONDS = 2.0
"""A surprise of b bits means that a channel rises so high in one of 2^b normal *units* of this length."""
_FITTED_FOLDS, _SHORT_UNITS = 24, 300
_SPREAD_FOLDS = 8  # enough to leave two occasions when three folds are held out
KEYFRAMES = 4  # in a fold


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

    def subsets(self, labels: np.ndarray) -> list[np.ndarray]:
        """Masks of rows with these folds, each without one occasion that is not trusted. Normal is what all show."""
        doubtful = ~self.trusted[labels]
        masks = [~(doubtful & (labels >= fold) & (labels <= fold + 1)) for fold in np.unique(labels[doubtful])]
        return masks or [~doubtful]

    def held_out_with(self, sample: Sample, of_item: Sequence[Sample]) -> tuple[int, ...]:
        """The folds that a sample is scored without: its own, and the next ones if they may show the same people."""
        near = range(max(0, sample.fold - 1), min(len(self.steps), sample.fold + 2))
        own = {one.fold for one in of_item}
        return tuple(fold for fold in near if fold in own or not (self.trusted[fold] or self.trusted[sample.fold]))

    def extended(
        self, schedules: dict[int, SamplingSchedule], days: dict[int, int] | None = None
    ) -> tuple["Folds", np.ndarray, list[Sample]]:
        """Add items, by their numbers: in folds of about one length, or with their `days` in a fold for each day.

        Footage that is too short for _SPREAD_FOLDS of that length is spread over so many of the latest, so that what
        lasts through it is normal. Folds of its own would soon crowd the others out.

        Returns the new folds, the new number of each old one, and the items' samples. Beyond MAX_FOLDS, adding days
        drops the oldest folds, which get -1, and other footage joins the shortest neighbours.
        """
        unit = unit_steps(next(iter(schedules.values())).step_seconds)
        added = sum(schedule.steps for schedule in schedules.values())
        total = int(self.steps.sum()) + added
        trusted = not days and total < _SHORT_UNITS * unit
        length = math.ceil(max(unit, total / _FITTED_FOLDS))
        rows, samples, done = [list(row) for row in zip(*self, strict=True)], [], 0
        if is_spread := not (days or trusted) and added < _SPREAD_FOLDS * length:
            length, spare = math.ceil(max(unit, added / _SPREAD_FOLDS)), int((~self.trusted).sum()) - _SPREAD_FOLDS
            rows += [[0, 0, False] for _ in range(-spare)]
            # The first of them varies, or what happens at one hour of every appended night would stay in one fold.
            first = len(rows) - _SPREAD_FOLDS - total % (1 + min(max(spare, 0), _SPREAD_FOLDS))
        for item in sorted(schedules, key=days.__getitem__ if days else None):
            steps, day = schedules[item].steps, days[item] if days else 0
            parts = 1 if days else max(1, round(steps / length))  # a short item is not cut
            for part in (range(steps * n // parts, steps * (n + 1) // parts) for n in range(parts)):
                is_open = rows and rows[-1][1:] == [day, trusted] and rows[-1][0] < max(1, 2 * length // 3)
                alike = [n for n, row in enumerate(rows) if row[1] == day] if days else [len(rows) - 1] * bool(is_open)
                if is_spread:
                    alike, done = [first + (done + len(part) // 2) * _SPREAD_FOLDS // added], done + len(part)
                if not alike:
                    rows.append([0, day, trusted])
                rows[fold := alike[0] if alike else len(rows) - 1][0] += len(part)
                samples.append(Sample(item, part, fold))
        numbers = np.arange(len(rows))
        if days:
            numbers = np.maximum(numbers - max(0, len(rows) - MAX_FOLDS), -1)
        while numbers[-1] >= MAX_FOLDS:
            sizes = np.bincount(numbers, [row[0] for row in rows])
            numbers -= numbers > (sizes[:-1] + sizes[1:]).argmin()
        groups = [np.array(rows)[numbers == number] for number in range(numbers[-1] + 1)]
        joined = zip(*((one[:, 0].sum(), one[:, 1].max(), one[:, 2].all()) for one in groups), strict=True)
        kept = [one._replace(fold=int(numbers[one.fold])) for one in samples if numbers[one.fold] >= 0]
        return Folds(*map(np.array, joined)), numbers[: len(self.steps)], kept

    def keyframes(self, sample: Sample, step_seconds: float) -> list[int]:
        """Time steps of a sample that are spread evenly: about KEYFRAMES in its fold, and none within a unit."""
        share = min(KEYFRAMES / self.steps[sample.fold], 1 / unit_steps(step_seconds))
        count = max(1, round(len(sample.steps) * share))
        return [sample.steps[(2 * n + 1) * len(sample.steps) // (2 * count)] for n in range(count)]
