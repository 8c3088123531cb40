"""Shortlisting segments by their sampled keys."""

import numpy as np
import pytest

from dask_sbc.retrieval.shortlist import SAMPLE_KEYS, SegmentIndex
from tests.support import naive


def indexed(samples):
    return SegmentIndex(len(samples), samples.__getitem__)


@pytest.mark.parametrize("tree_keys", [2**21, 1000])
def test_closeness_equals_its_oracle_and_the_tree_finds_the_closest(monkeypatch, tree_keys):
    monkeypatch.setattr("dask_sbc.retrieval.shortlist._TREE_KEYS", tree_keys)
    samples = np.random.default_rng(0).integers(256, size=(40, SAMPLE_KEYS, 32), dtype=np.uint8)
    query, index = samples[17] ^ 1, indexed(samples)
    assert len(index.tree.keys) <= tree_keys
    segments = index.closest(query, 11)
    assert len(segments) == 11 and segments[0] == 17
    logs = np.log1p([naive.squared_distances(query, samples[segment]).min(axis=1) for segment in segments])
    second_best = np.sort(logs, axis=0)[1]
    np.testing.assert_allclose(index.closeness(query, segments), (second_best - logs).clip(0).mean(axis=1))


def test_a_segment_that_holds_part_of_the_query_beats_those_that_are_all_a_little_like_it():
    rng = np.random.default_rng(0)
    query = rng.integers(30, 226, size=(SAMPLE_KEYS, 32))
    samples = query + rng.integers(-20, 21, size=(40, *query.shape))
    samples[5, :64], samples[5, 64:] = query[:64] + 3, 0
    assert indexed(samples.astype(np.uint8)).closest(query.astype(np.uint8), 40)[0] == 5
