"""Overlays on frames."""

import numpy as np

from dask_sbc.media.drawing import HeatScale, heat_overlay


def test_the_heat_map_is_transparent_well_below_the_threshold():
    levels = np.repeat(np.array([[[0, 89, 100, 500]]], np.float32), 4, axis=2)[0]
    painted = heat_overlay(np.full((4, 64, 3), 90, np.uint8), levels, HeatScale.of([120], 100), 4)
    assert (np.ptp(painted[0, 8::16], axis=1) > 0).tolist() == [False, False, True, True]
