"""Both densities are normalised, so evidence is a true log-likelihood ratio."""

import math

import numpy as np
import pytest
from scipy.stats import norm

from dask_sbc.composition.model import WIDTHS, fit_null_model, fit_width_weights, match_bits
from tests.support import naive, synthetic


@pytest.mark.parametrize("count", [1, 127, 128, 300])
@pytest.mark.parametrize("sharpness", [1, 100])
def test_the_null_model_equals_the_oracle(count, sharpness):
    null = synthetic.model(False).null
    null = null._replace(variances=null.variances / sharpness)
    cells = np.random.default_rng(count).integers(0, 256, (count, synthetic.DIMENSIONS), np.uint8)
    cells[::2] = synthetic.descriptors(np.random.default_rng(0), len(cells[::2]))
    (bits, kinds), (true_bits, true_kinds) = null.evaluate(cells), naive.null_model(cells, *null)
    np.testing.assert_allclose(bits, true_bits, rtol=1e-5)
    np.testing.assert_array_equal(kinds, true_kinds)


@pytest.mark.parametrize("spread", [0, 1, 15])
def test_a_fitted_null_model_sums_to_one_over_all_descriptors(spread):
    """By importance sampling from Gaussians of many widths. The tail loses a little beyond the range of a byte."""
    rng, widths = np.random.default_rng(0), 2.0 ** np.arange(0, 6.1, 0.25)
    null = fit_null_model(rng.normal(128, spread, (400, 16)).astype(np.uint8))
    means = np.vstack([null.means.repeat(2, axis=0), np.full((len(widths), 16), 128)])
    deviations = np.vstack([np.sqrt(null.variances).repeat(2, axis=0), np.outer(widths, np.ones(16))])
    chosen = rng.integers(len(means), size=20_000)
    drawn = np.rint(rng.normal(means[chosen], deviations[chosen]))
    inside = drawn[((drawn >= 0) & (drawn <= 255)).all(axis=1)].astype(np.uint8)
    masses = np.diff(norm.cdf(np.arange(-0.5, 256)[:, None, None], means.T, deviations.T), axis=0)  # of each byte
    proposal = math.prod(masses[inside[:, axis], axis] for axis in range(16)).mean(axis=1)
    ratios = np.exp2(-null.evaluate(inside)[0].astype(float)) / proposal
    assert ratios.sum() / len(drawn) == pytest.approx(1, abs=0.025)


@pytest.mark.parametrize("dimensions", [2, 16, 32, 48])
def test_the_match_model_integrates_to_one(dimensions):
    bits = match_bits(np.random.default_rng(0).dirichlet(np.ones(len(WIDTHS)), 4), dimensions).astype(float)
    balls = math.pi ** (dimensions / 2) / math.gamma(dimensions / 2 + 1) * np.arange(bits.shape[1] + 1.0) ** dimensions
    np.testing.assert_allclose(np.exp2(-bits) @ np.diff(balls), 1, rtol=1e-4)
    assert bits.shape[1] > math.isqrt(255**2 * dimensions)  # the farthest pair of descriptors has a shell
    assert (np.diff(bits) >= 0).all()


def test_width_weights_are_distributions_that_follow_each_kinds_matches():
    weights = fit_width_weights(np.repeat([4, 100], 50), np.repeat([0, 1], 50), 3, 16)
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    assert (weights > 0).all()
    assert weights[0] @ WIDTHS < weights[1] @ WIDTHS
