"""Registration and optical flow, against oracles and known motion."""

import numpy as np
import pytest
from scipy import ndimage

from dask_sbc.imaging.filters import LUMA, gaussian_taps
from dask_sbc.imaging.flow import velocities
from dask_sbc.imaging.registration import RigidTransform, log_highpass, normalized_texture, register, warp, wide_blur
from tests.support import naive, synthetic
from tests.support.street import filmed, street

SHAPES = [(1, 1), (2, 7), (5, 3), (16, 24), (21, 35)]


def planes(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def highpass_of(picture):
    luma = (picture @ LUMA).astype(np.float32)
    return log_highpass(np.log(luma + luma.mean() / 4 + 2))


@pytest.mark.parametrize("shape", SHAPES)
def test_wide_blur_equals_the_oracle(shape):
    small = naive.correlate(naive.shrunk(planes(*shape), 4), gaussian_taps(1.5))
    np.testing.assert_allclose(wide_blur(planes(*shape)), naive.enlarged(small, 4, shape), atol=1e-5)


@pytest.mark.parametrize("pose", [(0, 0, 0), (1, -2, 0), (0.3, -1.7, 0), (-2.4, 0.6, 0.023), (90, 0, 0)])
@pytest.mark.parametrize("shape", SHAPES)
def test_warp_equals_the_oracle(shape, pose):
    plane = planes(*shape)
    np.testing.assert_allclose(warp(plane, RigidTransform(*map(float, pose))), naive.warped(plane, *pose), atol=1e-4)


@pytest.mark.parametrize("pose", [(0.4, -0.3, 0), (-2.5, 1.2, 0.01), (11, -17.5, 0), (0, 0, -0.02)])
def test_register_finds_a_known_pose_in_other_light_and_behind_a_large_figure(pose):
    scene = synthetic.image(0, 160, 192).astype(np.float32)
    moved = np.stack([naive.warped(scene[..., k], *pose) for k in range(3)], axis=2)[32:-32, 32:-32]
    seen = scene[32:-32, 32:-32] * np.linspace(0.5, 0.9, 128)[:, None]
    seen[20:70, 10:50] = synthetic.image(1, 50, 40)
    found = register(normalized_texture(highpass_of(moved)), normalized_texture(highpass_of(seen)))
    assert found[:2] == pytest.approx(pose[:2], abs=0.1) and found.turn == pytest.approx(pose[2], abs=0.002)


def test_register_keeps_a_still_camera_still_while_things_move():
    first, *others = (normalized_texture(highpass_of(frame)) for frame in filmed(street(0, 1)))
    assert {register(first, other) for other in others} == {RigidTransform()}


@pytest.mark.parametrize("velocity", [(0, 0.6), (1, 0), (-2.5, 1.5), (0, -6), (7, 9)])
def test_velocities_are_those_of_a_figure_and_absent_elsewhere(velocity):
    ground, figure, cover = synthetic.image(0, 96, 96), synthetic.image(1, 96, 96), np.zeros((96, 96, 1))
    cover[36:60, 36:60] = 1
    frames = []
    for time in -1, 0, 1:
        body, share = (ndimage.shift(a, (*np.multiply(time, velocity), 0), order=1) for a in (figure * cover, cover))
        frames.append(highpass_of(ground * (1 - share) + body))
    moves = velocities(*frames)
    inside = moves[:, 20:28, 20:28].reshape(2, -1)
    assert np.isfinite(inside).mean() > 0.5
    assert np.nanmedian(inside, axis=1) == pytest.approx(velocity, abs=0.2)
    moves[:, 15:33, 15:33] = np.nan
    assert np.isfinite(moves).mean() < 0.02
