"""The tasks of `rank`: shortlist reference items for a chunk of a query, and compose the chunk with each."""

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
"""A long reference item is compared through its closest segments only, up to this many cells."""
_VOTED_PER_PLACE = 8


class Pose(NamedTuple):
    """A reference item, or its mirror image.

    A comparison uses only one of them. With both, a one-handed wave would compose a two-handed one.
    """

    item: int
    mirrored: bool


class DescribedChunk(NamedTuple):
    """A chunk's cells, which of them are informative, a sample of their keys, and the search's block size."""

    segment: Segment
    informative: np.ndarray
    sample: np.ndarray
    block: tuple[int, int, int]


class Comparison(NamedTuple):
    """The bits saved by composing a chunk from a reference item (`forward`), and the item from the chunk."""

    pose: Pose
    forward: Saving
    backward: Saving


class Bounds(NamedTuple):
    """The bounds of GES in bits, for a chunk composed from one reference item."""

    pose: Pose
    lower: float
    upper: float


class _Catalogue(NamedTuple):
    """All segments of the reference, their numbers for each pose, and the index that shortlists them."""

    placed: list[Placed]
    by_pose: dict[Pose, list[int]]
    segments: SegmentIndex

    def poses(self, item: int) -> list[Pose]:
        return [pose for pose in (Pose(item, False), Pose(item, True)) if pose in self.by_pose]


def describe(chunk: Chunk, state: State) -> DescribedChunk | SbcError:
    """Compute a chunk's descriptors, or return the error if its source cannot be read."""
    index = index_of(state)
    if isinstance(cells := attempt(chunk.cells, index.model.encoder), SbcError):
        return cells
    informative = informative_cells(index.descriptor, cells, index.model.encoder)
    sample = sample_keys(cells, informative, index.model.keys)
    return DescribedChunk(Segment(0, False, chunk.start, cells), informative, sample, chunk.settings.block)


def shortlist(query: DescribedChunk | SbcError, state: State, length: int) -> list[int]:
    """The numbers of at most `length` reference items, those closest to the chunk first."""
    if isinstance(query, SbcError):
        return []
    catalogue = _catalogue(state)
    segments = catalogue.segments.closest(query.sample, length * len(catalogue.poses(0)) * _VOTED_PER_PLACE)
    items = (catalogue.placed[segment].segment.item for segment in segments)
    return list(dict.fromkeys(items))[:length]


def compare(query: DescribedChunk | SbcError, items: Sequence[int], share: slice, state: State) -> list[Comparison]:
    """Compose the chunk from each of `items[share]` and back, in the pose that composes the chunk best."""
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
        found.append(Comparison(pose, forward[pose], max(backward, key=lambda one: one.bits / one.cells)))
    return found


def bound(query: DescribedChunk | SbcError, poses: Sequence[Pose], state: State) -> list[Bounds]:
    """The bounds of GES for the whole chunk, background included, composed from each pose in turn."""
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
        if not one.segment.turn:
            by_pose.setdefault(Pose(*one.segment[:2]), []).append(number)
    rows = [row for shard in contents.shards for row in range(len(shard.segments))]

    def samples_of(shard: str) -> np.ndarray:
        return cached((state.folder, shard, "samples"), lambda: load_samples(state.folder, shard))

    batches = (samples_of(shard.key) for shard in contents.shards)
    index = SegmentIndex.of(batches, len(placed), lambda number: samples_of(placed[number].shard)[rows[number]])
    return _Catalogue(placed, by_pose, index)


def _index_of_pose(pose: Pose, query: DescribedChunk, state: State) -> ReferenceIndex:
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
