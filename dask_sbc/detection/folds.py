"""Cutting a reference into samples, which are learned in separate tasks, and folds, which can be held out."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.detection.observation import SamplingSchedule

MAX_PICTURES = 1024
"""The channels learn from at most so many pictures, each a fold."""
_MAX_FOLDS, _FOLD_SECONDS = 24, 2.0
_SAMPLE_STEPS = 256
_MAX_KEYFRAMES, _VIEW_SAMPLE = 96, 48


class Sample(NamedTuple):
    """Time steps of an item that belong to one fold, and those of them that are keyframes.

    Of a picture, `pose` is the number of the mirrored or turned version that is meant.
    """

    item: int
    steps: range
    fold: int
    keyframes: Sequence[int] = ()
    pose: int = 0


class Appended(NamedTuple):
    """The items and time steps that were added since the channels were fitted. Such videos make one further fold."""

    items: int = 0
    steps: int = 0

    def are_few_of(self, total: int) -> bool:
        """Whether they could lie between two of the snapshots from which `total` time steps choose their views."""
        return self.steps * _VIEW_SAMPLE < total


def picture_samples(items: int, poses: int) -> list[Sample]:
    """A seeded draw from so many pictures, each in so many poses."""
    drawn = np.sort(np.random.default_rng(0).permutation(items * poses)[:MAX_PICTURES]).tolist()
    return [Sample(number // poses, range(1), number // poses, pose=number % poses) for number in drawn]


def video_samples(schedules: Sequence[SamplingSchedule], appended: int = 0) -> list[Sample]:
    """The items end to end, in folds of about one length. A short item is not cut. The `appended` last share a fold."""
    first_appended = len(schedules) - appended
    total, fps = sum(schedule.steps for schedule in schedules[:first_appended]), schedules[0].fps
    length = max(math.ceil(_FOLD_SECONDS * fps / 2), math.ceil(total / _MAX_FOLDS))
    samples, done, fold, filled = list[Sample](), 0, 0, 0
    for item, schedule in enumerate(schedules[:first_appended]):
        folds = max(1, round(schedule.steps / length))
        for part in range(folds):
            first, end = schedule.steps * part // folds, schedule.steps * (part + 1) // folds
            if filled >= max(1, 2 * length // 3):
                fold, filled = fold + 1, 0
            samples += _samples(item, range(first, end), fold, done, total, fps)
            filled += end - first
        done += schedule.steps
    return samples + appended_samples(schedules[first_appended:], first_appended, fold + 1, total, total)


def appended_samples(
    schedules: Sequence[SamplingSchedule], first_item: int, fold: int, done: int, fitted: int
) -> list[Sample]:
    """The samples of items that follow `done` time steps, of which the channels were fitted to the first `fitted`."""
    samples: list[Sample] = []
    for item, schedule in enumerate(schedules, first_item):
        samples += _samples(item, range(schedule.steps), fold, done, fitted, schedule.fps)
        done += schedule.steps
    return samples


def _samples(item: int, steps: range, fold: int, done: int, total: int, fps: float) -> Iterator[Sample]:
    """The item follows `done` time steps. Keyframes are spaced as if there were `total`."""
    every = max(round(_FOLD_SECONDS * fps / 2), math.ceil(total / _MAX_KEYFRAMES), 1)
    for start in range(0, len(steps), _SAMPLE_STEPS):
        some = steps[start : start + _SAMPLE_STEPS]
        yield Sample(item, some, fold, [step for step in some if (done + step) % every == min(every, total) // 2])


def view_sample(schedules: Sequence[SamplingSchedule]) -> list[tuple[int, int]]:
    """(item, snapshot) spread evenly over some items, from which the views are chosen."""
    starts = np.cumsum([0, *(schedule.snapshots for schedule in schedules)])
    chosen = np.unique(((np.arange(_VIEW_SAMPLE) + 0.5) * starts[-1] / _VIEW_SAMPLE).astype(np.int64))
    items = np.searchsorted(starts, chosen, side="right") - 1
    return list(zip(items.tolist(), (chosen - starts[items]).tolist(), strict=True))


def folds_to_hold_out(sample: Sample, of_item: Sequence[Sample]) -> tuple[int, ...]:
    """The folds that a sample is scored without: its own, and its item's next ones, which show the same people."""
    return tuple(sorted({one.fold for one in of_item if abs(one.fold - sample.fold) <= 1}))
