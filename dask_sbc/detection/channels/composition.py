"""The composition as a channel. Its state is the reference's index, and its clip the irregularity of a window."""

import numpy as np

from dask_sbc.detection.base import Channel
from dask_sbc.detection.tails import PICTURE_PRIOR, TailPrior

NAME = "composition"
SAME_THING_BITS = 4.5
"""An accepted event that explains a query by so many bits better than the reference shows the same thing."""
_LIGHT_SHARE = 0.5


class PictureComposition(Channel[np.ndarray]):
    """The bits that the best pieces leave unexplained."""

    name = NAME
    priors = (PICTURE_PRIOR,)
    min_gain = SAME_THING_BITS
    is_appearance = True

    def score(self, clip: np.ndarray) -> list[np.ndarray]:
        return [clip[0]]


class VideoComposition(Channel[np.ndarray]):
    """The unexplained bits, less part of what the whole frame shares: light, rain or shake."""

    name = NAME
    priors = (TailPrior(floor=20.0, spread=0.05),)
    min_gain = SAME_THING_BITS

    def score(self, clip: np.ndarray) -> list[np.ndarray]:
        common = np.median(clip[:, ::2, ::2], axis=(1, 2), keepdims=True)
        # Unexplained bits have a ceiling, so a cell that hardly stands out from its frame loses all that it shares.
        share = np.clip(common / np.maximum(clip, np.float32(1e-3)), np.float32(_LIGHT_SHARE), np.float32(1))
        return [clip - share * common]
