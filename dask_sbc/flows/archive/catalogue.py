"""A fitted reference as the archive's tasks read it: shortlisting its items for a query, and comparing with them."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from dask_sbc.cluster.runner import Job
from dask_sbc.composition.features.descriptor import informative_cells
from dask_sbc.composition.reference_index import ReferenceIndex
from dask_sbc.composition.shard import Segment, build_shard
from dask_sbc.engine.cache import remembered
from dask_sbc.engine.loading import model_of
from dask_sbc.errors import SbcError
from dask_sbc.flows.inputs import Sources
from dask_sbc.flows.references import fitted_reference
from dask_sbc.flows.worker_cache import WorkerStore, cached
from dask_sbc.media.source import Source
from dask_sbc.retrieval import similarity
from dask_sbc.retrieval.shortlist import SegmentIndex, frame_signatures, sample_keys
from dask_sbc.retrieval.similarity import QUICK, ChunkComparisons, ItemPose, PreparedItem
from dask_sbc.store.contents import ReferenceState
from dask_sbc.store.failures import has_gone
from dask_sbc.store.records import Item
from dask_sbc.store.reference import FittedReference, Reference
from dask_sbc.store.reference_arrays import ReferenceStore

_MAX_ITEM_CELLS = 2_000_000  # a long reference item is compared through its closest segments only
_SEGMENTS_PER_CANDIDATE = 8


class QueryChunk(NamedTuple):
    """A chunk of a query, ready to be compared. Its `signature` is a sample of its keys.

    If the reference is video and nothing moves in the chunk, it `is_still`: then one frame is `prepared`, and the
    `signature` is that frame's.
    """

    segment: Segment
    prepared: PreparedItem
    signature: np.ndarray
    is_still: bool


class Catalogue:
    """The segments of a reference, by number. `by_pose` lists those of each item's poses, in the order of time."""

    def __init__(self, state: ReferenceState) -> None:
        contents = state.read()
        self._state, self._store, self._placed = state, ReferenceStore(state.folder), list(contents.placed())
        self.settings, self.model = contents.settings, model_of(WorkerStore(state.folder), contents.model)
        self.segments = [placed.segment for placed in self._placed]
        self.by_pose: dict[ItemPose, list[int]] = {}
        for number, segment in enumerate(self.segments):
            if not segment.turn:
                self.by_pose.setdefault(ItemPose(segment.item, segment.mirrored), []).append(number)

    def read(self, number: int, steps: range = range(2**31)) -> Segment:
        """A segment with its cells, or its part within a range of its item's time steps."""
        segment = self.segments[number]
        start, stop = max(segment.start, steps.start), min(segment.stop, steps.stop)
        cells = self._store.read_cells(self._placed[number], start, stop)
        return Segment(segment.item, segment.mirrored, start, cells)

    def prepare_query(self, segment: Segment) -> QueryChunk:
        cells, model, descriptor, block = segment.cells, self.model, self.settings.descriptor, self.settings.block
        informative = informative_cells(descriptor, cells, model.encoder)
        if descriptor.temporal and informative.all() and not descriptor.changing(cells, model.encoder).all():
            frame = segment._replace(cells=cells[len(cells) // 2, None])
            signature = frame_signatures(frame.cells, model.encoder)[0]
            return QueryChunk(segment, similarity.prepare_still(frame, model, block), signature, True)
        prepared = similarity.prepare([segment], [informative], model, block, descriptor.overlap)
        return QueryChunk(segment, prepared, sample_keys(cells, informative, model.keys), False)

    def shortlist(self, query: QueryChunk, length: int, skipped: Sequence[int]) -> list[int]:
        """The numbers of at most `length` items that are not `skipped`, the closest to the query first."""
        if query.is_still:  # the stored keys describe motion, and say nothing of how a frame looks
            numbers = self._by_closeness(query, np.arange(len(self.segments)))
        else:
            count = (length + len(skipped)) * len(self._poses(0)) * _SEGMENTS_PER_CANDIDATE
            numbers = self._segment_index().closest(query.signature, count)
        items = dict.fromkeys(self.segments[number].item for number in numbers)
        return [item for item in items if item not in skipped][:length]

    def compare(self, query: QueryChunk, items: Sequence[int], kept: float = 1) -> ChunkComparisons:
        """Compose the query from each of the items, and the reverse. Those that share no region with it are left out.

        A quick composition chooses each item's pose, and the fraction of the items that is `kept` for a thorough one.
        """

        @cache
        def quick_bits(pose: ItemPose) -> float:
            return similarity.saving(query.prepared, self._prepare_source(pose, query), self.model, QUICK).bits

        poses = [max(poses, key=quick_bits) if len(poses) > 1 else poses[0] for poses in map(self._poses, items)]
        if (count := math.ceil(kept * len(poses))) < len(poses):
            poses = sorted(poses, key=quick_bits, reverse=True)[:count]
        sources, shape = (self._prepare_source(pose, query) for pose in poses), query.segment.cells.shape[:3]
        comparisons = (similarity.compare(query.prepared, source_item, self.model, shape) for source_item in sources)
        return ChunkComparisons(query.segment.start, query.prepared.cells, query.is_still, [*filter(None, comparisons)])

    def index_of_pose(self, pose: ItemPose, query: QueryChunk) -> ReferenceIndex:
        """An index of the pose's segments that are closest to the query, background included."""
        model, numbers, last = self.model, self._closest_segments(pose, query), self.segments[self.by_pose[pose][-1]]
        shard = cached(
            (self._state, "shard", numbers), lambda: build_shard(list(map(self.read, numbers)), model.null, model.keys)
        )
        shapes = np.array([(last.stop, *last.shape[1:])] * len(self._poses(pose.item)))
        return ReferenceIndex(self.settings.descriptor, model, (shapes, 1), 1, lambda _: shard)

    def _poses(self, item: int) -> list[ItemPose]:
        return [pose for pose in (ItemPose(item, False), ItemPose(item, True)) if pose in self.by_pose]

    def _prepare_source(self, pose: ItemPose, query: QueryChunk) -> PreparedItem:
        """The part of an item that a query is compared with: its closest segments, or for a still its closest frame."""
        model, descriptor, block = self.model, self.settings.descriptor, self.settings.block
        if query.is_still:
            number = int(self._by_closeness(query, np.array(self.by_pose[pose]))[0])
            step = self.segments[number].start + int(self._frame_distances(query, number).argmin())
            return similarity.prepare_still(self.read(number, range(step, step + 1)), model, block)
        numbers = self._closest_segments(pose, query)

        def load() -> PreparedItem:
            segments = list(map(self.read, numbers))
            # Only changing cells count, even if there are none: a frozen clip's background would beat any true match.
            masks = [descriptor.changing(one.cells, model.encoder) | (not descriptor.temporal) for one in segments]
            return similarity.prepare(segments, masks, model, block, descriptor.overlap)

        return cached((self._state, "prepared", numbers), load)

    def _closest_segments(self, pose: ItemPose, query: QueryChunk) -> tuple[int, ...]:
        numbers = np.array(self.by_pose[pose])
        if len(numbers) > (count := max(1, _MAX_ITEM_CELLS // math.prod(self.segments[numbers[-1]].shape))):
            numbers = np.sort(self._by_closeness(query, numbers)[:count])
        return tuple(numbers.tolist())

    def _by_closeness(self, query: QueryChunk, numbers: np.ndarray) -> np.ndarray:
        if not query.is_still:
            return self._segment_index().by_closeness(query.signature, numbers)
        return numbers[np.argsort([self._frame_distances(query, n).min() for n in numbers.tolist()], kind="stable")]

    def _frame_distances(self, query: QueryChunk, number: int) -> np.ndarray:
        signatures = cached(
            (self._state, "signatures", number), lambda: frame_signatures(self.read(number).cells, self.model.encoder)
        )
        return np.asarray(np.square(signatures.astype(np.float32) - query.signature).sum(axis=1))

    @remembered
    def _segment_index(self) -> SegmentIndex:
        store, shards = self._store, [placed.shard for placed in self._placed]
        rows = [row for _, run in groupby(shards) for row, _ in enumerate(run)]

        def samples_of(shard: str) -> np.ndarray:
            return cached((store.folder, shard, "samples"), lambda: store.load("shards", shard, "samples")[0])

        return SegmentIndex(len(shards), lambda number: samples_of(shards[number])[rows[number]])


@remembered
def catalogue_of(state: ReferenceState) -> Catalogue:
    """The catalogue that this worker keeps between tasks."""
    return Catalogue(state)


def own_numbers(items: Iterable[Item]) -> Callable[[Item], list[int]]:
    """A function that finds a query's own file among the items, for --skip-self. It may have been moved since."""

    def identity(source: Source) -> Hashable:
        return (source.name, source.revision) if source.kind == "memory" else source.url

    urls = defaultdict[Hashable, dict[int, str]](dict)
    for number, item in enumerate(items):
        urls[identity(item.source)][number] = urls[item.digest][number] = item.source.url

    def find(query: Item) -> list[int]:
        equal = (pair for digest in query.digests for pair in urls[digest].items())
        namesakes_first = sorted(equal, key=lambda pair: not pair[1].endswith(f"/{query.name}"))
        return [*urls[identity(query.source)]] or [number for number, url in namesakes_first if has_gone(url)][:1]

    return find


def lone_reference(sources: Reference | Sources) -> Reference | Sources:
    """Unpack a list of one, which may be a fitted reference. Raises if a longer list names one."""
    if not isinstance(sources, list | tuple):
        return sources
    if len(sources) == 1:
        return lone_reference(sources[0])
    for source in sources:
        if isinstance(source, Reference | str | os.PathLike) and (fitted := fitted_reference(source)):
            advice = "give it alone, or name its files in its place"
            raise SbcError(f"{fitted.state.folder}: is a fitted reference, and cannot join other sources; {advice}")
    return sources


def report_unread(job: Job, reference: FittedReference) -> dict[str, str]:
    """Count the sources that the fit had to leave out as failures of the run, and return the cause for each."""
    unread = reference.manifest.failed | dict.fromkeys(reference.manifest.unsettled, "is still being written")
    for cause in unread.values():
        job.run.fail(cause)
    return unread


def state_record(state: ReferenceState) -> dict[str, str]:
    """How a run's record names the reference that was searched."""
    return {"reference": state.folder.url, "state": state.key}
