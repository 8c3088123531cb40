"""Faults of the whole picture: a camera that is covered, frozen, defocused or moved."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.detection.scenery import Scenery, Sighting, View, correlation, sight
from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.registration import block_mean, warp

FAULTS = ("covered", "frozen", "defocused", "moved")
"""In the order in which they are named when several tests fail."""
_BLANK, _BLANK_SHARE = 0.25, 0.4
"""Covered: this share of the textured blocks keeps less than a quarter of its contrast."""
_ALIVE = 1.2
"""Frozen: nothing changes by this many grey levels from one snapshot to the next."""
_SHARP = 0.38
"""Defocused: fine detail has fallen to this share, beside the coarse."""
_STEADY = 0.05
"""Moved: the picture lies further from every view than this share of its shorter side."""
_ALIKE, _LID = 0.4, 4.0
_ELSEWHERE = 1.4
"""The severity of a scene that is in no view. It is low, so that it is no fault of a camera that moves about."""
_WORST = 100.0


class Look(NamedTuple):
    """A picture's `contrast` in blocks, its `coarse` structure, and how strong its fine `detail` is beside that."""

    contrast: np.ndarray
    coarse: np.ndarray
    detail: float

    @classmethod
    def of(cls, relief: np.ndarray) -> "Look":
        coarse = blur(block_mean(relief), 1.0)
        detail = np.abs(relief - blur(relief, 1.0)).mean() / (np.abs(coarse).mean() + 1e-4)
        return cls(block_mean(np.abs(relief), 8), coarse, float(detail))


def severities(scenery: Scenery, snapshot: int, of_picture: Callable[[int], np.ndarray]) -> np.ndarray:
    """How bad each of FAULTS is in one snapshot. Above 1 it would be a fault if it lasted.

    `of_picture` gives the `picture_severities` of a snapshot.
    """
    found, green = of_picture(scenery.stand_in(snapshot)).copy(), scenery.pixels(snapshot)[1]
    if snapshot > scenery.cadence.take(snapshot).start:
        change = np.abs(green.astype(np.float32) - scenery.pixels(snapshot - 1)[1])
        # A brighter picture counts as more frozen, so that a still night in the reference excuses no freeze by day.
        frozen = min(_ALIVE / max(float(blur(change, 1.0).max()), 1e-3), 2 + float(green.mean()) ** 0.5)
        found[FAULTS.index("frozen")] = frozen
    return found


def picture_severities(scenery: Scenery, snapshot: int, sighting: Sighting, usual: Look) -> np.ndarray:
    """Those that one picture can show, given its best sighting and the look of that view."""
    view = scenery.views[sighting.view].picture[0]
    picture, is_locked = scenery.picture(snapshot).picture[0], sighting.match > scenery.lock
    if picture.shape != view.shape:
        return np.array([0, 0, 0, _ELSEWHERE], np.float32)
    if is_locked:
        picture = np.where(np.isnan(warped := warp(picture, sighting.pose)), view, warped)

    (contrast, coarse, detail), (usual_contrast, usual_coarse, usual_detail) = Look.of(picture), usual
    textured = usual_contrast >= np.median(usual_contrast) / 2
    covered = float((contrast < _BLANK * usual_contrast)[textured].mean()) / _BLANK_SHARE
    is_alike = is_locked or correlation(coarse, usual_coarse) > _ALIKE
    defocused = _SHARP * usual_detail / max(detail, usual_detail / _WORST, 1e-9) if is_alike else 0.0
    moved = sighting.pose.distance(view.shape) / min(view.shape) / _STEADY if is_locked else 0.0
    if not is_alike:  # another scene has things in it, and a lid has only noise and shading
        has_things = np.abs(coarse).mean() > np.abs(usual_coarse).mean() / 3 and detail > _SHARP * usual_detail
        covered, moved = (covered, _ELSEWHERE) if has_things else (_LID, 0.0)
    return np.array([covered, 0, defocused, moved], np.float32)


def wandering(views: Sequence[View], lock: float) -> np.ndarray:
    """The severities that the reference shows by having views of one scene from several poses."""
    sightings, shape = [sight(view, views, 0) for view in views[1:]], views[0].picture.shape[1:]
    farthest = max((one.pose.distance(shape) for one in sightings if one.match > lock), default=0.0)
    return np.array([0, 0, 0, farthest / min(shape) / _STEADY], np.float32)
