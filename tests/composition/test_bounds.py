"""The bounds against the true GES, and the regions against the descriptors."""

import numpy as np
import pytest

from dask_sbc.composition.gather import BlockRegions
from dask_sbc.composition.reference_index import block_areas
from dask_sbc.composition.search import Block, Exclusion
from dask_sbc.composition.shape_codes import OutlineCode
from tests.support import naive, synthetic

TINY = [(1, 1, 1), (1, 2, 3), (1, 2, 4), (2, 2, 2)]


def scene(seed, shape, reference_shape, **how):
    rng = np.random.default_rng(seed)
    references = [synthetic.descriptors(rng, *reference_shape) for _ in range(2)]
    index = synthetic.index(references, temporal=reference_shape[0] > 1)
    query = synthetic.collage(rng, references, shape, **how)
    return index, naive.Evidence(query, references, index.model.null, index.model.match_bits)


def tiny_scene(shape, sigma):
    return scene(sigma, shape, (2 * shape[0] - 1, 3, 4), pieces=2, sigma=sigma)


def compose(index, query, block=(99, 99, 99), start=0, exclusion=None):
    code = OutlineCode(index.descriptor.temporal)
    found = [index.search(Block(query, start, area), code, exclusion) for area in block_areas(query.shape[:3], block)]
    return index.gather(found, start, code)


def gathered(index, evidence, shift_of, pes):
    """The product's composition from disjoint regions, each under its shift, given the PES of earlier ones."""
    owner, held = np.full(evidence.shape, -1, np.int32), np.zeros(evidence.shape, np.float32)
    for number, (region, shift) in enumerate(shift_of.items()):
        for cell in region:
            owner[cell], held[cell] = number, evidence.at(cell, shift)
    shifts = np.array([(item, 0, *move) for item, *move in shift_of.values()], np.int64).reshape(-1, 5)
    findings = BlockRegions((0, 0, 0), shifts, owner, held, pes, np.zeros_like(held))
    return index.gather([findings], 0, OutlineCode(index.descriptor.temporal))


@pytest.mark.parametrize("sigma", [0, 6, 20, 80])
@pytest.mark.parametrize("shape", TINY)
def test_an_exhaustive_search_brackets_the_true_ges(shape, sigma):
    """The product is shown every region, and works out PES and both bounds itself."""
    index, evidence = tiny_scene(shape, sigma)
    temporal = index.descriptor.temporal
    ges, pes, best = naive.exhaustive_search(evidence, temporal, log_n=np.log2(1000))
    table = {cell: np.array([evidence.at(cell, shift) for shift in evidence.shifts]) for cell in np.ndindex(shape)}
    found = np.zeros(shape, np.float32)
    for region in naive.all_regions(shape):
        shift = evidence.shifts[sum(table[cell] for cell in region).argmax()]
        found = gathered(index, evidence, {region: shift}, found).pes

    composed = gathered(index, evidence, best, found)

    np.testing.assert_allclose(composed.pes, pes, atol=1e-3)
    assert composed.lower - 1e-3 <= ges <= composed.upper
    assert composed.upper == pytest.approx(pes.sum(), abs=1e-3)
    worth = sum(evidence.les(r, shift) - naive.outline_length(r, shape, temporal) for r, shift in best.items())
    assert composed.lower == pytest.approx(worth - np.log2(1000), abs=1e-3)


@pytest.mark.parametrize("sigma", [0, 6, 20, 80])
@pytest.mark.parametrize("shape", TINY)
def test_the_real_search_stays_below_the_true_ges(shape, sigma):
    index, evidence = tiny_scene(shape, sigma)
    composed = compose(index, evidence.query)
    ges, pes, _ = naive.exhaustive_search(evidence, index.descriptor.temporal, composed.log_n)
    assert composed.lower <= ges + 1e-3
    assert composed.lower <= composed.upper
    assert (composed.pes <= pes + 1e-3).all()


@pytest.mark.parametrize("shape", [(1, 2, 4), (2, 2, 2)])
def test_the_real_search_gives_each_cell_of_a_copy_the_mean_les(shape):
    reference = synthetic.descriptors(np.random.default_rng(4), shape[0], 3, 5)
    index = synthetic.index([reference], temporal=shape[0] > 1)
    query = reference[:, 1:, 1 : 1 + shape[2]].copy()
    evidence = naive.Evidence(query, [reference], index.model.null, index.model.match_bits)
    les = evidence.les(naive.cells_of(np.ones(shape)), (0, 0, 1, 1))
    np.testing.assert_allclose(
        index.grow(Block(query, 0, *block_areas(shape, shape))).assignments.pes, les / 8, rtol=1e-4
    )
    composed = compose(index, query)
    assert composed.upper == pytest.approx(les, rel=1e-4)
    assert naive.exhaustive_search(evidence, index.descriptor.temporal, composed.log_n)[0] <= composed.upper


@pytest.mark.parametrize("block", [(99, 99, 99), (99, 5, 7)])
@pytest.mark.parametrize(("shape", "reference_shape"), [((1, 19, 23), (1, 14, 16)), ((5, 11, 13), (7, 9, 8))])
@pytest.mark.parametrize("sigma", [2, 12])
def test_regions_are_what_the_table_says(shape, reference_shape, block, sigma):
    index, evidence = scene(1, shape, reference_shape, sigma=sigma)
    start = 64 * index.descriptor.temporal
    composed = compose(index, evidence.query, block, start)

    assert 0 < composed.lower <= composed.upper
    assert composed.pieces.max() == len(composed.regions)  # one number a cell, so the regions are disjoint
    for number, row in enumerate(composed.regions, 1):
        region = naive.cells_of(composed.pieces == number)
        cells = np.array(list(region))
        shift = (row["item"], *naive.moved(row["shift"], (start, 0, 0)))
        assert naive.is_connected(region)
        assert row["cells"] == len(region)
        assert row["les"] == pytest.approx(evidence.les(region, shift), rel=1e-4)
        assert row["length"] == pytest.approx(naive.outline_length(region, shape, index.descriptor.temporal))
        assert row["les"] > row["length"]
        assert (composed.pes[tuple(cells.T)] >= row["les"] / len(region) - 1e-3).all()
        np.testing.assert_array_equal(row["box"].T - (start, 0, 0), [cells.min(axis=0), cells.max(axis=0) + 1])


@pytest.mark.parametrize("depth", [1, 4])
def test_a_copy_is_stitched_into_one_region_across_blocks(depth):
    reference = synthetic.descriptors(np.random.default_rng(2), depth, 30, 34)
    composed = compose(synthetic.index([reference], depth > 1), reference[:, 3:27, 2:32].copy(), (99, 12, 10))
    (region,) = composed.regions
    assert region["cells"] == depth * 24 * 30
    assert region["shift"].tolist() == [0, 3, 2]


def test_an_exclusion_keeps_an_item_from_explaining_itself():
    reference = synthetic.descriptors(np.random.default_rng(3), 1, 16, 32)
    reference[:, :, 16:] = reference[:, :, :16]
    composed = compose(synthetic.index([reference], False), reference, exclusion=Exclusion(0, (1, 4, 4)))
    assert sorted(composed.regions["shift"].tolist()) == [[0, 0, -16], [0, 0, 16]]
