"""The base of the channels that compare patches of a thumbnail with their places' exemplars."""

from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from dask_sbc.detection.alignment import AlignedFrames, View
from dask_sbc.detection.base import Arrays, Channel
from dask_sbc.detection.exemplars import ExemplarIndex, bit_mask, merge_exemplars, renumber_folds
from dask_sbc.detection.folds import moment
from dask_sbc.detection.scene import SceneModel, VideoClip
from dask_sbc.detection.schedule import SamplingSchedule
from dask_sbc.imaging.registration import RigidTransform, warp
from dask_sbc.imaging.resampling import area_weights, block_mean

SIDE = 32
"""The shorter side of the thumbnails. A patch is 4 x 4 of their pixels, and there is a *place* every 2."""


class Scale(NamedTuple):
    """How a map is pooled: over `width` places each way, and for so many `seconds` before and after."""

    width: int
    seconds: float

    def pooled(self, novelty: np.ndarray) -> np.ndarray:
        """The local mean that nearly all of some snapshots' novelty (n, y, x) reaches."""
        means = np.sort(ndimage.uniform_filter(novelty, (1, self.width, self.width), mode="constant"), axis=0)
        # Pooling spreads a thing beyond its outline, so its own distances say where it is.
        return np.asarray(np.minimum(means[len(novelty) // 5], 2 * novelty.mean(axis=0)))


class PatchChannel(Channel[VideoClip]):
    """The distance from each patch to the nearest supported exemplar near its place, pooled at each of `scales`.

    It has no ceiling, and grows with the area and the duration of what is new. A subclass says what a patch is, and
    within which `radius` two are alike.
    """

    scales: ClassVar[tuple[Scale, ...]]
    radius: ClassVar[float]

    @staticmethod
    def compared(schedule: SamplingSchedule, snapshot: int) -> tuple[int, ...]:
        """The snapshots from whose thumbnails this one's patches are made."""
        return (snapshot,)

    @staticmethod
    def describe(*thumbnails: np.ndarray) -> np.ndarray:
        """The `patches_of` the `compared` snapshots."""
        raise NotImplementedError

    @classmethod
    def _inputs(cls, clip: VideoClip, snapshot: int) -> tuple[int, ...]:
        """Snapshots that differ only by noise have the same, so their patches are made and searched once."""
        return tuple(map(clip.frames.representative, cls.compared(clip.frames.schedule, snapshot)))

    @classmethod
    def _patches(cls, clip: VideoClip, inputs: tuple[int, ...]) -> np.ndarray:
        return cls.describe(*(clip.memo(_thumbnail_at, clip.frames, clip.scene, one) for one in inputs))

    def accepted_in(self, scene: SceneModel, view: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Further patches (y, x, dimensions) that are normal, each with a mask of the places for which they hold."""
        return []

    @classmethod
    def learn(cls, clip: VideoClip) -> Arrays:
        if not clip.holds_snapshot:
            return {}
        by_place = clip.memo(cls._patches, clip, cls._inputs(clip, clip.snapshot))
        count = len(patches := by_place.reshape(-1, by_place.shape[-1]))
        folds, origin = np.ones(count, np.uint64), np.full(count, moment(clip.item, clip.steps.start))
        return {"patches": patches, "place": np.arange(count, dtype=np.int32), "folds": folds, "origin": origin}

    @classmethod
    def merge(cls, first: Arrays, second: Arrays) -> Arrays:
        return merge_exemplars(first, second, cls.radius)

    join = merge
    renumber = staticmethod(renumber_folds)

    @classmethod
    def in_fold(cls, rows: Arrays, fold: int) -> Arrays:
        return rows and rows | {"folds": rows["folds"] << np.uint64(fold)}

    def without(self, folds: tuple[int, ...]) -> Self:
        rows = self.state.rows
        return type(self)(self.state._replace(rows=rows | {"folds": rows["folds"] & ~bit_mask([*folds])}))

    def index(self, scene: SceneModel) -> ExemplarIndex:
        return ExemplarIndex.of(self.state.rows, scene.folds)

    def score(self, clip: VideoClip) -> list[np.ndarray]:
        schedule, maps = clip.frames.schedule, []
        for scale in self.scales:
            around = schedule.around(clip.snapshot, schedule.in_snapshots(scale.seconds))
            lasting = scale.pooled(np.array([clip.memo(self._novelty, clip, self._inputs(clip, n)) for n in around]))
            maps.append(clip.from_view(lasting.take(_place_of_sites(lasting.shape, clip.scene.sites))))
        return maps

    def novelty(
        self, patches: np.ndarray, scene: SceneModel, accepted: Sequence[Sequence[np.ndarray]] = ()
    ) -> np.ndarray:
        """The distances (y, x) of one moment's patches, less what most of them share: new light, or weather."""
        distances = self.cached(self.index, scene).distances(patches, self.radius)
        for known, places in accepted:
            apart = np.linalg.norm(np.subtract(patches[places], known[places], dtype=np.float32), axis=-1)
            distances[places] = np.minimum(apart, distances[places])
        ranked = np.sort(distances, axis=None)  # a thing that fills a third of the picture is no change of light
        common = max(self.radius, min(ranked[len(ranked) * 3 // 4], 2 * ranked[len(ranked) // 2]))
        return np.asarray(np.maximum(distances - np.float32(common), 0))

    def _novelty(self, clip: VideoClip, inputs: tuple[int, ...]) -> np.ndarray:
        view = clip.frames.best_registration(inputs[0], clip.scene.known_views).view
        return self.novelty(self._patches(clip, inputs), clip.scene, self.cached(self.accepted_in, clip.scene, view))


@lru_cache(8)
def _shrinking(old: int, new: int) -> np.ndarray:
    return area_weights(old, new).astype(np.float32)


def thumbnail_of(snapshot: View, pose: RigidTransform) -> np.ndarray:
    """A snapshot's `log_planes`, aligned to its view and shrunk to SIDE."""
    planes = warp(snapshot.planes, pose, snapshot.planes)
    rows, columns = (_shrinking(side, 2 * round(side * SIDE / 2 / min(planes.shape[1:]))) for side in planes.shape[1:])
    return np.asarray(rows @ planes @ columns.T)


def _thumbnail_at(frames: AlignedFrames, scene: SceneModel, snapshot: int) -> np.ndarray:
    """One that shows no view is taken as it lies."""
    _, pose, correlation = frames.best_registration(snapshot, scene.known_views)
    return thumbnail_of(frames.picture(snapshot), pose if correlation > scene.min_correlation else RigidTransform())


def less_median(planes: np.ndarray) -> np.ndarray:
    """Each plane of a thumbnail, less its median. Sorting is several times as fast as `np.median`."""
    ranked = np.sort(planes.reshape(len(planes), -1))
    middle = ranked.shape[1] // 2
    return np.asarray(planes - (ranked[:, middle - 1] + ranked[:, middle])[:, None, None] / 2)


def patches_of(planes: np.ndarray) -> np.ndarray:
    """(y, x, 32) of uint8 from signed planes (3, y, x): 16 values of the first, 4 of each other, and padding."""
    values = np.concatenate([planes[0], block_mean(planes[1:]), [0]], axis=None, dtype=planes.dtype)
    return (values + 128.5).clip(0, 255).astype(np.uint8).take(_patch_layout(*planes.shape[1:]))


@lru_cache(8)
def _patch_layout(height: int, width: int) -> np.ndarray:
    """Where each of a patch's values lies among those of the first plane, of the others at half size, and a zero."""
    first, others = np.split(np.arange(height * width * 3 // 2), [height * width])
    fine = sliding_window_view(first.reshape(height, width), (4, 4))[::2, ::2]
    coarse = sliding_window_view(others.reshape(2, height // 2, width // 2), (2, 2), axis=(1, 2))
    parts = [one.reshape(*fine.shape[:2], -1) for one in (fine, *coarse, np.full_like(fine[:, :, :2], -1))]
    return np.concatenate(parts, axis=-1)


@lru_cache(8)
def _place_of_sites(places: tuple[int, ...], sites: tuple[int, ...]) -> np.ndarray:
    """Each site's nearest place, as a flat index. The outermost places lie a pixel of the thumbnail inside its edge."""
    rows, columns = (
        np.clip((np.arange(new) + 0.5) * (old + 1) / new - 0.5, 0, old - 1).astype(np.intp)
        for old, new in zip(places, sites, strict=True)
    )
    return np.asarray(rows[:, None] * places[1] + columns)
