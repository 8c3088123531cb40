"""Spectral clustering of the graph of similarities."""

import numpy as np
import pandas as pd
import pytest

from dask_sbc.retrieval.clusters import Link, find_clusters


def planted(sizes, seed=0, strays=2):
    """Links within groups of these sizes, and weaker ones to any item. Some items match everything twice as well."""
    rng, truth = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    ease, links = rng.uniform(1, 2, len(truth)), {}
    for item, group in enumerate(truth):
        for other in [*rng.permutation(np.flatnonzero(truth == group))[:15], *rng.choice(len(truth), strays)]:
            strength = rng.uniform(4, 6) if truth[other] == group else rng.uniform(0.5, 2)
            links[item, other] = strength * ease[item] * ease[other]
    return truth, [Link(*pair, value) for pair, value in links.items() if pair[0] != pair[1]]


@pytest.mark.parametrize("strays", [0, 2])
@pytest.mark.parametrize("dense_items", [1000, 10])
def test_planted_groups_are_found_with_and_without_k(monkeypatch, strays, dense_items):
    monkeypatch.setattr("dask_sbc.retrieval.clusters._DENSE_ITEMS", dense_items)
    truth, links = planted([40, 30, 20, 15, 12], strays=strays)
    for k in 5, None:
        labels, typicality = find_clusters(len(truth), links, k)
        np.testing.assert_array_equal(labels, truth)
        assert pd.Series(typicality).groupby(labels).max().eq(1).all() and typicality.min() > 0


def test_copies_of_items_do_not_become_clusters_of_their_own():
    truth, links = planted([20, 20, 20])
    links = [link for link in links if link.item // 2 != link.other // 2]
    links += [Link(item, item + 1, 200.0) for item in range(0, 60, 2)]
    np.testing.assert_array_equal(find_clusters(60, links)[0], truth)


@pytest.mark.parametrize("seed", range(5))
def test_any_k_up_to_the_number_of_items_gives_that_many_clusters(seed):
    rng = np.random.default_rng(seed)
    links = [Link(*pair, rng.choice([1.0, 2.0])) for pair in np.argwhere(rng.random((12, 12)) < 0.04 * seed)]
    for k in range(1, 13):
        labels, _ = find_clusters(12, [link for link in links if link.item != link.other], k)
        sizes = np.bincount(labels[labels >= 0])
        assert len(sizes) == k and sizes.min() > 0 and (np.diff(sizes) <= 0).all()


def test_the_hub_of_a_cluster_is_its_most_typical_member():
    labels, typicality = find_clusters(6, [Link(2, other, 3.0) for other in (0, 1, 3, 4)], 1)
    assert labels.tolist() == [0, 0, 0, 0, 0, -1] and typicality.argmax() == 2 and typicality[5] == 0
