"""Each shape code can be decoded at the length that it charges, and counts faces and holes as the oracle does."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.measure import label

from dask_sbc.composition.shape_codes import OutlineCode, PriorCode, count_faces, count_holes
from dask_sbc.shapes.prior import ShapePrior
from tests.support import naive
from tests.support.shape_coders import MixtureCoder, OutlineCoder, Reader, ShorterCoder, mask_of

WINDOWS = [((1, 17, 19), False), ((1, 6, 7), True), ((6, 7, 8), True)]


def boxes_of(labels):
    return np.array([[(axis.start, axis.stop) for axis in box] for box in ndimage.find_objects(labels)], np.int64)


def length_of(region, shape, temporal):
    labels = mask_of(region, shape)
    return OutlineCode(temporal).lengths(labels, boxes_of(labels))[0]


def random_labels(shape):
    """From specks to sponges, whose holes touch each other and hold other regions."""
    rng = np.random.default_rng(0)
    for shares in [(0.4, 0.3, 0.3), (0.4, 0.6, 0), (0.15, 0.75, 0.1), (0.05, 0.85, 0.1), (0.02, 0.96, 0.02)] * 2:
        yield label(rng.choice(3, shape, p=shares), connectivity=1).astype(np.int32)


def assert_round_trip(code, coder, labels):
    """All regions go into one message, so the decoder has to find where each ends. Returns their own messages."""
    regions = [naive.cells_of(labels == number) for number in range(1, labels.max() + 1)]
    messages = [coder.encode(region) for region in regions]
    reader = Reader(symbol for message in messages for symbol in message)
    for region, charged in zip(regions, code.lengths(labels, boxes_of(labels)), strict=True):
        reader.bits = 0
        assert coder.decode(reader) == region
        assert reader.bits == pytest.approx(charged, rel=1e-9)
    assert not reader.symbols
    return messages


@pytest.mark.parametrize(("shape", "temporal"), WINDOWS)
def test_outlines_are_decoded_at_the_length_charged(shape, temporal):
    most_holes = 0
    for labels in random_labels(shape):
        assert_round_trip(OutlineCode(temporal), OutlineCoder(shape, temporal), labels)
        most_holes = max(most_holes, count_holes(labels, boxes_of(labels), temporal).max())
    assert most_holes > 3 or (temporal and shape[0] == 1)


@pytest.mark.parametrize(
    ("depth", "missing", "holes"),
    [
        pytest.param(1, [(0, 1, 1), (0, 2, 2)], 1, id="holes that share a corner"),
        pytest.param(1, [(0, 0, 0), (0, 1, 1)], 0, id="a hole that shares a corner with the outside"),
        pytest.param(4, [(1, 1, 1), (1, 2, 2)], 1, id="cavities that share an edge"),
        pytest.param(4, [(1, 1, 1), (2, 2, 2)], 2, id="cavities that share a corner"),
        pytest.param(4, [(0, 0, 1), (1, 1, 1)], 0, id="a cavity that shares an edge with the outside"),
        pytest.param(4, [(0, 0, 0), (1, 1, 1)], 1, id="a cavity that shares a corner with the outside"),
        pytest.param(4, [(t, 1, 1) for t in range(4)], 0, id="a tunnel"),
        pytest.param(3, [(1, y, x) for y in (1, 2, 3) for x in (1, 2, 3) if (y, x) != (2, 2)], 1, id="a ring"),
    ],
)
def test_outlines_that_touch_are_decoded_at_the_length_charged(depth, missing, holes):
    labels, temporal = np.ones((depth, 5, 5), np.int32), depth > 1
    labels[tuple(np.transpose(missing))] = 0
    assert count_holes(labels, boxes_of(labels), temporal) == [holes]
    assert_round_trip(OutlineCode(temporal), OutlineCoder(labels.shape, temporal), labels)


@pytest.mark.parametrize("prototype", [(4, 5), (3, 4, 5)])
@pytest.mark.parametrize(("shape", "temporal"), WINDOWS)
def test_regions_under_a_prior_are_decoded_at_the_length_charged(shape, temporal, prototype):
    rng = np.random.default_rng(1)
    weights, means = rng.dirichlet(np.ones(3)), rng.beta(0.3, 0.6, (3, *prototype))
    prior, mixture = ShapePrior.of(weights, means), MixtureCoder(shape, weights, means)
    code, coder = PriorCode(prior, OutlineCode(temporal)), ShorterCoder(mixture, OutlineCoder(shape, temporal))
    for labels in random_labels(shape):
        assert_round_trip(prior, mixture, labels)
        assert_round_trip(code, coder, labels)


@pytest.mark.parametrize(("shape", "temporal"), [((1, 12, 12), False), ((8, 8, 8), True)])
def test_the_decoder_is_told_which_code_was_shorter(shape, temporal):
    weights, means, labels = np.ones(1), np.full((1, 2, 2), 0.15), np.ones(shape, np.int32)
    labels[0, 0, 0] = 2
    code = PriorCode(ShapePrior.of(weights, means), OutlineCode(temporal))
    coder = ShorterCoder(MixtureCoder(shape, weights, means), OutlineCoder(shape, temporal))
    assert [message[0] for message in assert_round_trip(code, coder, labels)] == [1, 0]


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
