"""Things that look like nothing that their place has shown, for some seconds or over a large area."""

import numpy as np

from dask_sbc.detection.channels.composition import SAME_THING_BITS
from dask_sbc.detection.events import STATIONARY
from dask_sbc.detection.patch_channel import PatchChannel, Scale, less_median, patches_of, thumbnail_of
from dask_sbc.detection.scene import SceneModel, VideoClip
from dask_sbc.detection.tails import TailPrior
from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.resampling import resize

_LIGHT_SHARE, _LIGHT_SIGMA = 0.7, 1.6
_FAINT = 0.05
"""Contrast beyond this counts only by its logarithm, so that a thing scores by its size more than by its shade."""
_GAINS = np.array([16, 24, 24], np.float32)[:, None, None]  # of brightness and colour


class Appearance(PatchChannel):
    """One map is for what stays, such as a person on the floor, and one for what is brief but large, like a lorry."""

    name = "appearance"
    scales, radius = (Scale(4, 1.4), Scale(6, 0.33)), 16.0
    priors = (
        TailPrior(floor=24.0, spread=0.05, min_bits=7.0, share=0.05),
        TailPrior(floor=12.0, spread=0.1, min_bits=7.0),
    )
    linking, lag = STATIONARY, (0.7, 0.7)
    min_gain = SAME_THING_BITS

    @staticmethod
    def describe(*thumbnails: np.ndarray) -> np.ndarray:
        """The patches of a thumbnail, less most of the light."""
        planes = thumbnails[0] - np.float32(_LIGHT_SHARE) * blur(thumbnails[0], _LIGHT_SIGMA)
        return patches_of(_GAINS * np.arcsinh(less_median(planes) / _FAINT))

    def score(self, clip: VideoClip) -> list[np.ndarray]:
        lasting, large = super().score(clip)
        # In a picture that cannot be aligned, the scene's own edges would count as things that stay.
        return [lasting * (clip.view is not None), large]

    def accepted_in(self, scene: SceneModel, view: int) -> list[tuple[np.ndarray, np.ndarray]]:
        known = [(self.describe(thumbnail_of(one, pose)), sites) for one, pose, sites in scene.accepted_in(view)]
        return [(patches, resize(sites * 1.0, patches.shape[:2]) > 0) for patches, sites in known]
