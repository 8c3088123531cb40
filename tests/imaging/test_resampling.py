"""Resizing, against SciPy and NumPy."""

import numpy as np
import pytest

from dask_sbc.imaging.resampling import area_weights, block_mean, resize, shrink_rows, upsample
from tests.support import naive


@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (6, 9)])
def test_enlarging_equals_the_oracle(shape):
    plane, size = np.random.default_rng(0).random(shape), (4 * shape[0] - 1, 4 * shape[1] - 3)
    expected = naive.enlarged(plane, 4, size)
    np.testing.assert_allclose(upsample(plane, 4, size), expected, atol=1e-5)
    np.testing.assert_allclose(resize(plane, size, np.divide(size, 4)), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_shrinking_keeps_the_type_and_does_not_alias(dtype):
    stripes = np.tile(np.array([0, 200], dtype)[:, None], (30, 15, 3))
    small = resize(stripes, (10, 10))
    assert small.dtype == dtype and small.shape == (10, 10, 3)
    np.testing.assert_allclose(small[:, 1:-1], 100, atol=12)


@pytest.mark.parametrize(("old", "new"), [(1, 4), (7, 3), (12, 4), (5, 16)])
@pytest.mark.parametrize("shift", [0, 1, -2])
def test_area_weights_average_a_repeated_axis(old, new, shift):
    values = np.random.default_rng(0).random(old)
    fine = values.repeat(new).take(np.arange(old * new) + shift * old, mode="clip")
    np.testing.assert_allclose(area_weights(old, new, shift) @ values, fine.reshape(new, old).mean(axis=1))


@pytest.mark.parametrize("factor", [2, 4, 8])
@pytest.mark.parametrize("shape", [(1, 1), (2, 7), (5, 3), (16, 24), (21, 35)])
def test_block_mean_equals_the_oracle(shape, factor):
    stack = np.random.default_rng(0).random((3, *shape), np.float32)
    np.testing.assert_allclose(block_mean(stack, factor), [naive.shrunk(plane, factor) for plane in stack], atol=1e-5)


@pytest.mark.parametrize(("old", "new"), [(1080, 256), (35, 8), (6, 6), (5, 7), (600, 1)])
def test_shrinking_rows_averages_over_area(old, new):
    plane, small = np.random.default_rng(0).integers(256, size=(old, 40), dtype=np.uint8), np.zeros((new, 48), np.uint8)
    plane[:, 0] = 255
    shrink_rows(plane, small)
    np.testing.assert_allclose(small[:, :40], area_weights(old, new) @ plane, atol=1.5 + old / new / 50)
    assert (small[:, 0] == 255).all()
