"""A camera's tails, from held-out peaks among which there are incidents."""

import numpy as np
import pytest

from dask_sbc.detection.peaks import _MapTail, rises
from dask_sbc.detection.tails import TailPrior

FOLDS, BITS = 24, 13.7


def threshold(high, units=1200, rows=1200, trusted=0, sampled=1, empty=0, days=0, passages=0):
    """For exponential peaks with the values `high` among them, evenly apart. Each row stands for units / rows.

    The first rows are `trusted`. The map was made for the share `sampled` of the footage, and a second one for all.
    The first folds are so many `days`. Something travels in so many `passages`, which are the highest rows.
    """
    values = 20 + np.random.default_rng(0).exponential(2, (rows, 1))
    values[np.linspace(3, rows - 3, len(high)).astype(int), 0] = high
    table = {"values": values, "typical": values, "units": np.full((rows, 2), units / rows) / (1, sampled)}
    table |= {"fold": np.arange(rows) * FOLDS // rows, "steps": np.ones(rows), "empty": np.full(rows, empty)}
    table["day"] = (table["fold"] + 1) * (table["fold"] < days)
    table["passage"] = np.zeros(rows, int)
    table["passage"][np.argsort(-values[:, 0])[:passages]] = 1 + np.arange(passages)
    prior = TailPrior(floor=10.0, spread=0.1)
    return _MapTail.fit(table, 0, np.arange(rows) < trusted, prior, units / sampled / 1800).tail.value(BITS)


@pytest.mark.parametrize("count", [1, 2, 7])
def test_a_few_incidents_hardly_raise_the_threshold(count):
    assert threshold(np.linspace(100, 200, count)) < 1.25 * threshold([])


def test_high_peaks_in_most_folds_are_routine():
    assert threshold(np.linspace(100, 200, 18)) > 200


def test_high_peaks_on_most_learned_days_are_routine():
    four, five = ([*np.linspace(100, 200, 2 * folds), *[20] * (48 - 2 * folds)] for folds in (4, 5))
    assert threshold(five, days=5) > 150
    assert max(threshold(four, days=4), threshold(five, days=10)) < 1.5 * threshold([])


def test_high_peaks_in_most_of_a_quiet_cameras_few_passages_are_routine():
    assert threshold(np.linspace(100, 200, 6), passages=7) > 150
    for high, passages in (4, 4), (6, 30):
        assert threshold(np.linspace(100, 200, high), passages=passages) < 1.25 * threshold([])


def test_a_few_high_peaks_in_a_thin_sample_are_routine():
    assert threshold(np.linspace(100, 200, 7), sampled=0.05) > 200
    assert threshold([200], sampled=0.05) < 1.25 * threshold([])


def test_ordinary_footage_that_is_added_to_a_short_reference_does_not_raise_its_threshold():
    short = threshold([60], units=100, rows=100, trusted=100)
    assert threshold([60], units=110, rows=110, trusted=100) == pytest.approx(short, rel=0.05)


@pytest.mark.parametrize("high", [[60, 58], [70, 60, 52]])
def test_a_few_incidents_under_twice_the_usual_peaks_hardly_raise_the_threshold(high):
    assert threshold(high, units=300, rows=300) < 1.15 * threshold([], units=300, rows=300)


def test_a_week_allows_for_more_incidents_of_all_sizes():
    week = {"units": 300_000, "rows": 2400}
    assert threshold(np.geomspace(45, 200, 12), **week) < 45
    assert threshold(np.geomspace(45, 200, 12), **week, empty=0.999) > 45


@pytest.mark.parametrize("seed", range(5))
def test_rises_are_separate_and_descend(seed):
    values = np.random.default_rng(seed).exponential(1, 60).round(1)
    found = list(rises(values, np.zeros(60, np.bool_)))
    rows = [row for rise in found for row in range(rise.start, rise.stop)]
    assert len(rows) == len(set(rows)) and (np.diff([values[rise].max() for rise in found]) <= 0).all()
