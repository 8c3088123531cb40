"""The damping of restless areas: its calibration must see the peaks that scoring will."""

import numpy as np
import pytest

from dask_sbc.detection.folds import Folds
from dask_sbc.detection.restless import AREAS, area_gains, area_peaks, peak_gains
from dask_sbc.imaging.resampling import resize_nearest


@pytest.mark.parametrize("sites", [(4, 4), (5, 7), (6, 10), (26, 40), (33, 57)])
def test_the_peaks_of_the_areas_give_the_peak_of_the_damped_map(sites):
    rng = np.random.default_rng(0)
    maps, gains = rng.exponential(1, (200, 2, *sites)), rng.uniform(0.1, 1, (2, AREAS, AREAS))
    damped = (maps * resize_nearest(gains, sites)).max(axis=(2, 3))
    np.testing.assert_allclose(maps.max(axis=(2, 3)) * peak_gains(area_peaks(maps), gains), damped)


@pytest.mark.parametrize(("high", "trusted", "is_damped"), [(6, False, False), (8, False, True), (24, True, False)])
def test_only_what_is_high_in_many_folds_that_are_not_trusted_is_damped(high, trusted, is_damped):
    peaks, folds = np.ones((24, 2, AREAS, AREAS)), Folds(np.ones(24), np.zeros(24), np.full(24, trusted))
    peaks[:high, :, 1, 2] = 100
    assert np.argwhere(area_gains(peaks, np.arange(24), folds)[0] < 1).tolist() == [[1, 2]] * is_damped
