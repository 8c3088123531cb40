"""The mixture as a code for regions."""

import itertools

import numpy as np
import pytest
from scipy import ndimage

import dask_sbc as sbc
from dask_sbc.composition.shape_codes import OutlineCode, PriorCode
from dask_sbc.flows.masks.extract import extract_masks
from dask_sbc.flows.mixture.models import fit_shapes
from dask_sbc.shapes.prior import ShapePrior
from dask_sbc.store.shapes import MixtureOptions
from tests.support import synthetic


def random_prior(*shape):
    rng = np.random.default_rng(0)
    return rng.dirichlet(np.ones(3)), rng.uniform(0.05, 0.95, (3, *shape))


def box_of(mask):
    return np.array([[(side.start, side.stop) for side in ndimage.find_objects(mask)[0]]])


def naive_bits(mask, weights, means):
    box = ndimage.find_objects(mask)[0]
    inside, probability = mask[box], 1 / mask.size
    for side, size in zip(inside.shape, mask.shape, strict=True):
        probability *= (1 / side) / sum(1 / n for n in range(1, size + 1))
    for part in inside if means.ndim == 3 else [inside]:
        centres = np.ix_(
            *(
                ((np.arange(n) + 0.5) / n * size).astype(int)
                for n, size in zip(part.shape, means.shape[1:], strict=True)
            )
        )
        probability *= sum(
            w * np.where(part, m[centres], 1 - m[centres]).prod() for w, m in zip(weights, means, strict=True)
        )
    return -np.log2(probability)


@pytest.mark.parametrize(("grid", "model"), [((1, 3, 4), (5, 5)), ((2, 2, 3), (4, 4)), ((2, 2, 3), (3, 4, 4))])
def test_the_prior_equals_its_oracle_and_is_a_real_code(grid, model):
    weights, means = random_prior(*model)
    prior = ShapePrior.of(weights, means)
    code, totals = PriorCode(prior, OutlineCode(grid[0] > 1)), np.zeros(2)
    for number, cells in enumerate(itertools.product((0, 1), repeat=12)):
        mask = np.array(cells, np.int32).reshape(grid)
        if ndimage.label(mask)[1] == 1:
            totals += 2.0 ** -np.array([prior.lengths(mask, box_of(mask))[0], code.lengths(mask, box_of(mask))[0]])
            if number % 37 == 0:
                assert prior.lengths(mask, box_of(mask))[0] == pytest.approx(naive_bits(mask, weights, means))
    assert (totals <= 1).all() and (totals > 0.01).all()


def test_a_poor_prior_costs_one_bit():
    square = np.pad(np.ones((1, 20, 20), np.int32), [(0, 0), (2, 2), (2, 2)])
    code = PriorCode(ShapePrior.of(np.ones(1), np.zeros((1, 4, 4))), OutlineCode(False))
    assert code.lengths(square, box_of(square)) == 1 + code.plain.lengths(square, box_of(square))


@pytest.mark.parametrize("temporal", [False, True])
def test_a_prior_from_other_items_raises_the_lower_bound(client, tmp_path, temporal):
    make = (lambda seed: synthetic.clip(seed, 16, 48, 64)) if temporal else (lambda seed: synthetic.image(seed, 96, 96))
    held = [make(seed) for seed in range(3)]

    def patchwork(seed):
        field = ndimage.gaussian_filter(
            np.random.default_rng(seed).normal(size=(3, *held[0].shape[:-1])), [0] + [7] * (held[0].ndim - 1)
        )
        return np.choose(field.argmax(axis=0)[..., None], held)

    reference = sbc.fit({str(i): item for i, item in enumerate(held)}, tmp_path / "ref")
    sbc.score({str(seed): patchwork(seed) for seed in range(6)}, reference, tmp_path / "seen")
    extract_masks(tmp_path / "seen", tmp_path / "masks", shape=(8, 8))
    fit_shapes(tmp_path / "masks", tmp_path / "model", MixtureOptions(2, "uniform", 1, 20, 1e-3, 0))
    plain = sbc.score({"q": patchwork(9)}, reference, tmp_path / "out")["q"]
    priced = sbc.score({"q": patchwork(9)}, reference, tmp_path / "out", shape_prior=tmp_path / "model")["q"]
    regions = priced.regions()
    assert priced.ges_lower == pytest.approx((regions.les - regions.length).sum() - priced.log_n)
    assert plain.ges_lower - len(plain.regions()) <= priced.ges_lower <= priced.ges_upper
    assert priced.ges_lower > plain.ges_lower or not temporal
