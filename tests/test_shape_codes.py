"""The outline code is a real code, and counts faces and holes as the oracle does."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.measure import label

from dask_sbc.composition.shape_codes import OutlineCode, count_faces, count_holes
from tests import naive


def boxes_of(labels):
    return np.array([[(axis.start, axis.stop) for axis in box] for box in ndimage.find_objects(labels)], np.int64)


def length_of(region, shape, temporal):
    labels = np.zeros(shape, np.int32)
    labels[tuple(np.array(list(region)).T)] = 1
    return OutlineCode(temporal).lengths(labels, boxes_of(labels))[0]


@pytest.mark.parametrize(
    ("shape", "temporal"),
    [((1, 1, 1), False), ((1, 1, 7), False), ((1, 3, 4), False), ((1, 3, 3), True), ((2, 2, 3), True)],
)
def test_krafts_inequality_over_all_regions(shape, temporal):
    regions = naive.all_regions(shape)
    lengths = np.array([length_of(region, shape, temporal) for region in regions])
    assert np.exp2(-lengths).sum() <= 1
    np.testing.assert_allclose(lengths, [naive.outline_length(region, shape, temporal) for region in regions])


@pytest.mark.parametrize(("shape", "temporal"), [((1, 5, 5), False), ((3, 5, 5), True), ((4, 4, 4), True)])
def test_krafts_inequality_over_all_holes_in_one_outline(shape, temporal):
    """However it is pierced, an outline takes no more of the code than its own bits leave, less the closing one."""
    whole = naive.cells_of(np.ones(shape))
    inside = sorted(cell for cell in whole if naive.holes(whole - {cell}, temporal))
    pierced = [whole - {c for i, c in enumerate(inside) if bits >> i & 1} for bits in range(2 ** len(inside))]
    lengths = np.array([length_of(region, shape, temporal) for region in pierced if naive.is_connected(region)])
    assert len(lengths) > 200
    assert np.exp2(lengths[0] - 1 - lengths).sum() <= 1


@pytest.mark.parametrize(("depth", "hole"), [(1, (0, 4, 4)), (3, (1, 4, 4))])
def test_a_hole_pays_for_its_position(depth, hole):
    shape, temporal = (depth, 9, 9), depth > 1
    whole = naive.cells_of(np.ones(shape))
    extra = length_of(whole - {hole}, shape, temporal) - length_of(whole, shape, temporal)
    assert extra >= np.log2(len(whole)) + OutlineCode(temporal).face_bits * naive.faces({hole}, temporal)


@pytest.mark.parametrize("shape", [(1, 24, 27), (7, 9, 10)])
@pytest.mark.parametrize("shares", [(0.1, 0.9, 0), (0.1, 0.8, 0.1), (0.02, 0.8, 0.18)])
def test_faces_and_holes_equal_the_oracle(shape, shares):
    rng, temporal, seen = np.random.default_rng(0), shape[0] > 1, 0
    for _ in range(5):
        labels = label(rng.choice(3, shape, p=shares), connectivity=1).astype(np.int32)
        regions = [naive.cells_of(labels == number) for number in range(1, labels.max() + 1)]
        holes = count_holes(labels, boxes_of(labels), temporal)
        assert holes.tolist() == [naive.holes(region, temporal) for region in regions]
        assert count_faces(labels, len(regions), temporal).tolist() == [naive.faces(r, temporal) for r in regions]
        seen += holes.sum()
    assert seen
