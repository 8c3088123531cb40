"""Distances, keys, the tree, what is indexed, and routing."""

import numba
import numpy as np
import pytest

from dask_sbc.composition.growth import MAX_SHARDS
from dask_sbc.composition.index import (
    KEY_BYTES,
    NOT_FOUND,
    Neighbours,
    build_index,
    look_up,
    neighbourhoods,
    nothing_forbidden,
    squared_distance,
)
from dask_sbc.composition.reference_index import Router, route_keys
from dask_sbc.composition.search import UNLIMITED, Block, Exclusion
from dask_sbc.composition.shard import _UNCHANGED_DISTANCE, Segment, build_shard, changed_cells
from tests.support import naive, synthetic


@numba.njit
def distance(left, i, right, j):
    return squared_distance(left, i, right, j)


@pytest.mark.parametrize("width", [16, 32, 48])
def test_distance_equals_the_oracle(width):
    rows = np.random.default_rng(0).integers(0, 256, (12, width), np.uint8)
    rows[0], rows[1] = 0, 255
    found = [[distance(rows, i, rows, j) for j in range(12)] for i in range(12)]
    np.testing.assert_array_equal(found, naive.squared_distances(rows, rows))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 7), (4, 24, 25)])
def test_keys_are_the_projected_neighbourhoods(shape):
    model, cells = synthetic.model(True).keys, synthetic.descriptors(np.random.default_rng(0), *shape)
    places = np.argwhere(np.ones(shape)).astype(np.int32)
    around = np.array([naive.neighbourhood(cells, place, model.taps) for place in places])
    np.testing.assert_array_equal(neighbourhoods(cells, places, model.taps), around)

    keys, projected = model.keys(cells, places), around @ model.projection.astype(float) - model.centre
    unclipped = (keys > 0) & (keys < 255)
    line = np.polyfit(projected[unclipped], keys[unclipped], 1)
    assert np.abs(np.clip(np.polyval(line, projected), 0, 255) - keys).max() < 1
    np.testing.assert_array_equal(model.keys(cells, places[-1:]), keys[-1:])


def indexed(count, levels):
    rng = np.random.default_rng(count)
    keys, queries = (rng.integers(0, levels, (n, KEY_BYTES), np.uint8) for n in (count, 20))
    entries = np.column_stack([np.arange(count) % 2, np.arange(count), rng.integers(0, 9, (count, 2))])
    return keys, entries, build_index(keys, entries), queries


@pytest.mark.parametrize("levels", [1, 2, 256])
@pytest.mark.parametrize("count", [1, 48, 49, 1000])
def test_looking_in_all_leaves_is_exact(count, levels):
    keys, entries, index, queries = indexed(count, levels)
    found, distances, k = Neighbours.none(20, 3), naive.squared_distances(queries, keys), min(3, count)
    look_up(index, 0, queries, np.zeros((20, 3), np.int32), nothing_forbidden(2), len(index.splits), found)
    rows = found.entries[:, :k, 1]
    np.testing.assert_array_equal(found.distances[:, :k], np.sort(distances)[:, :k])
    np.testing.assert_array_equal(found.distances[:, :k], np.take_along_axis(distances, rows, 1))
    np.testing.assert_array_equal(found.entries[:, :k], entries[rows])
    assert all(len(set(row)) == k for row in rows)
    assert (found.distances[:, k:] == NOT_FOUND).all()


def test_forbidden_shifts_are_passed_over():
    keys, entries, index, queries = indexed(500, 256)
    places, forbidden, found = np.full((20, 3), 2, np.int32), nothing_forbidden(5), Neighbours.none(20, 2)
    forbidden[4] = (0, 400), (-2, 5), (-1, 9)
    look_up(index, 3, queries, places, forbidden, len(index.splits), found)
    moves = entries[:, 1:] - 2
    barred = (entries[:, 0] == 1) & ((moves >= forbidden[4, :, 0]) & (moves < forbidden[4, :, 1])).all(axis=1)
    np.testing.assert_array_equal(found.distances, np.sort(naive.squared_distances(queries, keys[~barred]))[:, :2])
    assert set(found.entries[..., 0].ravel()) == {3, 4}


def test_few_leaves_find_a_key_that_is_held():
    keys, _, index, _ = indexed(1000, 256)
    found = Neighbours.none(1000, 1)
    look_up(index, 0, keys, np.zeros((1000, 3), np.int32), nothing_forbidden(2), 4, found)
    assert not found.distances.any()


def test_worth_indexing_equals_the_oracle():
    drift = np.random.default_rng(0).normal(0, np.sqrt(_UNCHANGED_DISTANCE) / 2, (20, 3, 5, synthetic.DIMENSIONS))
    cells = np.clip(128 + drift.cumsum(axis=0), 0, 255).astype(np.uint8)
    chosen = changed_cells(cells)
    np.testing.assert_array_equal(chosen, naive.worth_indexing(cells, _UNCHANGED_DISTANCE * synthetic.DIMENSIONS))
    assert 0 < chosen[1:].mean() < 1


def test_a_shards_entries_lead_to_their_cells_and_still_cells_are_indexed_once():
    rng, model = np.random.default_rng(0), synthetic.model(True)
    volumes = [synthetic.descriptors(rng, 3, 4, 5), np.repeat(synthetic.descriptors(rng, 1, 6, 2), 9, axis=0)]
    shard = build_shard([Segment(i, False, 0, cells) for i, cells in enumerate(volumes)], model.null, model.keys)
    entries = shard.tree.entries
    assert len(entries) == 3 * 4 * 5 + 6 * 2
    np.testing.assert_array_equal(shard.cells[shard.rows_of(entries)], [volumes[s][t, y, x] for s, t, y, x in entries])


def test_a_shard_in_which_everything_moves_has_a_bounded_index(monkeypatch):
    monkeypatch.setattr("dask_sbc.composition.shard._MAX_CHANGES", 100)
    rng, model = np.random.default_rng(0), synthetic.model(True)
    moving, still = (
        build_shard([Segment(0, False, 0, synthetic.descriptors(rng, *shape))], model.null, model.keys).tree
        for shape in ((9, 5, 5), (1, 15, 15))
    )
    assert (len(moving.keys), len(still.keys)) == (113, 225) and set(moving.entries[:, 1]) == set(range(9))


def routed(sources, exclusion=None):
    """The shards for a query of time step 5 that shows these of ten shards. Shard n holds step n of item 0."""
    rng = np.random.default_rng(0)
    references = [synthetic.descriptors(rng, 1, 12, 12) for _ in range(10)]
    index, cells = synthetic.index(references, False), np.concatenate([references[i] for i in sources], axis=2)
    extents = np.array([[(0, 0), (step, step)] for step in range(10)])
    router = Router.of([route_keys(index.shard(number)) for number in range(10)], extents)
    return router.choose_shards(Block(cells, 5, tuple(slice(0, n) for n in cells.shape[:3])), index.model, exclusion)


@pytest.mark.parametrize("sources", [(9,), (2, 7), (5, 6, 8)])
def test_routing_chooses_the_shards_that_hold_the_query(sources):
    chosen = routed(sources)
    assert set(sources) <= set(chosen)
    assert len(set(chosen)) == len(chosen) <= MAX_SHARDS


@pytest.mark.parametrize(
    ("exclusion", "usable"),
    [
        (Exclusion(0, (2, UNLIMITED, UNLIMITED)), {3, 7}),
        (Exclusion(1, (2, UNLIMITED, UNLIMITED)), {3, 6, 7}),
        (Exclusion(1, (2, UNLIMITED, UNLIMITED), related=(0,)), {3, 7}),
        (Exclusion(0, (UNLIMITED, 2, 2)), {3, 6, 7}),
    ],
)
def test_routing_spends_no_place_on_a_shard_that_is_held_out(exclusion, usable):
    chosen = set(routed((3, 6, 7), exclusion))
    assert len(chosen) == MAX_SHARDS and chosen & {3, 6, 7} == usable
