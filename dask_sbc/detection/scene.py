"""A camera's views, and its footage as short clips that are registered to them. Channels of video work on these."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from operator import call
from typing import Any

import numpy as np
from scipy import ndimage

from dask_sbc.detection.alignment import AlignedFrames, Registration, View, choose_views, register_to_view
from dask_sbc.detection.base import Arrays, ChannelState, Learner, add_counts
from dask_sbc.detection.observation import Observation
from dask_sbc.imaging.registration import warp
from dask_sbc.imaging.resampling import block_mean

_MEMO_ENTRIES = 8


class SceneModel(Learner["VideoClip"]):
    """The views of a camera, and how many snapshots of the reference showed each of their sites.

    `accepted` has a snapshot of each stationary thing that was accepted as normal, with a mask (y, x) of its cells.
    """

    name = "scene"
    merge = staticmethod(add_counts)

    def __init__(self, state: ChannelState, accepted: Sequence[tuple[np.ndarray, np.ndarray]] = ()) -> None:
        super().__init__(state)
        self.min_correlation = state.parameters["min_correlation"].item()
        self.mirror = state.parameters["mirror"].item()
        self.sites = tuple(side // 2 for side in state.parameters["views"].shape[2:])
        self._accepted = accepted

    @staticmethod
    def choose(snapshots: Sequence[np.ndarray], mirror: bool) -> ChannelState:
        """The state before anything is counted: the views among a sample of snapshots (3, y, x)."""
        views, min_correlation = choose_views(snapshots)
        return ChannelState(
            {}, {"views": views, "min_correlation": np.array([min_correlation]), "mirror": np.array([mirror])}
        )

    @classmethod
    def learn(cls, clip: "VideoClip") -> Arrays:
        seen = np.zeros((1, len(clip.scene.views), *clip.scene.sites), np.int64)
        for view, _, _ in clip.views_in_sight if clip.holds_snapshot else ():
            seen[0, view] = ~np.isnan(clip.frames.aligned(clip.snapshot, view)[0, ::2, ::2])
        return {"seen": seen}

    @cached_property
    def views(self) -> list[View]:
        return [View.of(snapshot) for snapshot in self.state.parameters["views"]]

    @cached_property
    def seen(self) -> dict[int, np.ndarray]:
        """The counts (y, x), by the number of each view that has any."""
        return {view: counts for view, counts in enumerate(self.state.rows["seen"].sum(axis=0)) if counts.any()}

    def accepted_in(self, view: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The accepted snapshots that show a view, aligned to it, each with a mask of its sites."""
        for snapshot, cells in self._accepted:
            _, pose, correlation = register_to_view(shown := View.of(snapshot), self.views, view)
            if correlation > self.min_correlation and shown.picture.shape == self.views[view].picture.shape:
                pixels = np.kron(cells, np.ones([2 * self.sites[0] // len(cells)] * 2, np.float32))
                yield np.stack([warp(plane, pose) for plane in shown.picture]), block_mean(warp(pixels, pose)) > 0.5

    def clips(
        self, observation: Observation, runs: Sequence[range], keyframes: Collection[int] = ()
    ) -> Iterator[Iterator["VideoClip"]]:
        """The clips of each of some consecutive runs of time steps. Use each clip before the next is drawn.

        A clip depends only on its surroundings in the item, so any cut into runs gives the same.
        """
        frames, memo = AlignedFrames(observation, self.views, self.min_correlation), lru_cache(_MEMO_ENTRIES)(call)

        def of_run(run: range) -> Iterator[VideoClip]:
            velocities = observation.lasting_velocities(run.start, run.stop)
            for snapshot, group in groupby(range(len(run)), lambda row: frames.schedule.snapshot_at(run[row])):
                members = list(group)
                rows = slice(members[0], members[-1] + 1)
                frames.release_before(snapshot)
                is_keyframe = any(step in keyframes for step in run[rows])
                yield VideoClip(self, frames, snapshot, run[rows], velocities[rows], is_keyframe, memo)

        return map(of_run, runs)


@dataclass(frozen=True)
class VideoClip:
    """What a channel of video is given: the time steps that share one snapshot, about a third of a second.

    Attributes
    ----------
    scene : SceneModel
    frames : AlignedFrames
        The snapshots of the seconds around it, with their registrations, medians and foregrounds.
    snapshot : int
        The number of its own among those.
    steps : range
        Its time steps in the item.
    velocities : ndarray
        (t, (y, x), sites y, sites x) of what keeps moving, in shorter sides of the picture a second, and else 0.
    is_keyframe : bool
        While the reference is learned, true for about a hundred clips spread over it. Keep large rows only of these.
    memo : callable
        `memo(function, *arguments)` calls the function, and keeps the result for the next few clips.
    """

    scene: SceneModel
    frames: AlignedFrames
    snapshot: int
    steps: range
    velocities: np.ndarray
    is_keyframe: bool
    memo: Callable[..., Any]

    @property
    def holds_snapshot(self) -> bool:
        """Whether the snapshot was taken in these steps. The end of a run can cut a clip in two."""
        return self.snapshot * self.frames.schedule.snapshot_steps in self.steps

    @cached_property
    def views_in_sight(self) -> list[Registration]:
        """Its registration to each view that it shows."""
        registrations = (self.frames.registration(self.snapshot, view) for view in range(len(self.scene.views)))
        return [one for one in registrations if one.correlation > self.scene.min_correlation]

    @cached_property
    def registration(self) -> Registration:
        """That to the likeliest of the views that the reference has seen, however poor it is."""
        return self.frames.best_registration(self.snapshot, list(self.scene.seen) or [0])

    @property
    def view(self) -> int | None:
        """The number of the view that it shows, if any."""
        view, _, correlation = self.registration
        return view if view in self.scene.seen and correlation > self.scene.min_correlation else None

    @cached_property
    def passing(self) -> np.ndarray:
        """The `AlignedFrames.passing` of its view, which it must have."""
        return self.frames.passing(self.snapshot, self.registration.view)

    def from_view(self, sites: np.ndarray) -> np.ndarray:
        """Move a map (y, x) of its view's sites to where they lie in its own picture."""
        pose = self.registration.pose
        shift = round(pose.y / 2), round(pose.x / 2)
        return np.asarray(ndimage.shift(sites, shift, order=0)) if any(shift) else sites

    def zeros(self) -> np.ndarray:
        """A map (t, y, x) in which nothing is unusual."""
        return np.zeros_like(self.velocities[:, 0])
