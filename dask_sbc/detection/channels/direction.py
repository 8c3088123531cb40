"""Things that move in a direction that is rare at their place."""

import numpy as np

from dask_sbc.detection.base import Channel
from dask_sbc.detection.channels.speed import Speed
from dask_sbc.detection.tails import TailPrior

_MAX_BITS = 8.0


class Direction(Speed):
    """-log2 of a direction's count near a site, relative to the commonest. It learns the same counts as `Speed`."""

    name = "direction"
    priors = (TailPrior(floor=2.0, spread=0.12, min_bits=7.0),)
    min_gain, min_gain_if_equal = Channel.min_gain, None

    def _score_movers(self, relative_speeds: np.ndarray, direction_bits: np.ndarray) -> np.ndarray:
        # What hardly moves has no direction to speak of.
        return np.asarray(np.minimum(direction_bits, _MAX_BITS) * np.minimum(1, 2 * relative_speeds))
