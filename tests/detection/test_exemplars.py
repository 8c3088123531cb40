"""Exemplars against plain loops, and the folds that count as their occasions."""

from functools import reduce
from itertools import product

import numpy as np
import pytest

from dask_sbc.detection.exemplars import ExemplarIndex, merge_exemplars
from dask_sbc.detection.folds import MAX_FOLDS, Folds

RADIUS, GRID, FOLDS = 16.0, (3, 4), 6


def moments(rng, count):
    """Patches (y, x, 32) that are each near one of a few kinds, of which the later are rarer."""
    kinds = rng.integers(40, 216, (8, 32))
    return np.uint8(kinds[rng.geometric(0.5, (count, *GRID)).clip(max=7)] + rng.integers(-1, 2, (count, *GRID, 32)))


def as_rows(patches, fold):
    places = np.arange(np.prod(GRID), dtype=np.int32)
    folds = np.full(len(places), 1 << fold, np.uint64)
    return {"patches": patches.reshape(-1, 32), "place": places, "folds": folds, "origin": np.int64(places * 0 + fold)}


def learned(seen):
    rows = (as_rows(patches, number * FOLDS // len(seen)) for number, patches in enumerate(seen))
    return reduce(lambda first, second: merge_exemplars(first, second, RADIUS), rows)


def apart(one, other):
    return np.linalg.norm(np.subtract(one, other, dtype=np.float64), axis=-1)


@pytest.mark.parametrize("seed", range(4))
def test_each_patch_has_one_exemplar_which_knows_all_its_folds(seed):
    rows = learned(seen := moments(np.random.default_rng(seed), 30))
    for place, (y, x) in enumerate(np.ndindex(GRID)):
        own = rows["place"] == place
        is_near = apart(rows["patches"][own][:, None], seen[:, y, x]) <= RADIUS
        assert (is_near.sum(axis=0) == 1).all()
        assert rows["folds"][own].tolist() == [sum({1 << n // 5 for n in np.flatnonzero(row)}) for row in is_near]
    assert len(learned(np.tile(seen, (10, 1, 1, 1)))["place"]) == len(rows["place"])


@pytest.mark.parametrize(("seed", "trusted", "is_dated"), list(product(range(3), [False, True], [False, True])))
def test_the_search_gives_the_distance_within_which_two_occasions_lie(seed, trusted, is_dated):
    *seen, query = moments(np.random.default_rng(seed), 31)
    rows, occasion = learned(seen), 2 if is_dated else 4

    def reach(patch, place):
        own = rows["place"] == place
        distances = apart(rows["patches"][own], patch)
        folds = [[fold for fold in range(FOLDS) if mask >> fold & 1] for mask in rows["folds"][own].tolist()]
        nearest = folds[distances.argmin()]
        supporting = [d for d, other in zip(distances, folds, strict=True) if np.ptp(nearest + other) >= occasion]
        return distances.min() if trusted or not supporting else min(supporting)

    own = np.reshape([reach(query[at], place) for place, at in enumerate(np.ndindex(GRID))], GRID)
    wanted = own.copy()
    for at, (place, other) in product(np.ndindex(GRID), enumerate(np.ndindex(GRID))):
        if own[at] > max(RADIUS, np.median(own)) and np.abs(np.subtract(at, other)).max() == 1:
            wanted[at] = min(wanted[at], 1.3 * reach(query[at], place))
    folds = Folds(np.ones(FOLDS), np.arange(1, FOLDS + 1) * is_dated, np.full(FOLDS, trusted))
    found = ExemplarIndex.of(rows, folds).distances(query, RADIUS)
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.mark.parametrize("by_days", [False, True])
def test_folds_hold_every_step_once_and_never_grow_too_many(by_days):
    rng, folds, total = np.random.default_rng(0), Folds(), 0
    for item in range(3 * MAX_FOLDS):
        steps = range(start := item % 3 * 100, start + int(rng.integers(1, 10_000)))
        folds, _, samples = folds.extended({item: steps}, 0.2, {item: 1 + item // 2} if by_days else None)
        total += len(steps)
        assert [step for one in samples for step in one.steps] == list(steps)
        assert len(folds.steps) <= MAX_FOLDS and (by_days or folds.steps.sum() == total)
    assert not by_days or folds.day.tolist() == list(range(33, 97))


def test_a_short_append_to_a_long_reference_goes_into_no_trusted_fold():
    folds = Folds()
    for item, (frames, days) in enumerate([(3000, None), (300, {1: 700_000}), (2000, None), (1200, None)]):
        folds, _, samples = folds.extended({item: range(frames // 2)}, 0.2, days)
    assert folds.trusted.any() and not folds.trusted[[one.fold for one in samples]].any()


def test_short_appends_are_spread_over_the_latest_folds_and_join_none():
    folds, used = Folds().extended({0: range(1_200_000)}, 0.2)[0], set()
    for item in range(1, 40):
        folds, numbers, samples = folds.extended({item: range(400)}, 0.2)
        assert np.diff([one.fold for one in samples]).tolist() == [1] * 7 and numbers.tolist() == list(range(24))
        used.update(one.fold for one in samples)
    assert used == set(range(8, 24))
