"""A camera's views, and its footage as short clips that are registered to them. Channels of video work on these."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import groupby
from operator import call
from typing import Any, Self

import numpy as np
from scipy import ndimage

from dask_sbc.detection.alignment import (
    MAX_VIEWS,
    SAME_VIEW,
    AlignedFrames,
    Registration,
    View,
    choose_views,
    register_to_view,
)
from dask_sbc.detection.base import Arrays, ChannelState, Learner, add_counts
from dask_sbc.detection.folds import SETTLING_DAYS, Folds
from dask_sbc.detection.observation import Observation
from dask_sbc.detection.rest import Rest
from dask_sbc.imaging.registration import RigidTransform, warp
from dask_sbc.imaging.resampling import block_mean, resize, resize_nearest

_MEMO_ENTRIES = 64


def stretched(snapshot: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """A snapshot (3, y, x) at the size (y, x) of a camera's views, which differs if it has another aspect."""
    return snapshot if snapshot.shape[1:] == tuple(size) else np.stack([resize(plane, size) for plane in snapshot])


class SceneModel(Learner["VideoClip"]):
    """The views of a camera, and how many snapshots of the reference showed each of their sites.

    `accepted` has the snapshots (n, 3, y, x) of each accepted event, with a mask (y, x) of its cells.
    The first of them is their median. The parameters also hold the reference's `folds`.
    """

    name = "scene"
    merge = staticmethod(add_counts)

    def __init__(self, state: ChannelState, accepted: Sequence[tuple[np.ndarray, np.ndarray]] = ()) -> None:
        super().__init__(state)
        self.min_correlation = state.parameters["min_correlation"].item()
        self.folds = Folds(*(state.parameters[name] for name in Folds._fields))
        self.size = state.parameters["views"].shape[2:]
        self.sites = tuple(side // 2 for side in self.size)
        self._accepted = accepted

    @staticmethod
    def choose(snapshots: Sequence[np.ndarray], known: Arrays | None = None) -> Arrays:
        """The parameters that hold the views: the `known` ones, and further ones among some snapshots (3, y, x)."""
        sizes = [snapshot.shape[1:] for snapshot in snapshots]
        size = known["views"].shape[2:] if known else max(sizes, key=sizes.count)
        views, least = choose_views([stretched(one, size) for one in snapshots], known["views"] if known else ())
        return {"views": views, "min_correlation": known["min_correlation"] if known else np.array([least])}

    @classmethod
    def learn(cls, clip: "VideoClip") -> Arrays:
        views = [one.view for one in clip.views_in_sight if clip.holds_snapshot or clip.skipped]
        seen = [~np.isnan(clip.frames.aligned(clip.snapshot, view)[0, ::2, ::2]) for view in views]
        snapshots = max(1, (len(clip.steps) + clip.skipped) // clip.frames.schedule.snapshot_steps)
        if not views:
            return {}
        # Only footage from near a view makes it normal, or ordinary footage would recur in the view of a single knock.
        size = clip.scene.size
        is_near = np.array([one.pose.distance(size) < SAME_VIEW / 2 * min(size) for one in clip.views_in_sight])
        near = (is_near | ~is_near.any()).astype(np.int32)
        return {"view": np.array(views), "seen": snapshots * np.array(seen, np.int32), "near": near}

    def without(self, folds: tuple[int, ...]) -> Self:
        return type(self)(super().without(folds).state, self._accepted)

    @cached_property
    def views(self) -> list[View]:
        return [View.of(snapshot) for snapshot in self.state.parameters["views"]]

    @cached_property
    def seen(self) -> dict[int, np.ndarray]:
        """The counts (y, x), by the number of each view that is normal."""
        if not (rows := self.state.rows):
            return {}
        subsets = (kept & (rows["near"] > 0) for kept in self.folds.subsets(rows["fold"]))
        views = set.intersection(*({*rows["view"][kept].tolist()} for kept in subsets))
        return {view: rows["seen"][rows["view"] == view].sum(axis=0) for view in sorted(views)}

    @property
    def known_views(self) -> list[int]:
        """The numbers of the normal views, or of all while they are learned."""
        return list(self.seen or range(len(self.views)))

    def folds_of(self, view: int) -> np.ndarray:
        """The folds with footage from near a view, in order."""
        if not (rows := self.state.rows):
            return np.zeros(0, np.intp)
        return np.unique(rows["fold"][(rows["view"] == view) & (rows["near"] > 0)])

    def accepted_in(self, view: int, each: int | None = None) -> Iterator[tuple[View, RigidTransform, np.ndarray]]:
        """The accepted snapshots that show a view, up to `each` of an event, with their poses and a mask of sites."""
        for snapshots, cells in self._accepted:
            for snapshot in (View.of(stretched(one, self.size)) for one in snapshots[:each]):
                _, pose, correlation = register_to_view(snapshot, self.views, view)
                if correlation > self.min_correlation:
                    pixels = resize_nearest(cells, self.size).astype(np.float32)
                    yield snapshot, pose, block_mean(warp(pixels, pose)) > 0.5

    def clips(
        self, observation: Observation, runs: Sequence[range], keyframes: Collection[int] = (), item: int = 0
    ) -> Iterator[Iterator["VideoClip"]]:
        """The clips of each of some consecutive runs of time steps. Use each clip before the next is drawn.

        A clip depends only on its surroundings in the item, so any cut into runs gives the same. Footage of
        another aspect is stretched to that of the views, as a recorder's second stream often is.
        """
        gains = np.divide(self.size, observation.snapshots.shape[2:], dtype=np.float32)
        if (gains != 1).any():
            snapshots = np.array([stretched(one, self.size) for one in observation.snapshots])
            observation = observation._replace(snapshots=snapshots, cache={}, holders={})
        frames, memo = AlignedFrames(observation, self.views, self.min_correlation), lru_cache(_MEMO_ENTRIES)(call)
        schedule, held_by = observation.schedule, lru_cache(1)(frames.held_by)
        holder_around = lru_cache(1)(Rest(observation).holder_around)

        def source(step: int) -> tuple[AlignedFrames, int, range | None]:
            holder = holder_around(period := schedule.period_at(step))
            return (frames, schedule.snapshot_at(step), None) if holder is None else (held_by(holder), holder, period)

        def of_run(run: range) -> Iterator[VideoClip]:
            velocities = observation.lasting_velocities(run.start, run.stop)
            if velocities.shape[2:] != self.sites:
                velocities = resize_nearest(velocities, self.sites) * gains[:, None, None]
            for (own, snapshot, _), group in groupby(range(len(run)), lambda row: source(run[row])):
                members = list(group)
                rows = slice(members[0], members[-1] + 1)
                frames.release_before(schedule.snapshot_at(run[rows.start]))
                is_keyframe = any(step in keyframes for step in run[rows])
                yield VideoClip(self, own, snapshot, run[rows], velocities[rows], is_keyframe, item, memo)

        try:
            yield from map(of_run, runs)
        finally:
            memo.cache_clear()  # its keys refer to it, and would keep their large arrays until a garbage collection


def without_stale_views(states: dict[str, ChannelState]) -> dict[str, ChannelState]:
    """Make room for a further view if there is none: drop those that are neither normal nor recent, with their rows."""
    scene = SceneModel(states[SceneModel.name])
    if len(views := scene.state.parameters["views"]) < MAX_VIEWS:
        return states
    recent = len(scene.folds.steps) - SETTLING_DAYS
    is_kept = np.array([n in scene.known_views or (scene.folds_of(n) >= recent).any() for n in range(len(views))])
    stale, kept = np.flatnonzero(~is_kept), {}
    for name, (rows, parameters) in states.items():
        if "view" in rows:
            rows = {column: values[~np.isin(rows["view"], stale)] for column, values in rows.items()}
            rows["view"] -= stale.searchsorted(rows["view"])
        kept[name] = ChannelState(rows, parameters | {"views": views[is_kept]} if name == scene.name else parameters)
    return kept


@dataclass(frozen=True)
class VideoClip:
    """What a channel of video is given: the time steps that share one snapshot, about a third of a second.

    Where nothing changes for some seconds, they are a whole period, and its holder is the only snapshot.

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
    item : int
        While the reference is learned, the number of its item.
    memo : callable
        `memo(function, *arguments)` calls the function, and keeps the result for the next few clips. As an argument,
        a clip equals its neighbours, so the function must not depend on which of them it is given.
    skipped : int
        While the reference is learned, the time steps at rest that follow it and are not read.
    """

    scene: SceneModel
    frames: AlignedFrames
    snapshot: int = field(compare=False)
    steps: range = field(compare=False)
    velocities: np.ndarray = field(compare=False)
    is_keyframe: bool = field(compare=False)
    item: int
    memo: Callable[..., Any]
    skipped: int = field(default=0, compare=False)

    @property
    def holds_snapshot(self) -> bool:
        """Whether the snapshot is learned from in these steps. The end of a run can cut a clip in two."""
        schedule = self.frames.schedule
        if schedule.only is None:
            return self.snapshot * schedule.snapshot_steps in self.steps
        period = schedule.period_at(self.steps.start)
        return period[len(period) // 2] in self.steps

    @property
    def is_at_rest(self) -> bool:
        return self.frames.schedule.only is not None and not self.velocities.any()

    @property
    def hour(self) -> int | None:
        """The hour of the day in UTC, if the item has a clock time."""
        return self.frames.hour(self.frames.schedule.snapshot_at(self.steps.start))  # a holder may be much earlier

    @cached_property
    def views_in_sight(self) -> list[Registration]:
        """Its registration to each view that it shows."""
        registrations = (self.frames.registration(self.snapshot, view) for view in range(len(self.scene.views)))
        return [one for one in registrations if one.correlation > self.scene.min_correlation]

    @cached_property
    def registration(self) -> Registration:
        """That to the likeliest of the views that the reference has seen, however poor it is."""
        return self.frames.best_registration(self.snapshot, self.scene.known_views)

    @property
    def view(self) -> int | None:
        """The number of the view that it shows, if any."""
        view, _, correlation = self.registration
        return view if correlation > self.scene.min_correlation else None

    @cached_property
    def passing(self) -> np.ndarray:
        """The `AlignedFrames.passing` of its view, which it must have."""
        return self.frames.passing(self.snapshot, self.registration.view)

    def from_view(self, sites: np.ndarray) -> np.ndarray:
        """Move a map (y, x) of its view's sites to where they lie in its own picture."""
        pose = self.registration.pose
        shift = (0, 0) if self.view is None else (round(pose.y / 2), round(pose.x / 2))
        return np.asarray(ndimage.shift(sites, shift, order=0)) if any(shift) else sites

    def zeros(self) -> np.ndarray:
        """A map (t, y, x) in which nothing is unusual."""
        return np.zeros_like(self.velocities[:, 0])
