"""Tails, the threshold that they give for a rate, and how much is held out for it."""

import numpy as np
import pytest

from dask_sbc.detection.calibration import UNIT_SECONDS, Calibration, HeldOutScore, units_needed
from dask_sbc.detection.folds import Folds
from dask_sbc.detection.schedule import SamplingSchedule
from dask_sbc.detection.tails import ExponentialTail, TailPrior
from dask_sbc.engine.holdout import windows_to_hold_out
from dask_sbc.media.source import Source
from dask_sbc.store.contents import Contents, SegmentRecord, ShardRecord
from dask_sbc.store.records import Item, Settings

PRIOR = TailPrior(floor=0.5, spread=0.06)
CHANNELS = ("composition",)


def calibration(peaks):
    """Of video, with one peak for each minute."""
    return Calibration([HeldOutScore(0, 60 * i, 60, peak) for i, peak in enumerate(peaks)], 1.0, len(CHANNELS))


def threshold_bits(rate):
    return calibration([0.0]).threshold(rate)


def test_a_tail_gives_the_bits_of_the_true_one():
    draws = np.random.default_rng(0).exponential(0.1, (200, 1000)) + 1
    for bits in 6, 10:
        found = [ExponentialTail.fit(peaks, PRIOR).surprise(1 + 0.1 * np.log(2**bits)) for peaks in draws]
        assert np.median(found) == pytest.approx(bits, abs=0.4)


@pytest.mark.parametrize("peaks", [[], [0.0], [0.0] * 50, [3.0] * 50, [1.0] * 49 + [900.0]])
def test_a_tail_from_few_equal_or_wild_peaks_rises_and_does_not_flag_them(peaks):
    tail = ExponentialTail.fit(peaks, PRIOR)
    assert 0 < tail.scale < np.inf
    assert tail.surprise(np.float32(max([*peaks, PRIOR.floor]))) < threshold_bits(0.02) + 1  # of two tails


@pytest.mark.parametrize("rate", [0.02, 0.3, 0.9])
def test_the_rate_holds_for_all_channels_together(rate):
    minutes = 4000
    bits = -np.log2(np.random.default_rng(0).random((minutes, round(60 / UNIT_SECONDS), len(CHANNELS))))
    assert (bits.max(axis=(1, 2)) > threshold_bits(rate)).mean() == pytest.approx(rate, abs=3 * np.sqrt(rate / minutes))


def test_held_out_minutes_are_the_floor_of_the_threshold_and_enough_of_them_vouch_for_the_rate():
    assert threshold_bits(0.1) < calibration([40.0] * 8).threshold(0.1) == 40 == calibration([40.0] * 9).threshold(0.1)
    assert "an estimate" in calibration([40.0] * 8).shortfall(0.1) and calibration([40.0] * 9).shortfall(0.1) is None
    assert calibration([1.0] * 9).threshold(0.1) == threshold_bits(0.1)


def hours_of_video(hours, steps=300):
    """The contents of a reference of one item at 10 frames a second, in segments of so many time steps."""
    settings = Settings(True, 16, 10.0, False, (steps // 5, 8, 8), "video", CHANNELS)
    item = Item(Source("a", "video", "a.mp4", ""), "", (16, 16), 36_000 * hours, 3600.0 * hours)
    segments = (SegmentRecord(0, False, start, (steps, 4, 4)) for start in range(0, item.frames // 2, steps))
    shards = [ShardRecord(str(one.start), [one]) for one in segments]
    return Contents(settings, "model").extended([(item, (item.frames // 2, 4, 4))], shards)


def held_out(contents, known, first_item, rate):
    windows = windows_to_hold_out(contents, known, first_item, rate)
    return [HeldOutScore(0, window.start, window.stop - window.start, 1.0) for window in windows]


@pytest.mark.parametrize("rate", [0.02, 0.004, 0.002])
def test_as_much_is_held_out_as_the_rate_needs_also_beyond_two_hours(rate):
    contents = hours_of_video(12)
    at_once = held_out(contents, [], 0, rate)
    assert Calibration(at_once, 0.2).shortfall(rate) is None
    assert Calibration(at_once, 0.2).units()[1] <= max(120, 1.2 * units_needed(rate))
    assert at_once[-1].start > 0.98 * contents.steps

    known = held_out(contents, [], 0, 0.5)
    later = held_out(contents, known, None, rate)
    assert not set(known) & set(later) and Calibration(known + later, 0.2).shortfall(rate) is None


@pytest.mark.parametrize("fps", [0.1, 1, 2, 7.5, 30])
def test_samples_cover_every_time_step_once_and_leave_no_fold_empty(fps):
    rng = np.random.default_rng(0)
    for _ in range(40):
        schedules = [
            SamplingSchedule(fps, int(frames)) for frames in 10 ** rng.uniform(0, rng.uniform(0, 4), rng.integers(1, 6))
        ]
        folds, _, samples = Folds().extended(
            {n: range(one.steps) for n, one in enumerate(schedules)}, schedules[0].step_seconds
        )
        covered = [(sample.item, step) for sample in samples for step in sample.steps]
        assert covered == [(item, step) for item, schedule in enumerate(schedules) for step in range(schedule.steps)]
        assert {sample.fold for sample in samples} == set(range(samples[-1].fold + 1))
        assert any(folds.keyframes(sample, 2 / fps) for sample in samples)
