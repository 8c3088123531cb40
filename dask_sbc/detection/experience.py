"""What a reference has shown: how fast and which way things move where, where they pass, and what stays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.detection.scenery import View, beyond, matching_gains, sight
from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.registration import block_mean, warp

BLOCK = 8
"""Movement is counted in blocks of this many sites each way."""
DIRECTIONS, SPEEDS = 8, 40
SLOWEST, _SPEED_RATIO = 0.01, 1.2
"""Speeds are in shorter sides of the picture a second. They are counted in bins that grow by this ratio."""
_TOP_SPEED = 0.98
_ANYWHERE = 0.6
"""This share of the whole picture's top speed is usual in every place."""
_FEW = 100.0
"""A place where fewer sites than this have been seen moving is judged mostly by the whole picture's movement."""


_STRAY = 1e-4
"""A place counts as used once something has passed there in this share of the snapshots."""
FAR = 0.3
_STAYING_SIGMA = 0.06


class Counts(NamedTuple):
    """What was seen in some footage. Counts of separate footage add up.

    For each view, `seen` (views, y, x) counts the snapshots that showed each site and `passed` those in which
    something was passing there. `moved` (views, blocks y, blocks x, DIRECTIONS, SPEEDS) counts travelling sites, and
    `moved_anywhere` (DIRECTIONS, SPEEDS) also those outside any view.
    """

    seen: np.ndarray
    passed: np.ndarray
    moved: np.ndarray
    moved_anywhere: np.ndarray

    @classmethod
    def none(cls, views: int, sites: Sequence[int]) -> "Counts":
        blocks = [-(-side // BLOCK) for side in sites]
        shapes = (views, *sites), (views, *sites), (views, *blocks, DIRECTIONS, SPEEDS), (DIRECTIONS, SPEEDS)
        return cls(*(np.zeros(shape, np.int64) for shape in shapes))

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


class Stills(NamedTuple):
    """Medians (n, 3, y, x) of some seconds of the reference, with the number of the view that each is laid over."""

    pictures: np.ndarray
    views: np.ndarray


def speed_bins(speeds: np.ndarray) -> np.ndarray:
    return np.clip(np.log(speeds / SLOWEST) / np.log(_SPEED_RATIO), 0, SPEEDS - 1).astype(np.intp)


def direction_bins(velocities: np.ndarray) -> np.ndarray:
    """Of velocities (2, ...) as (y, x). Bin 0 is to the right."""
    return np.rint(np.arctan2(*velocities) * (DIRECTIONS / 2 / np.pi)).astype(np.intp) % DIRECTIONS


class Movement(NamedTuple):
    """What is usual in each block (y, x): the top speed, and the bits of each direction (y, x, DIRECTIONS)."""

    top_speed: np.ndarray
    direction_bits: np.ndarray

    @classmethod
    def of(cls, here: np.ndarray, anywhere: np.ndarray, mirror: bool) -> "Movement":
        """From the counts of a view and of all views. A block borrows from its neighbours, and from all if need be."""
        if mirror:
            opposite = (DIRECTIONS // 2 - np.arange(DIRECTIONS)) % DIRECTIONS
            here, anywhere = (here + here[:, :, opposite]) / 2, (anywhere + anywhere[opposite]) / 2
        near = ndimage.gaussian_filter(here.astype(np.float64), (1, 1, 0, 0), mode="constant")
        trust = near.sum(axis=(2, 3)) / (near.sum(axis=(2, 3)) + _FEW)
        overall = _top_speed(anywhere.sum(axis=0))
        top_speed = np.maximum(_top_speed(near.sum(axis=2)) ** trust * overall ** (1 - trust), _ANYWHERE * overall)
        # Directions on either side count too, and every one gets a little, so that few movers forbid nothing.
        counts = near.sum(axis=3) + _FEW * (anywhere.sum(axis=1) + _FEW) / (anywhere.sum() + _FEW * DIRECTIONS)
        counts = counts + np.roll(counts, 1, axis=2) + np.roll(counts, -1, axis=2)
        return cls(
            top_speed.astype(np.float32), -np.log2(counts / counts.max(axis=2, keepdims=True)).astype(np.float32)
        )


def _top_speed(counts: np.ndarray) -> np.ndarray:
    """The speed that few exceed, from counts (..., SPEEDS)."""
    below = np.cumsum(counts, axis=-1) / np.maximum(counts.sum(axis=-1, keepdims=True), 1e-9)
    before = np.concatenate([np.zeros_like(below[..., :1]), below[..., :-1]], axis=-1)
    bins = np.clip((_TOP_SPEED - before) / np.maximum(below - before, 1e-12), 0, 1).sum(axis=-1)
    return np.asarray(SLOWEST * _SPEED_RATIO ** np.where(below[..., -1] > 0.5, bins, 0))


class Habits(NamedTuple):
    """What is usual in one view. Maps are (y, x) in its sites.

    `distance` is how far each site lies from any where things have passed, in shorter sides. `stills` are the
    reference's, with their `thumbnails`, and `unsettled` is how much those differ from each other near each site.
    `accepted` has further stills, each with the sites for which it holds.
    """

    movement: Movement
    distance: np.ndarray
    stills: np.ndarray
    thumbnails: np.ndarray
    unsettled: np.ndarray
    accepted: Sequence[tuple[np.ndarray, np.ndarray]]


def thumbnail(picture: np.ndarray) -> np.ndarray:
    return block_mean(np.nan_to_num(picture[0]), 4).ravel()


@dataclass(frozen=True)
class Experience:
    """All that the channels know of a reference. `snapshots` (views, 3, y, x) and `lock` are from `choose_views`.

    `accepted` has a snapshot of each staying thing that was accepted as normal, and the cells (y, x) of its place.
    """

    snapshots: np.ndarray
    lock: float
    counts: Counts
    stills: Stills
    mirror: bool
    accepted: Sequence[tuple[np.ndarray, np.ndarray]] = ()

    @cached_property
    def views(self) -> list[View]:
        return [View.of(snapshot) for snapshot in self.snapshots]

    @cached_property
    def movement_anywhere(self) -> Movement:
        """For footage that shows no view. It has one block."""
        return Movement.of(np.zeros((1, 1, DIRECTIONS, SPEEDS)), self.counts.moved_anywhere, self.mirror)

    @cached_property
    def habits(self) -> dict[int, Habits]:
        """By the number of each view that has been seen."""
        return {view: self._habits(view) for view in range(len(self.snapshots)) if self.counts.seen[view].any()}

    def _habits(self, view: int) -> Habits:
        seen, passed = self.counts.seen[view], self.counts.passed[view]
        used, side = passed > _STRAY * seen, min(seen.shape)
        distance = ndimage.distance_transform_edt(~used) / side if used.any() else np.full(seen.shape, FAR)
        stills = self.stills.pictures[self.stills.views == view].astype(np.float32)
        unsettled = np.zeros(seen.shape, np.float32)
        for earlier, later in zip(stills, np.roll(stills, len(stills) // 2, axis=0), strict=True):
            unsettled = np.maximum(
                unsettled, block_mean(beyond([later] * 2, [earlier] * 2, matching_gains(later, earlier)))
            )
        reach = _STAYING_SIGMA * side
        return Habits(
            Movement.of(self.counts.moved[view], self.counts.moved_anywhere, self.mirror),
            (np.minimum(distance, FAR) * (seen > 0)).astype(np.float32),
            stills,
            np.array([thumbnail(still) for still in stills]),
            blur(ndimage.maximum_filter(blur(unsettled, 1.0), 2 * round(reach) + 1), reach / 2),
            list(self._accepted_in(view, seen.shape)),
        )

    def _accepted_in(self, view: int, sites: tuple[int, int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for snapshot, cells in self.accepted:
            _, pose, match = sight(seen := View.of(snapshot), self.views, view)
            if match > self.lock and seen.picture.shape == self.views[view].picture.shape:
                picture = np.stack([warp(plane, pose) for plane in seen.picture])
                place = np.kron(cells, np.ones([2 * sites[0] // len(cells)] * 2, np.float32))
                yield picture, block_mean(warp(place, pose)) > 0.5
