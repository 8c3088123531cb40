"""Which irregularity is excused, because it repeats an event that was accepted as normal."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.detection.events import CAUSES, FIRST_OF_PICTURES
from dask_sbc.detection.faults import FAULTS

_BETTER_BITS, _AS_WELL_BITS, _NEARLY_BITS = 4.5, 0.75, 3.5
_SPEED, _AT_ITS_SPEED, _SAME_SPEED = CAUSES.index("speed"), 1 << len(CAUSES), 0.2
"""The further bit excuses speed only if its surprise is the accepted event's, to within this share."""
_NEAR_CELLS, _NEAR_STEPS = 1, 1


def cause_bits(causes: Iterable[int]) -> int:
    """A set of numbers in CAUSES as bits. What stays is excused by its own channel, and a fault never."""
    return sum(1 << cause for cause in set(causes) if CAUSES[cause] not in ("still", *FAULTS))


LOOKS = cause_bits([0, FIRST_OF_PICTURES])
_NOT_LOOKS = cause_bits(n for n, name in enumerate(CAUSES) if name in ("direction", "place", "pretrained"))


def excused_causes(accepted_causes: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """The bits of the causes that are excused in each cell.

    `accepted_causes` are those of the accepted event that explains a cell, and `gain` is how many bits better than the
    reference it does so. It must be the same thing, and so be explained better. But what was only out of place or too
    fast may look like much in the reference, and need only be explained about as well.
    """
    causes = np.where(gain > _BETTER_BITS, accepted_causes, accepted_causes & _NOT_LOOKS * (gain > -_AS_WELL_BITS))
    at_its_speed = (accepted_causes & 1 << _SPEED > 0) & (gain > -_NEARLY_BITS)
    return np.asarray(causes | _AT_ITS_SPEED * at_its_speed, np.uint16)


class Excuses(NamedTuple):
    """The `excused_causes` (t, y, x), and the accepted events' `places` (y, x), `peaks` (n, y, x) and `level`."""

    causes: np.ndarray
    places: np.ndarray
    peaks: np.ndarray
    level: float

    def apply(self, irregularity: np.ndarray, causes: np.ndarray | None) -> np.ndarray:
        """The irregularity without each trail above the level whose peak is excused in most of its time steps."""
        above, left = (irregularity > self.level) & self.places, irregularity.copy()
        if not above.any():
            return left
        labels = ndimage.label(ndimage.maximum_filter(above, (1, 3, 3)))[0] * above
        for label, (during, *_) in enumerate(ndimage.find_objects(labels), 1):
            trail = labels == label
            steps = [t for t in range(during.start, during.stop) if trail[t].any()]
            peaks = [(t, *np.unravel_index((irregularity[t] * trail[t]).argmax(), trail[t].shape)) for t in steps]
            votes = [self._excuses(at, irregularity[at], 0 if causes is None else int(causes[at])) for at in peaks]
            left[trail] *= np.mean(votes) < 0.5
        return left

    def _excuses(self, cell: tuple[Any, ...], value: float, cause: int) -> bool:
        reaches = zip(cell, (_NEAR_STEPS, _NEAR_CELLS, _NEAR_CELLS), strict=True)
        near = self.causes[tuple(slice(max(0, at - reach), at + reach + 1) for at, reach in reaches)]
        is_as_fast = cause == _SPEED and (np.abs(self.peaks[:, cell[1], cell[2]] - value) < _SAME_SPEED * value).any()
        return bool((near & (1 << cause | _AT_ITS_SPEED * is_as_fast)).any())


def peaks_along(irregularity: np.ndarray) -> np.ndarray:
    """For each place (y, x), the peak of an event's map (t, y, x) at the time when that came closest."""
    peaks, by_step = np.zeros(irregularity.shape[1:], np.float32), irregularity.reshape(len(irregularity), -1)
    np.maximum.at(peaks.reshape(-1), by_step.argmax(axis=1), by_step.max(axis=1))
    return np.asarray(
        peaks[tuple(ndimage.distance_transform_edt(peaks == 0, return_distances=False, return_indices=True))]
    )
