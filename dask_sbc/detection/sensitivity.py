"""What a camera's reference would catch: test objects are planted in held-out snapshots, and scored."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.detection.alignment import View, register_to_view
from dask_sbc.detection.channels.appearance import Appearance
from dask_sbc.detection.fusion import ChannelModels, VideoFusion
from dask_sbc.detection.patch_channel import SIDE, thumbnail_of

_SIDES = 2, 3, 4, 6, 8, 12, 16  # in pixels of a thumbnail
_ROWS = 4  # of places


class Sensitivity(NamedTuple):
    """The surprise [size][row][column] that an object raises at each place, in the median of the snapshots.

    The object is a square that stays for some seconds, with half or twice the brightness of what it hides.
    """

    bits: list[list[list[float]]]

    @classmethod
    def measure(cls, trials: Sequence[tuple[np.ndarray, ChannelModels]], fusion: VideoFusion) -> "Sensitivity":
        """Each trial is a snapshot, with models that were learned without it."""
        found = [_planted_surprise(View.of(snapshot), models, fusion) for snapshot, models in trials]
        return cls(np.median(found, axis=0).astype(np.float64).round(1).tolist())

    def smallest(self, threshold: float) -> list[list[float]]:
        """For each place, the side of the smallest object that is found, over the picture's shorter side, or 0."""
        is_found = np.array(self.bits) > threshold
        return list((np.take(_SIDES, is_found.argmax(axis=0)) / SIDE * is_found.any(axis=0)).tolist())

    def blind_share(self, threshold: float) -> float:
        """The share of the places at which even the largest object is missed."""
        return float(np.mean(np.equal(self.smallest(threshold), 0)))

    def summary(self, threshold: float) -> str:
        """A sentence on the size that is found in half of the places, and on where even the largest is missed."""
        smallest = np.array(self.smallest(threshold))
        usual, largest = np.quantile(np.where(smallest, smallest, 1), 0.5, method="lower"), _SIDES[-1] / SIDE
        blind, parts = np.argwhere(smallest == 0), []
        if usual < 1:
            parts.append(f"in half of the picture, a square that stays is found from {usual:.0%} of the shorter side")
        if len(blind):
            y, x = ((blind + 0.5).mean(axis=0) / smallest.shape * 3).astype(int)
            where = " ".join(filter(None, [("top", "", "bottom")[y], ("left", "", "right")[x]])) or "middle"
            area = f"{len(blind) / smallest.size:.0%} of the picture, around the {where}"
            parts.append(f"it is blind in {area}, even to a square of {largest:.0%} of the shorter side")
        return "; ".join(parts)


def _planted_surprise(snapshot: View, models: ChannelModels, fusion: VideoFusion) -> np.ndarray:
    """The surprise (size, row, column) of the appearance channel at each square that is planted in a snapshot."""
    channel, scene = models.channels[fusion.channels.index(Appearance.name)], models.scene
    first = models.first_map(Appearance.name)
    assert scene is not None and isinstance(channel, Appearance)
    registrations = (register_to_view(snapshot, scene.views, view) for view in scene.known_views)
    thumbnail = thumbnail_of(snapshot, max(registrations, key=lambda one: one.correlation).pose)
    shape = np.array(thumbnail.shape[1:])
    grid = [round(_ROWS * side / SIDE) for side in shape.tolist()]
    values = np.zeros((len(_SIDES), *grid, len(fusion.tails)), np.float32)
    bright = np.median(thumbnail[0]) - np.log(1.5)
    for size, *place in np.ndindex(values.shape[:3]):
        side, centre = _SIDES[size], np.add(place, 0.5) / grid * shape
        corner = np.rint(centre - side / 2).astype(int).clip(0, shape - side)
        planted, square = thumbnail.copy(), tuple(slice(at, at + side) for at in corner)
        hidden = thumbnail[0][square].mean()
        planted[0][square] = hidden + np.log(0.5 if hidden > bright else 2)
        planted[1:, *square] = 0
        near = tuple(slice(max(0, at // 2 - 1), (at + side) // 2) for at in corner)
        novelty = channel.novelty(channel.describe(planted), scene)[None]
        peaks = fusion.damped(np.array([scale.pooled(novelty) for scale in channel.scales]))[:, *near].max(axis=(1, 2))
        values[size, *place, first : first + len(peaks)] = peaks
    return np.asarray(fusion.surprise(values.reshape(-1, len(fusion.tails))).max(axis=1).reshape(values.shape[:3]))
