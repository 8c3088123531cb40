"""The composition as a channel. Its state is the reference's index, and its clip the irregularity of a window."""

import numpy as np
from scipy import ndimage

from dask_sbc.detection.base import Channel
from dask_sbc.detection.tails import PICTURE_PRIOR, TailPrior

NAME = "composition"
SAME_THING_BITS = 4.5
"""An accepted event that explains a query by so many bits better than the reference shows the same thing."""
_LIGHT_SHARE, _REGION_STEPS = 0.5, 15


class PictureComposition(Channel[np.ndarray]):
    """The bits that the best pieces leave unexplained."""

    name = NAME
    priors = (PICTURE_PRIOR,)
    min_gain = SAME_THING_BITS
    is_appearance = True

    def score(self, clip: np.ndarray) -> list[np.ndarray]:
        return [clip[0]]


class VideoComposition(Channel[tuple[np.ndarray, np.ndarray | bool]]):
    """The unexplained bits, less part of what the whole frame shares: light, rain or shake.

    A cell's bits have a ceiling, which ordinary movers reach. So a second map has their mean over half of the picture's
    height and some time steps, which only something large and lasting can raise. Its clip also says where anything is
    active, since the mean of a cloud's shadow would be as high.
    """

    name, version = NAME, 2
    priors = TailPrior(floor=20.0, spread=0.05), TailPrior(floor=6.0, spread=0.12, min_bits=7.0)
    min_gain = SAME_THING_BITS

    def score(self, clip: tuple[np.ndarray, np.ndarray | bool]) -> list[np.ndarray]:
        bits, active = clip
        common = np.median(bits[:, ::2, ::2], axis=(1, 2), keepdims=True)
        # Unexplained bits have a ceiling, so a cell that hardly stands out from its frame loses all that it shares.
        share = np.clip(common / np.maximum(bits, np.float32(1e-3)), np.float32(_LIGHT_SHARE), np.float32(1))
        local, side = bits - share * common, max(1, min(bits.shape[1:]) // 2)
        return [local, np.minimum(ndimage.uniform_filter(local * active, (_REGION_STEPS, side, side)), local)]
