"""Overlays on frames."""

import numpy as np

from dask_sbc.media.drawing import HeatScale, clip_bytes, heat_overlay
from tests.support import synthetic


def test_the_heat_map_is_transparent_well_below_the_threshold():
    levels = np.repeat(np.array([[[0, 89, 100, 500]]], np.float32), 4, axis=2)[0]
    painted = heat_overlay(np.full((4, 64, 3), 90, np.uint8), levels, HeatScale.of([120], 100), 4)
    assert (np.ptp(painted[0, 8::16], axis=1) > 0).tolist() == [False, False, True, True]


def test_the_same_frames_give_the_same_clip():
    frames, clips = synthetic.clip(0, 24, 72, 96), set()
    for seed in range(1, 9):
        clip_bytes(synthetic.clip(seed, 4, 16 * seed, 64), 25)  # leaves other values in the encoder's memory
        clips.add(clip_bytes(frames, 25))
    assert len(clips) == 1
