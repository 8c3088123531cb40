"""The tasks of `rank`: shortlist the reference for a passage of a query, and compose it with single items."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.descriptor import informative_cells
from dask_sbc.composition.reference_index import ReferenceIndex
from dask_sbc.composition.shard import Segment
from dask_sbc.engine.grid import Chunk
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.reference.worker_cache import cached, index_of, remembered
from dask_sbc.retrieval.shortlist import SegmentIndex, sample_keys
from dask_sbc.retrieval.similarity import Saving, compose_windows, index_of_segments, saving
from dask_sbc.store.contents import Placed, State
from dask_sbc.store.shards import load_samples, read_cells

_PAIR_CELLS = 2_000_000
"""How much of a long reference item one pair uses: its closest segments, up to this many cells."""
_VOTED_PER_PLACE = 8


class Pose(NamedTuple):
    """A reference item, or its mirror image. A pair uses one, or two left hands would make a two-handed wave."""

    item: int
    mirrored: bool


class Described(NamedTuple):
    """A passage's cells, which of them tell what it shows, and a sample of their keys."""

    segment: Segment
    informative: np.ndarray
    sample: np.ndarray
    block: tuple[int, int, int]


class Likeness(NamedTuple):
    pose: Pose
    forward: Saving
    backward: Saving


class Bounds(NamedTuple):
    pose: Pose
    lower: float
    upper: float


class _Catalogue(NamedTuple):
    placed: list[Placed]
    by_pose: dict[Pose, list[int]]
    segments: SegmentIndex

    def poses(self, item: int) -> list[Pose]:
        return [pose for pose in (Pose(item, False), Pose(item, True)) if pose in self.by_pose]


def describe(chunk: Chunk, state: State) -> Described | SbcError:
    index = index_of(state)
    if isinstance(cells := attempt(chunk.cells, index.model.encoder), SbcError):
        return cells
    informative = informative_cells(index.descriptor, cells, index.model.encoder)
    sample = sample_keys(cells, informative, index.model.keys)
    return Described(Segment(0, False, chunk.start, cells), informative, sample, chunk.settings.block)


def shortlist(query: Described | SbcError, state: State, length: int) -> list[int]:
    """The numbers of the most promising items."""
    if isinstance(query, SbcError):
        return []
    catalogue = _catalogue(state)
    segments = catalogue.segments.closest(query.sample, length * len(catalogue.poses(0)) * _VOTED_PER_PLACE)
    items = (catalogue.placed[segment].segment.item for segment in segments)
    return list(dict.fromkeys(items))[:length]


def compare(query: Described | SbcError, items: Sequence[int], share: slice, state: State) -> list[Likeness]:
    """Compose both ways with a share of the items, each in the pose that composes the query best."""
    if isinstance(query, SbcError) or not items[share]:
        return []
    whole = index_of(state)
    from_query = index_of_segments([query.segment], whole)
    found = []
    for item in items[share]:
        indexes = {pose: _index_of_pose(pose, query, state) for pose in _catalogue(state).poses(item)}
        forward = {pose: saving(one, query.segment, query.informative, query.block) for pose, one in indexes.items()}
        pose = max(forward, key=lambda pose: forward[pose].bits)
        backward = [
            saving(
                from_query,
                segment,
                informative_cells(whole.descriptor, segment.cells, whole.model.encoder),
                query.block,
            )
            for segment in indexes[pose].shard(0).volumes()
        ]
        found.append(Likeness(pose, forward[pose], max(backward, key=lambda one: one.bits / one.cells)))
    return found


def bound(query: Described | SbcError, poses: Sequence[Pose], state: State) -> list[Bounds]:
    """Compose the whole passage, background and all, from each of the items."""
    if isinstance(query, SbcError):
        return []
    found = []
    for pose in poses:
        windows = compose_windows(_index_of_pose(pose, query, state), query.segment, query.block)
        lowers, uppers = zip(*((window.lower, window.upper) for window in windows), strict=True)
        found.append(Bounds(pose, math.fsum(lowers), math.fsum(uppers)))
    return found


@remembered
def _catalogue(state: State) -> _Catalogue:
    contents = state.read()
    placed = list(contents.placed())
    by_pose: dict[Pose, list[int]] = {}
    for number, one in enumerate(placed):
        by_pose.setdefault(Pose(*one.segment[:2]), []).append(number)
    rows = [row for shard in contents.shards for row in range(len(shard.segments))]

    def samples_of(shard: str) -> np.ndarray:
        return cached((state.folder, shard, "samples"), lambda: load_samples(state.folder, shard))

    batches = (samples_of(shard.key) for shard in contents.shards)
    index = SegmentIndex.of(batches, len(placed), lambda number: samples_of(placed[number].shard)[rows[number]])
    return _Catalogue(placed, by_pose, index)


def _index_of_pose(pose: Pose, query: Described, state: State) -> ReferenceIndex:
    catalogue, whole = _catalogue(state), index_of(state)
    numbers = np.array(catalogue.by_pose[pose])
    last = catalogue.placed[numbers[-1]].segment
    if len(numbers) > (count := max(1, _PAIR_CELLS // math.prod(last.shape))):
        numbers = np.sort(catalogue.segments.in_order(query.sample, numbers)[:count])

    def load() -> ReferenceIndex:
        segments = []
        for placed in (catalogue.placed[number] for number in numbers):
            start, stop = placed.segment.start, placed.segment.stop
            segments.append(Segment(*pose, start, read_cells(state.folder, placed, start, stop)))
        shapes = [(last.stop, *last.shape[1:])] * len(catalogue.poses(pose.item))
        return index_of_segments(segments, whole, np.array(shapes))

    return cached((state, *numbers.tolist()), load, lambda index: index.shard(0).nbytes)
