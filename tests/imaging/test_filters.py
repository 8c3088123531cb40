"""Blurs and dilation, against SciPy and NumPy."""

import numpy as np
import pytest
from scipy import ndimage

from dask_sbc.imaging.filters import blur, blur_along, dilate, gaussian_taps, pool_to_cells, soft_floor
from tests.support import naive


def planes(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@pytest.mark.parametrize("sigma", [0.5, 2.0])
@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (21, 34)])
def test_blur_equals_the_oracle(shape, sigma):
    stack = planes(2, *shape)
    np.testing.assert_allclose(blur(stack, sigma), [naive.correlate(p, gaussian_taps(sigma)) for p in stack], atol=1e-5)


@pytest.mark.parametrize("sigma", [0.5, 2.0])
@pytest.mark.parametrize("shape", [(4, 4), (12, 36)])
def test_pooling_to_cells_equals_the_oracle(shape, sigma):
    true = naive.block_means(naive.correlate(planes(*shape), gaussian_taps(sigma)), 4)
    np.testing.assert_allclose(pool_to_cells(planes(*shape), sigma, 4), true, atol=1e-5)


@pytest.mark.parametrize("width", [1, 2])
def test_a_soft_floor_equals_its_formula_also_far_from_zero(width):
    values = np.float32([-1e6, -40, -3, -0.1, 0, 0.1, 3, 40, 1e6])
    np.testing.assert_allclose(soft_floor(values, width), width * np.logaddexp2(values / width, 0), 1e-6, 1e-6)


@pytest.mark.parametrize("step", [(0, 1), (1, 1), (1, 0), (1, -1)])
def test_blurring_along_a_direction_equals_the_oracle(step):
    taps = gaussian_taps(3 / float(np.hypot(*step)))
    weights, radius = np.zeros((len(taps), len(taps))), len(taps) // 2
    for offset, tap in enumerate(taps, -radius):
        weights[radius + offset * step[0], radius + offset * step[1]] = tap
    true = ndimage.correlate(planes(19, 22), weights, mode="constant")
    np.testing.assert_allclose(blur_along(planes(19, 22), step, 3), true, atol=1e-5)


@pytest.mark.parametrize("radius", [0, 1, 2, 5])
@pytest.mark.parametrize("shape", [(1, 1), (2, 7), (3, 21, 35)])
def test_dilation_equals_scipys_within_each_plane(shape, radius):
    mask = np.random.default_rng(0).random(shape) < 0.1
    np.testing.assert_array_equal(dilate(mask, radius), ndimage.maximum_filter(mask, 2 * radius + 1, axes=(-2, -1)))
