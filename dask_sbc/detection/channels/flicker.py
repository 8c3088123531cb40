"""Places that keep changing as they never do: flames, sparks, flashing lights."""

import numpy as np

from dask_sbc.detection.events import STATIONARY
from dask_sbc.detection.patch_channel import PatchChannel, Scale, less_median, patches_of
from dask_sbc.detection.schedule import SamplingSchedule
from dask_sbc.detection.tails import TailPrior

_MIN_FPS = 2  # between slower frames, anything may change
_GAINS = np.array([32, 256, 256], np.float32)[:, None, None]
"""Of brightness and colour. Whatever passes changes the brightness, and few things keep changing the colour."""


class Flicker(PatchChannel):
    """A patch holds how much its pixels have changed since the last snapshot, less what the whole picture has."""

    name = "flicker"
    scales, radius = (Scale(3, 1.0),), 16.0
    priors = (TailPrior(floor=25.0, spread=0.12, min_bits=7.0),)
    linking, lag = STATIONARY, (0.7, 0.7)

    @staticmethod
    def compared(schedule: SamplingSchedule, snapshot: int) -> tuple[int, ...]:
        return snapshot, max(snapshot - (schedule.fps >= _MIN_FPS), schedule.take(snapshot).start)

    @staticmethod
    def describe(*thumbnails: np.ndarray) -> np.ndarray:
        return patches_of(_GAINS * np.abs(less_median(thumbnails[0] - thumbnails[1])) - np.float32(128))
