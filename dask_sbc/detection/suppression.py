"""Suppressing irregularity that repeats an event which was accepted as normal.

Sets of causes are bit masks over a reference's n channels: bit c suppresses channel c, and bit n + c does so only where
the speed is about that of the accepted event.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.detection.channels import ChannelType
from dask_sbc.detection.channels.speed import Speed
from dask_sbc.detection.fusion import TRAITS, VideoScores
from dask_sbc.imaging.filters import dilate, rounded_bits

_EQUAL_WITHIN = 0.2
_NEAR_CELLS, _NEAR_STEPS = 1, 1
MARGIN_CELLS = 7
"""Irregularity is pooled over about so many cells each way."""


def suppressed_causes(accepted: np.ndarray, gain: np.ndarray, channels: Sequence[ChannelType]) -> np.ndarray:
    """The causes that are suppressed in each cell.

    `accepted` has the bits of the channels that raised the accepted event which explains a cell, and `gain` is how many
    bits better than the reference that event explains it.
    """
    min_gains = [channel.min_gain for channel in channels] + [channel.min_gain_if_equal for channel in channels]
    causes = np.zeros(gain.shape, np.min_scalar_type(1 << len(min_gains)))
    for bit, min_gain in enumerate(min_gains):
        if min_gain is not None:
            causes[(accepted & 1 << bit % len(channels) > 0) & (gain > min_gain)] |= 1 << bit
    return causes


class SuppressionMask(NamedTuple):
    """The `suppressed_causes` (t, y, x) of a window. `channels` names the reference's.

    `places` (y, x) marks where the accepted events were, `peaks` and `speeds` (n, y, x) are their excerpts' there,
    and `traits` (TRAITS, y, x) the highest of theirs at each place. `level` is the lowest score that belonged to one.
    """

    causes: np.ndarray
    channels: Sequence[str]
    places: np.ndarray
    peaks: np.ndarray
    speeds: np.ndarray
    traits: np.ndarray
    level: float

    def apply(
        self, irregularity: np.ndarray, causes: np.ndarray | None, scores: VideoScores | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The irregularity and its causes without what was accepted.

        A cell has only its highest cause, so a runner on an accepted path has the walkers' cause, `place`. What is far
        faster than the accepted event therefore stays, and what looks far stranger, unless it is the same thing.
        Without `scores`, as in a picture, what scores far higher stays.
        """
        if scores is None or causes is None:
            return self._without_repeats(irregularity, causes, None), causes
        left = self._without_repeats(irregularity, causes, scores.speeds)
        for name, bits, accepted in zip(TRAITS, scores.traits.swapaxes(0, 1), self.traits, strict=True):
            is_beyond = (left < irregularity) & (bits > (1 + _EQUAL_WITHIN) * accepted + self.level)
            if (beyond := rounded_bits(bits * is_beyond)).any():
                beyond = beyond if name == Speed.name else self._without_repeats(beyond, None, scores.speeds)
                causes = np.where(beyond > left, np.uint8(self.channels.index(name)), causes)
                left = np.maximum(left, beyond)
        return left, causes

    def _without_repeats(
        self, irregularity: np.ndarray, causes: np.ndarray | None, speeds: np.ndarray | None
    ) -> np.ndarray:
        """Zero each connected part above the level whose peak is suppressed in most time steps, and the strongest.

        Its fainter rim goes too, since the threshold may have fallen since the event was accepted. Without `causes`,
        the composition decides.
        """
        above = (irregularity > self.level) & self.places
        if not above.any():
            return irregularity
        hidden = np.zeros_like(above)
        labels = ndimage.label(dilate(above))[0] * above
        for label, (during, *_) in enumerate(ndimage.find_objects(labels), 1):
            part = labels == label
            steps = [t for t in range(during.start, during.stop) if part[t].any()]
            peaks = [(t, *np.unravel_index((irregularity[t] * part[t]).argmax(), part[t].shape)) for t in steps]
            votes = [self._suppresses(at, irregularity, causes, speeds) for at in peaks]
            top = peaks[strongest := np.argmax([irregularity[at] for at in peaks])]
            is_beyond = speeds is None and irregularity[top] > (1 + _EQUAL_WITHIN) * self.peaks[:, *top[1:]].max()
            hidden[part] = np.mean(votes) >= 0.5 and votes[strongest] and not is_beyond
        rim = dilate(hidden, MARGIN_CELLS) & (irregularity <= self.level)
        return np.where(hidden | rim, np.float32(0), irregularity)

    def _suppresses(
        self, cell: tuple[Any, ...], irregularity: np.ndarray, causes: np.ndarray | None, speeds: np.ndarray | None
    ) -> bool:
        if (cause := 0 if causes is None else int(causes[cell])) >= len(self.channels):  # a camera fault
            return False
        reaches = zip(cell, (_NEAR_STEPS, _NEAR_CELLS, _NEAR_CELLS), strict=True)
        near = self.causes[tuple(slice(max(0, at - reach), at + reach + 1) for at, reach in reaches)]
        # A thing seems slower while it is partly out of sight, so an accepted one has its highest speed nearby.
        around = [slice(max(0, at - MARGIN_CELLS), at + MARGIN_CELLS + 1) for at in cell[1:]]
        known = np.array([self.peaks[:, *cell[1:]], self.speeds[:, *around].max(axis=(1, 2))])
        found = np.array([[irregularity[cell]], [0 if speeds is None else speeds[cell]]])
        is_equal = bool((np.abs(known - found) < _EQUAL_WITHIN * np.minimum(known, found)).any())
        return bool((near & (1 << cause | is_equal << len(self.channels) + cause)).any())


def at_peaks(irregularity: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each place (y, x), the `values` (t, y, x) at an event's peak, in the time step when that peak lay nearest."""
    peaks, by_step = np.zeros(irregularity.shape[1:], np.float32), irregularity.reshape(len(irregularity), -1)
    steps = np.flatnonzero(by_step.any(axis=1))
    np.maximum.at(peaks.reshape(-1), at := by_step[steps].argmax(axis=1), values.reshape(by_step.shape)[steps, at])
    nearest = ndimage.distance_transform_edt(peaks == 0, return_distances=False, return_indices=True)
    return np.asarray(peaks[tuple(nearest)])
