"""The closest reference footage to a box."""

import numpy as np
import pytest

from dask_sbc.composition.search import Block
from dask_sbc.retrieval.closest import Shift, closest_shift
from tests.support import synthetic


def total_evidence(model, cells, others):
    distances = np.sqrt(((cells.astype(np.float32) - others) ** 2).sum(axis=-1)).astype(int)
    return (model.null.evaluate(cells)[0] - model.match_bits[model.null.evaluate(others)[1], distances]).sum()


@pytest.mark.parametrize("depth", [1, 4])
def test_it_is_the_best_of_all_shifts(depth):
    rng = np.random.default_rng(depth)
    references = [synthetic.descriptors(rng, 2 * depth - 1, 14, 14) for _ in range(3)]
    query = synthetic.descriptors(rng, depth, 16, 18)
    query[:, 5:13, 7:17] = synthetic.noisy(rng, references[2][-depth:, 1:9, 3:13], 4)
    query[:, 5:13, 7:10] = references[0][:depth, :8, :3]  # a perfect match, but of a smaller part
    index, box = synthetic.index(references, depth > 1), (slice(0, depth), slice(5, 13), slice(7, 17))
    totals = {
        Shift(item, False, (t - 40, y - 5, x - 7)): total_evidence(
            index.model, query[box], np.ascontiguousarray(cells[t : t + depth, y : y + 8, x : x + 10])
        )
        for item, cells in enumerate(references)
        for t, y, x in np.ndindex(depth, 7, 5)
    }
    found = closest_shift(index, Block(query, 40, box))
    assert found == max(totals, key=totals.get) == Shift(2, False, (depth - 41, -4, -4))


def test_a_box_larger_than_the_reference_covers_it():
    rng = np.random.default_rng(0)
    query = synthetic.descriptors(rng, 6, 12, 12)
    index = synthetic.index([query[2:5, 1:9, 3:11].copy()], True)
    found = closest_shift(index, Block(query, 0, (slice(0, 6), slice(0, 12), slice(0, 12))))
    assert found == Shift(0, False, (-2, -1, -3))
