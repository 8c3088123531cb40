"""Faults of the whole picture: a camera that is covered, frozen, defocused or moved."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from dask_sbc.detection.alignment import AlignedFrames, View, correlation, is_lasting, register_to_view
from dask_sbc.detection.scene import SceneModel
from dask_sbc.detection.schedule import MOMENT_SECONDS
from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.registration import warp
from dask_sbc.imaging.resampling import block_mean

FAULTS = ("covered", "frozen", "defocused", "moved")
"""In the order in which they are named when several tests fail."""
_BLANK, _BLANK_SHARES = 0.25, (0.4, 0.6)
"""Covered: this share of the textured blocks keeps less than a quarter of its contrast. The second share holds
if the rest still shows the view, since that may be somebody near the lens."""
_MIN_CHANGE = 1.2
"""Frozen: nothing changes by this many grey levels from one snapshot to the next."""
_MIN_DETAIL = 0.38
"""Defocused: fine detail has fallen to this share, relative to the coarse."""
_MAX_SHIFT = 0.05
"""Moved: the picture lies further from every view than this share of its shorter side."""
_SAME_SCENE = 0.55
"""The correlation of coarse structure above which a picture that cannot be registered still shows the view."""
_LID, _WORST = 4.0, 100.0
OTHER_SCENE, UNRECOGNISED = 50.0, 1.4
"""Severities of `moved`. No other reaches that of another scene, so no learned knock hides it. The second is for a
picture that is not even like the next, as in a dark night. It is low, so that it hardly raises a limit."""


class _Sharpness(NamedTuple):
    """A picture's `contrast` in blocks, its `coarse` structure, and its fine `detail` relative to that."""

    contrast: np.ndarray
    coarse: np.ndarray
    detail: float

    @classmethod
    def of(cls, highpass: np.ndarray) -> "_Sharpness":
        coarse = blur(block_mean(highpass), 1.0)
        detail = np.abs(highpass - blur(highpass, 1.0)).mean() / (np.abs(coarse).mean() + 1e-4)
        return cls(block_mean(np.abs(highpass), 8), coarse, float(detail))


class FaultDetector:
    """Gives the severity of each of FAULTS in the snapshots of one observation. Above 1 it is a fault."""

    def __init__(self, frames: AlignedFrames, scene: SceneModel) -> None:
        self._frames, self._known_views = frames, scene.known_views
        self._schedule = replace(frames.schedule, only=None)  # at rest too, each snapshot may be frozen or not
        self._usual = cache(lambda view: _Sharpness.of(scene.views[view].picture[0]))
        self._reach = frames.schedule.in_snapshots(MOMENT_SECONDS)
        self._of_pictures: dict[int, np.ndarray] = {}
        self._momentary: dict[int, np.ndarray] = {}
        self._lasting: dict[int, np.ndarray] = {}

    def during(self, steps: range) -> list[np.ndarray]:
        """The `lasting` and the `nearby` severities (t, FAULTS) of some time steps."""
        snapshots, rows = np.unique(list(map(self._schedule.snapshot_at, steps)), return_inverse=True)
        return [np.array(list(map(of, snapshots.tolist())))[rows] for of in (self.lasting, self.nearby)]

    def lasting(self, snapshot: int) -> np.ndarray:
        """The median severities of the snapshots within a moment of this one."""
        if snapshot not in self._lasting:
            schedule = self._schedule
            near = schedule.around(snapshot, self._reach)  # or half as long a fault would do at a file's ends
            ranked = np.sort([self._of_snapshot(n) for n in near], axis=0)
            # One snapshot shows nothing lasting, but it is all there is of the shortest clips.
            self._lasting[snapshot] = ranked[(len(near) - 1) // 2] * (len(near) > 1 or schedule.snapshots == 1)
            if schedule.is_time_lapse:  # one frame stands for minutes. It is repeated where the next is late, though
                is_frozen = np.equal(FAULTS, "frozen")
                self._lasting[snapshot] = np.where(is_frozen, ranked[0], self._of_snapshot(snapshot))
        return self._lasting[snapshot]

    def nearby(self, snapshot: int) -> np.ndarray:
        """The highest `lasting` severities within a moment of this snapshot."""
        near = self._schedule.near(snapshot, 0 if self._schedule.is_time_lapse else self._reach)
        return np.asarray(np.max([self.lasting(n) for n in near], axis=0))

    def _of_snapshot(self, snapshot: int) -> np.ndarray:
        if snapshot not in self._momentary:
            frames = self._frames
            if (alike := frames.representative(snapshot)) not in self._of_pictures:
                self._of_pictures[alike] = self._of_picture(alike)
            found, green = self._of_pictures[alike].copy(), frames.pixels(snapshot)[1]
            if snapshot > self._schedule.take(snapshot).start:
                change = float(blur(np.abs(green.astype(np.float32) - frames.pixels(snapshot - 1)[1]), 1.0).max())
                # A brighter picture counts as more frozen, so a still night in the reference hides no freeze by day.
                found[FAULTS.index("frozen")] = min(_MIN_CHANGE / max(change, 1e-3), 2 + float(green.mean()) ** 0.5)
            self._momentary[snapshot] = found
        return self._momentary[snapshot]

    def _of_picture(self, snapshot: int) -> np.ndarray:
        """The severities that need no second snapshot."""
        frames = self._frames
        number, pose, match = frames.best_registration(snapshot, self._known_views)
        view, picture, usual = frames.views[number].picture[0], frames.picture(snapshot).picture[0], self._usual(number)
        if is_registered := match > frames.min_correlation:
            picture = np.where(np.isnan(warped := warp(picture, pose)), view, warped)

        contrast, coarse, detail = _Sharpness.of(picture)
        textured = usual.contrast >= np.median(usual.contrast) / 2
        covered = float((contrast < _BLANK * usual.contrast)[textured].mean()) / _BLANK_SHARES[is_registered]
        is_alike = is_registered or correlation(coarse, usual.coarse) > _SAME_SCENE
        defocused = _MIN_DETAIL * usual.detail / max(detail, usual.detail / _WORST, 1e-9) if is_alike else 0.0
        moved = pose.distance(view.shape) / min(view.shape) / _MAX_SHIFT if is_registered else 0.0
        if not is_alike:  # another scene has things in it, and a lid has only noise and shading
            has_things = np.abs(coarse).mean() > np.abs(usual.coarse).mean() / 3 and detail > _MIN_DETAIL * usual.detail
            covered, moved = (covered, self._of_other_scene(snapshot)) if has_things else (_LID, 0.0)
        return np.array([covered, 0, defocused, moved], np.float32)

    def _of_other_scene(self, snapshot: int) -> float:
        beside = [number for number in self._schedule.near(snapshot, 1) if number != snapshot][-1:]
        pictures = [View.of(self._frames.pixels(number)) for number in beside]
        return OTHER_SCENE if is_lasting(self._frames.picture(snapshot), pictures) else UNRECOGNISED


def tolerating_other_scenes(severities: np.ndarray) -> np.ndarray:
    """The same, with another scene rated like a small shift, so that it raises a limit only a little."""
    return np.where(severities < OTHER_SCENE, severities, np.float32(UNRECOGNISED))


def severities_between_views(scene: SceneModel) -> np.ndarray:
    """The severities that trusted footage shows by having several views. It is too short to show all of a pan."""
    views, shape = scene.views, scene.views[0].picture.shape[1:]
    trusted = [view for view in scene.seen if scene.folds.trusted[scene.folds_of(view)].any()]
    registrations = [register_to_view(views[view], views, trusted[0]) for view in trusted[1:]]
    shifts = [one.pose.distance(shape) for one in registrations if one.correlation > scene.min_correlation]
    return np.array([0, 0, 0, max(shifts, default=0.0) / min(shape) / _MAX_SHIFT], np.float32)
