"""Background subtraction."""

import numpy as np
import pytest

from dask_sbc.imaging.background import ON, Background, interior_blobs, temporal_quantile
from tests.support import plaza


def test_one_who_stands_for_most_of_the_time_is_not_background_in_any_light():
    frames = plaza.footage([plaza.Walker(70, [(0, 96), (28, 96), (34, 200)])], 41)
    lit = (frames * np.linspace(0.6, 1, 41)[:, None, None, None]).astype(np.uint8)
    background = Background.estimate(list(lit))
    assert (background.classify(lit[5])[48:58, 94:99] >= ON).all()
    assert (background.classify(lit[40]) >= ON).mean() < 0.002


@pytest.mark.parametrize(("count", "share"), [(1, 0.5), (4, 0.5), (31, 0.5), (41, 0.25), (255, 0.5)])
def test_the_temporal_quantile_equals_sorting(count, share):
    stack = np.random.default_rng(0).integers(0, 256, (count, 9, 7, 3), np.uint8)
    np.testing.assert_array_equal(temporal_quantile(stack, share), np.sort(stack, axis=0)[int(share * count)])


def test_blobs_join_at_corners_and_those_at_the_edge_are_left_out():
    mask = np.zeros((10, 12), bool)
    mask[[3, 4], [3, 4]] = mask[0, 7] = mask[8, 8] = True
    assert [blob.tolist() for _, blob in interior_blobs(mask, 1)] == [[[1, 0], [0, 1]], [[1]]]
    assert [box for box, _ in interior_blobs(mask, 2)] == [np.s_[3:5, 3:5]]


def test_a_figure_on_a_plain_ground_is_not_taken_for_a_shaking_camera():
    clip = np.full((20, 60, 120, 3), 40, np.uint8)
    for number, frame in enumerate(clip):
        frame[20:44, 8 + 5 * number :][:, :10] = 220
    assert not Background.estimate(list(clip)).shakes
