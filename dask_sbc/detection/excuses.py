"""Which irregularity is excused, because it repeats an event that was accepted as normal."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.detection.events import CAUSES, FIRST_OF_PICTURES
from dask_sbc.detection.faults import FAULTS

_BETTER_BITS, _AS_WELL_BITS = 4.5, 0.75
_NEAR_CELLS, _NEAR_STEPS = 1, 3


def cause_bits(causes: Iterable[int]) -> int:
    """A set of numbers in CAUSES as bits. What stays is excused by its own channel, and a fault never."""
    return sum(1 << cause for cause in set(causes) if CAUSES[cause] not in ("still", *FAULTS))


LOOKS = cause_bits([0, FIRST_OF_PICTURES])
_NOT_LOOKS = cause_bits(n for n, name in enumerate(CAUSES) if name in ("direction", "place", "pretrained"))


def excused_causes(accepted_causes: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """The bits of the causes that are excused in each cell.

    `accepted_causes` are those of the accepted event that explains a cell, and `gain` is how many bits better than the
    reference it does so. It must be the same thing, and so be explained better. But what was only out of place may
    look like much in the reference, and need only be explained about as well.
    """
    return np.asarray(
        np.where(gain > _BETTER_BITS, accepted_causes, accepted_causes & _NOT_LOOKS * (gain > -_AS_WELL_BITS)),
        np.uint16,
    )


class Excuses(NamedTuple):
    """The `excused_causes` (t, y, x), the `places` (y, x) of all accepted events, and the `level` of their outlines."""

    causes: np.ndarray
    places: np.ndarray
    level: float

    def apply(self, irregularity: np.ndarray, causes: np.ndarray | None) -> np.ndarray:
        """The irregularity without each spot above the level whose peak is excused."""
        left = irregularity.copy()
        for t in np.flatnonzero((irregularity[:, self.places] > self.level).any(axis=1)).tolist():
            labels, count = ndimage.label(irregularity[t] > self.level)
            for label, (y, x) in enumerate(ndimage.maximum_position(irregularity[t], labels, range(1, count + 1)), 1):
                reaches = (t, _NEAR_STEPS), (y, _NEAR_CELLS), (x, _NEAR_CELLS)
                near = self.causes[tuple(slice(max(0, at - reach), at + reach + 1) for at, reach in reaches)]
                if (near & 1 << (0 if causes is None else int(causes[t, y, x]))).any():
                    left[t, (labels == label) & self.places] = 0
        return left
