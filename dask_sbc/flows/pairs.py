"""The tasks of `rank`: shortlist the reference for a passage of a query, and compose it with single items."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.descriptors import telling_cells
from dask_sbc.composition.library import Library
from dask_sbc.composition.shard import Segment
from dask_sbc.composition.shortlist import SegmentIndex, sample_keys
from dask_sbc.composition.similarity import Saving, compose_windows, saving, small_library
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.layout import Passage
from dask_sbc.flows.worker_cache import cached, library_of, once_for_all_threads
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
    telling: np.ndarray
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


def describe(passage: Passage, state: State) -> Described | SbcError:
    library = library_of(state)
    if isinstance(cells := attempt(passage.cells, library.model.encoder), SbcError):
        return cells
    telling = telling_cells(library.descriptor, cells, library.model.encoder)
    sample = sample_keys(cells, telling, library.model.keys)
    return Described(Segment(0, False, passage.start, cells), telling, sample, passage.settings.block)


def shortlist(query: Described | SbcError, state: State, length: int) -> list[int]:
    """The numbers of the most promising items."""
    if isinstance(query, SbcError):
        return []
    catalogue = _catalogue(state)
    segments = catalogue.segments.closest(query.sample, length * len(catalogue.poses(0)) * _VOTED_PER_PLACE)
    items = (catalogue.placed[segment].stretch.item for segment in segments)
    return list(dict.fromkeys(items))[:length]


def compare(query: Described | SbcError, items: Sequence[int], share: slice, state: State) -> list[Likeness]:
    """Compose both ways with a share of the items, each in the pose that composes the query best."""
    if isinstance(query, SbcError) or not items[share]:
        return []
    whole = library_of(state)
    from_query = small_library([query.segment], whole)
    found = []
    for item in items[share]:
        libraries = {pose: _library_of_pose(pose, query, state) for pose in _catalogue(state).poses(item)}
        forward = {pose: saving(one, query.segment, query.telling, query.block) for pose, one in libraries.items()}
        pose = max(forward, key=lambda pose: forward[pose].bits)
        backward = [
            saving(
                from_query, segment, telling_cells(whole.descriptor, segment.cells, whole.model.encoder), query.block
            )
            for segment in libraries[pose].shard(0).volumes()
        ]
        found.append(Likeness(pose, forward[pose], max(backward, key=lambda one: one.bits / one.cells)))
    return found


def bound(query: Described | SbcError, poses: Sequence[Pose], state: State) -> list[Bounds]:
    """Compose the whole passage, background and all, from each of the items."""
    if isinstance(query, SbcError):
        return []
    found = []
    for pose in poses:
        windows = compose_windows(_library_of_pose(pose, query, state), query.segment, query.block)
        lowers, uppers = zip(*((window.lower, window.upper) for window in windows), strict=True)
        found.append(Bounds(pose, math.fsum(lowers), math.fsum(uppers)))
    return found


@once_for_all_threads
def _catalogue(state: State) -> _Catalogue:
    contents = state.read()
    placed = list(contents.placed())
    by_pose: dict[Pose, list[int]] = {}
    for number, one in enumerate(placed):
        by_pose.setdefault(Pose(*one.stretch[:2]), []).append(number)
    rows = [row for shard in contents.shards for row in range(len(shard.segments))]

    def samples_of(shard: str) -> np.ndarray:
        return cached((state.folder, shard, "samples"), lambda: load_samples(state.folder, shard))

    batches = (samples_of(shard.key) for shard in contents.shards)
    index = SegmentIndex.of(batches, len(placed), lambda number: samples_of(placed[number].shard)[rows[number]])
    return _Catalogue(placed, by_pose, index)


def _library_of_pose(pose: Pose, query: Described, state: State) -> Library:
    catalogue, whole = _catalogue(state), library_of(state)
    numbers = np.array(catalogue.by_pose[pose])
    last = catalogue.placed[numbers[-1]].stretch
    if len(numbers) > (count := max(1, _PAIR_CELLS // math.prod(last.shape))):
        numbers = np.sort(catalogue.segments.in_order(query.sample, numbers)[:count])

    def load() -> Library:
        segments = []
        for placed in (catalogue.placed[number] for number in numbers):
            start, stop = placed.stretch.start, placed.stretch.stop
            segments.append(Segment(*pose, start, read_cells(state.folder, placed, start, stop)))
        shapes = [(last.stop, *last.shape[1:])] * len(catalogue.poses(pose.item))
        return small_library(segments, whole, np.array(shapes))

    return cached((state, *numbers.tolist()), load, lambda library: library.shard(0).nbytes)
