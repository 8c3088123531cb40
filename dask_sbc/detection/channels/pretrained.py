"""A second composition of a picture, from a pretrained network's features, with a model and an index of its own."""

import numpy as np

from dask_sbc.detection.base import Channel, Picture
from dask_sbc.detection.tails import PICTURE_PRIOR, ExponentialTail


class Pretrained(Channel[Picture]):
    """The bits that this composition leaves unexplained. Only a reference that has a network has this channel."""

    name = "pretrained"
    priors = (PICTURE_PRIOR,)
    is_appearance = True

    def weigh(self, tails: list[ExponentialTail]) -> tuple[float, list[ExponentialTail]]:
        """It counts as much as the two built-in channels together, which share a descriptor and so its mistakes."""
        return 2.0, tails

    def score(self, clip: Picture) -> list[np.ndarray]:
        assert clip.pretrained is not None
        return [clip.pretrained]
