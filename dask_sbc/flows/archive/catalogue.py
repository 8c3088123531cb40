"""A reference's segments as a worker sees them: which belong to an item, and which resemble a query."""

import math
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.shard import Segment
from dask_sbc.flows.reference.worker_cache import cached, index_of, remembered
from dask_sbc.retrieval import stills
from dask_sbc.retrieval.shortlist import SegmentIndex
from dask_sbc.store.layout import Placed
from dask_sbc.store.records import Settings
from dask_sbc.store.shards import load_samples, read_cells
from dask_sbc.store.state import State

_PAIR_CELLS = 2_000_000
"""A long reference item is compared through its closest segments only, up to this many cells."""
_VOTED_PER_PLACE = 8


class Pose(NamedTuple):
    """A reference item, or its mirror image.

    A comparison uses only one of them. With both, a one-handed wave would compose a two-handed one.
    """

    item: int
    mirrored: bool


class Sketch(NamedTuple):
    """What a query is looked up by: a sample of its keys, or if it is a still among videos, its thumbnail."""

    values: np.ndarray
    is_still: bool


class Catalogue(NamedTuple):
    """All segments of the reference, their numbers for each pose, and the index that shortlists them."""

    state: State
    settings: Settings
    placed: list[Placed]
    by_pose: dict[Pose, list[int]]
    segments: SegmentIndex

    def poses(self, item: int) -> list[Pose]:
        return [pose for pose in (Pose(item, False), Pose(item, True)) if pose in self.by_pose]

    def closest_items(self, sketch: Sketch, count: int) -> list[int]:
        """The numbers of at most `count` items, the closest first."""
        if sketch.is_still:  # the stored samples are of what moves, and say nothing of how a frame looks
            segments = self._in_order(sketch, np.arange(len(self.placed)))
        else:
            segments = self.segments.closest(sketch.values, count * len(self.poses(0)) * _VOTED_PER_PLACE)
        return list(dict.fromkeys(self.placed[segment].segment.item for segment in segments))[:count]

    def closest_segments(self, pose: Pose, sketch: Sketch) -> tuple[int, ...]:
        """The numbers of the segments that stand for a pose, in the order of time."""
        numbers = np.array(self.by_pose[pose])
        if len(numbers) > (count := max(1, _PAIR_CELLS // math.prod(self.placed[numbers[-1]].segment.shape))):
            numbers = np.sort(self._in_order(sketch, numbers)[:count])
        return tuple(numbers.tolist())

    def closest_frame(self, pose: Pose, sketch: Sketch) -> Segment:
        """The one time step of a pose that looks most like a still."""
        number = int(self._in_order(sketch, np.array(self.by_pose[pose]))[0])
        step = self.placed[number].segment.start + int(self._distances(sketch, number).argmin())
        return Segment(*pose, step, read_cells(self.state.folder, self.placed[number], step, step + 1))

    def read(self, numbers: Sequence[int]) -> list[Segment]:
        """These segments, with their cells."""
        placed = [self.placed[number] for number in numbers]
        cells = [read_cells(self.state.folder, one, one.segment.start, one.segment.stop) for one in placed]
        return [Segment(*one.segment[:3], its) for one, its in zip(placed, cells, strict=True)]

    def _in_order(self, sketch: Sketch, numbers: np.ndarray) -> np.ndarray:
        if not sketch.is_still:
            return self.segments.in_order(sketch.values, numbers)
        nearest = [self._distances(sketch, number).min() for number in numbers.tolist()]
        return numbers[np.argsort(nearest, kind="stable")]

    def _distances(self, sketch: Sketch, number: int) -> np.ndarray:
        def load() -> np.ndarray:
            return stills.thumbnails(self.read([number])[0].cells, index_of(self.state).model.encoder)

        return stills.distances(sketch.values, cached((self.state, "thumbnails", number), load))


@remembered
def catalogue_of(state: State) -> Catalogue:
    contents = state.read()
    placed = list(contents.placed())
    by_pose: dict[Pose, list[int]] = {}
    for number, one in enumerate(placed):
        if not one.segment.turn:
            by_pose.setdefault(Pose(*one.segment[:2]), []).append(number)
    rows = [row for _, alike in groupby(placed, attrgetter("shard")) for row, _ in enumerate(alike)]

    def samples_of(shard: str) -> np.ndarray:
        return cached((state.folder, shard, "samples"), lambda: load_samples(state.folder, shard))

    batches = (samples_of(shard.key) for shard in contents.shards)
    index = SegmentIndex.of(batches, len(placed), lambda number: samples_of(placed[number].shard)[rows[number]])
    return Catalogue(state, contents.settings, placed, by_pose, index)
