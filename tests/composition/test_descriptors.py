"""The built-in descriptors, against oracles and known motion."""

import numpy as np
import pytest
from scipy import ndimage

from dask_sbc.composition.features import image, video
from dask_sbc.composition.features.descriptor import cell_grid
from dask_sbc.composition.features.video import MOMENTS, half_luma, pair_moments
from tests.support import naive, synthetic
from tests.support.synthetic import descriptor_for


def planes(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_half_luma_equals_the_oracle(dtype):
    rgb, weights = (planes(12, 20, 3) * np.iinfo(dtype).max).astype(dtype), np.array([0.2, 0.7, 0.1], np.float32)
    fine, coarse = np.empty((6, 10), np.float32), np.empty((3, 5), np.float32)
    half_luma(rgb.reshape(12, -1), weights, fine, coarse)
    np.testing.assert_allclose(fine, 4 * naive.block_means(rgb @ weights, 2), rtol=1e-5)
    np.testing.assert_allclose(coarse, 4 * naive.block_means(rgb @ weights, 4), rtol=1e-5)


@pytest.mark.parametrize("side", [1, 2])
@pytest.mark.parametrize("shape", [(1, 1), (5, 19)])
def test_moments_equal_the_oracle(shape, side):
    before, after = planes(2, side * shape[0], side * shape[1])
    moments = np.empty((MOMENTS, *shape), np.float32)
    pair_moments(before, after, moments)
    np.testing.assert_allclose(moments, naive.pair_moments(before, after, side), atol=1e-5)


def described(frames, temporal):
    descriptor = descriptor_for(temporal)
    return np.stack(list(descriptor.describe(frames, 0, -(-len(frames) // descriptor.frames_per_step))))


@pytest.mark.parametrize("temporal", [False, True])
@pytest.mark.parametrize("size", [(4, 4), (13, 22)])
def test_features_are_finite_and_cover_the_frame(size, temporal):
    for frames in synthetic.clip(0, 1, *size), np.zeros((1, *size, 3), np.uint8):
        features = described(frames, temporal)
        assert features.shape == (1, *cell_grid(size, 4), descriptor_for(temporal).dimensions)
        assert np.isfinite(features).all()


@pytest.mark.parametrize("temporal", [False, True])
def test_features_do_not_depend_on_the_bit_depth(temporal):
    frames = synthetic.clip(0, 6)
    np.testing.assert_allclose(described(frames * np.uint16(257), temporal), described(frames, temporal), atol=1e-3)


def test_video_features_tell_directions_of_motion_apart():
    def panning(dy, dx):
        frames = np.stack([np.roll(synthetic.image(0), (t * dy, t * dx), (0, 1)) for t in range(-4, 6)])
        return described(frames, True)[2].mean(axis=(0, 1))

    right, left, down, up = panning(0, 1), panning(0, -1), panning(1, 0), panning(-1, 0)
    across, along = right - left, down - up
    assert min(np.linalg.norm(across), np.linalg.norm(along)) > 5 * np.linalg.norm(right + left - down - up)
    assert abs(across @ along) < 0.3 * np.linalg.norm(across) * np.linalg.norm(along)


def test_motion_features_equal_the_oracle():
    rng = np.random.default_rng(0)
    frames = ndimage.gaussian_filter(rng.normal(0, 0.3, (2, 24, 24)), (0.7, 1, 1))
    fine, coarse = (naive.pair_moments(*frames[:, :side, :side], side // 6).reshape(MOMENTS, -1) for side in (12, 24))
    planes = np.empty((16, 36), np.float32)
    video.motion_features(fine.astype(np.float32), coarse.astype(np.float32), planes)
    names = "damping flicker half_speed flow speed change noise".split()
    constants = {name: float(getattr(video, f"_{name.upper()}")) for name in names}
    expected = [naive.motion_features(*cell, **constants) for cell in zip(fine.T, coarse.T, strict=True)]
    np.testing.assert_allclose(planes.T, expected, atol=1e-4)


@pytest.mark.parametrize("spread", [0.001, 0.2])
def test_normalising_equals_the_oracle(spread):
    fine, coarse = (np.random.default_rng(n).normal(0.4, spread, (n, 2 * n)).astype(np.float32) for n in (10, 5))
    reach = 2 * np.abs(coarse - coarse.mean()).mean()
    mean = coarse.clip(coarse.mean() - reach, coarse.mean() + reach).mean()
    expected = (fine - mean) * 0.1 / max(np.abs(coarse - mean).clip(0, reach).mean(), 0.03)
    video.normalise(fine, coarse, 0.1, 0.03)
    np.testing.assert_allclose(fine, expected, atol=1e-5)


def test_curvatures_are_the_second_derivatives_across_each_direction():
    y, x = np.mgrid[:6, :20].astype(np.float32)
    curvatures = image._curvatures(3 * y * y + 5 * x * y - x * x, 0.5**0.5)
    for (dy, dx), curvature in zip(image._DIRECTIONS, curvatures, strict=True):
        across = np.array([dx, -dy]) / np.hypot(dy, dx)
        np.testing.assert_allclose(curvature[1:-1, 1:-1], across @ [[6, 5], [5, -2]] @ across, atol=1e-3)
