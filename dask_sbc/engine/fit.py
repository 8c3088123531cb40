"""Fitting a reference: learning its model, indexing its items in shards, observing them, and calibrating."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from dask_sbc.batching import batched_by_weight
from dask_sbc.composition.features.descriptor import informative_cells
from dask_sbc.composition.learning import learn_model, sample_windows
from dask_sbc.composition.shard import Segment, build_shard, cell_bytes
from dask_sbc.config import setting
from dask_sbc.detection.observation import Observation
from dask_sbc.engine.channel_fit import calibrate
from dask_sbc.engine.executor import Call, Executor
from dask_sbc.engine.grid import CellGrid, Chunk
from dask_sbc.engine.loading import model_of, network_of
from dask_sbc.engine.sources import ProbedSource
from dask_sbc.errors import SbcError
from dask_sbc.retrieval.shortlist import sample_keys
from dask_sbc.store.contents import Contents, ObservationRecord, SegmentRecord, ShardRecord
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Settings
from dask_sbc.store.reference import ReferenceManifest
from dask_sbc.store.reference_arrays import DONE, OBSERVATION_ROWS, ReferenceStore

_DESCRIBED_CELLS, _OBSERVED_STEPS = 100_000, 256  # in one task
_SEGMENT_STEPS = 256
_MAX_SEGMENTS = 4096  # index entries are uint16, and every search copies the table
_ABSORBS = 4  # times its own size: few shards are then left part full, and no cell is indexed again often


class Unreadable(SbcError):
    """An item whose header could be read cannot be decoded."""


def fit_reference(
    items: Sequence[ProbedSource],
    settings: Settings,
    executor: Executor,
    store: ReferenceStore,
    *,
    rate: float | None = None,
    manifest: ReferenceManifest | None = None,
    base: Contents | None = None,
    shard_bytes: int | None = None,
) -> tuple[Contents, ReferenceManifest]:
    """Fit a reference into a store. What an interrupted fit has stored is kept.

    Parameters
    ----------
    rate
        The false-alarm rate to calibrate for. Without one, nothing is held out and there is no threshold.
    manifest
        That of the store so far, which is not changed.
    base
        The state that the items are appended to.
    shard_bytes
        By default the setting.

    Returns
    -------
    contents, manifest
        The new state, which is stored, and the manifest that names it, which the caller commits.
    """
    indexer = _Indexer(executor, store, setting("shard-bytes", shard_bytes))
    contents = indexer.extend(base, [CellGrid(one, settings) for one in items])
    if settings.network:  # the same items as the network describes them, in a state of their own
        grids = [CellGrid(one, settings.pretrained, partial(network_of, store, settings.network)) for one in items]
        described = indexer.extend(store.read_state(base.pretrained) if base and base.pretrained else None, grids)
        store.write_state(described.new_key(), described)
        contents = msgspec.structs.replace(contents, pretrained=described.new_key())
    key, manifest = contents.new_key(), msgspec.structs.replace(manifest or ReferenceManifest())
    store.write_state(key, contents)  # even under the same key, since sources may have moved
    if rate is not None and key != manifest.state:
        calibrate(executor, store, key, contents, manifest, len(base.items) if base else 0, rate)
    manifest.state = key
    return contents, manifest


def identity(grid: CellGrid) -> tuple[object, ...]:
    """All that decides an item's cells, beside the model."""
    source = grid.probed.source
    return source.name, source.revision, source.hints, grid.probed.digest


def _segment_edges(grid: CellGrid, capacity: int) -> list[int]:
    """The time steps at which an item is cut into segments, for shards of so many cells."""
    steps, *frame = grid.shape
    count = math.ceil(steps / max(1, min(_SEGMENT_STEPS, capacity // math.prod(frame))))
    return [steps * part // count for part in range(count + 1)]


class _ShardPlan(NamedTuple):
    """`absorbed` are the keys of earlier shards, whose cells come before those of the chunks."""

    record: ShardRecord
    chunks: list[Chunk]
    absorbed: Sequence[str] = ()


class _Indexer(NamedTuple):
    executor: Executor
    store: ReferenceStore
    shard_bytes: int

    def extend(self, base: Contents | None, grids: Sequence[CellGrid]) -> Contents:
        """Store the shards and observations of further items, and the model if they are the first."""
        settings = grids[0].settings
        base = base or Contents(settings, self._learn(grids))
        shards, observations = self._index(base, grids), self._observe(grids) if settings.is_observed else ()
        return base.extended([grid.probed.item(settings.fps) for grid in grids], shards, observations)

    def _learn(self, grids: Sequence[CellGrid]) -> str:
        settings, windows = grids[0].settings, sample_windows([grid.shape for grid in grids])
        key = key_of(settings, [(identity(grids[item]), start, stop) for item, start, stop in windows])
        if not self.store.has(f"models/{key}"):
            features = self._described([grids[item].chunk(start, stop) for item, start, stop in windows], None)
            learn = Call("learn", partial(_learn_model, self.store, key, settings), inputs=features)
            deque(self.executor.run("Learning the model", 1, [learn]), maxlen=0)
        return key

    def _index(self, base: Contents, grids: Sequence[CellGrid]) -> list[ShardRecord]:
        records, settings = [], base.settings
        capacity = int(self.shard_bytes // cell_bytes(settings.descriptor.dimensions))

        def calls() -> Iterator[Call]:
            for record, chunks, absorbed in _plan_shards(base, grids, capacity):
                records.append(record)
                if self.store.has(f"shards/{record.key}"):
                    self.executor.skip(sum(map(_cells, chunks)))
                else:
                    build = partial(_build_shard, self.store, base.model, settings, record, absorbed)
                    yield Call("index", build, sum(map(_cells, chunks)), self._described(chunks, base.model))

        deque(self.executor.run("Indexing", sum(map(_cells, grids)) * len(settings.poses), calls()), maxlen=0)
        return records

    def _described(self, chunks: Sequence[Chunk], model: str | None) -> list[Call]:
        batches = batched_by_weight(chunks, _cells, _DESCRIBED_CELLS)
        return [Call("describe", partial(_describe, self.store, model, batch)) for batch in batches]

    def _observe(self, grids: Sequence[CellGrid]) -> list[ObservationRecord]:
        records = [ObservationRecord(key_of(g.settings, identity(g)), g.schedule.frames, g.cuts) for g in grids]

        def parts() -> Iterator[tuple[Chunk, str, Observation]]:
            for grid, record in zip(grids, records, strict=True):
                whole = self.store.observation(record, grid.probed.probe.size, grid.settings)
                chunk_steps = OBSERVATION_ROWS * grid.schedule.snapshot_steps
                length = chunk_steps * -(-_OBSERVED_STEPS // chunk_steps)
                for start in range(0, grid.shape[0], length):
                    yield grid.chunk_to_observe(start, min(start + length, grid.shape[0])), record.key, whole

        calls = (
            Call("observe", partial(_observe, self.store, batch), sum(chunk.steps for chunk, *_ in batch))
            for batch in batched_by_weight(parts(), lambda part: part[0].steps, _OBSERVED_STEPS)
        )
        deque(self.executor.run("Observing", sum(grid.shape[0] for grid in grids), calls), maxlen=0)
        return records


def _cells(part: Chunk | CellGrid) -> int:
    return math.prod(part.shape)


def _plan_shards(base: Contents, grids: Sequence[CellGrid], capacity: int) -> Iterator[_ShardPlan]:
    first = len(base.items)

    def segments() -> Iterator[SegmentRecord]:
        for number, grid in enumerate(grids, first):
            for start, stop in pairwise(_segment_edges(grid, capacity)):
                for mirrored, turn in grid.settings.poses:
                    yield SegmentRecord(number, mirrored, start, (stop - start, *grid.shape[1:]), turn)

    for number, batch in enumerate(batched_by_weight(segments(), lambda one: _weight([one], capacity), capacity)):
        owners = [grids[segment.item - first] for segment in batch]
        record = ShardRecord(key_of(base.model, batch, [identity(grid) for grid in owners]), batch)
        chunks = [
            grid.chunk(one.start, one.stop, one.mirrored, one.turn) for grid, one in zip(owners, batch, strict=True)
        ]
        earlier = () if number else map(base.record_of, reversed(base.shards))
        yield _absorbing(_ShardPlan(record, chunks), earlier, capacity)


def _absorbing(plan: _ShardPlan, latest_first: Iterable[ShardRecord], capacity: int) -> _ShardPlan:
    """Take in the last shards while they are small. A block uses few shards, so many small ones would go unused."""
    for last in latest_first:
        ours, theirs = _weight(plan.record.segments, capacity), _weight(last.segments, capacity)
        if theirs > _ABSORBS * ours or ours + theirs > capacity:
            break
        record = ShardRecord(key_of(last.key, plan.record.key), last.segments + plan.record.segments)
        plan = _ShardPlan(record, plan.chunks, [last.key, *plan.absorbed])
    return plan


def _weight(segments: Sequence[SegmentRecord], capacity: int) -> float:
    return sum(max(segment.cells, capacity / _MAX_SEGMENTS) for segment in segments)


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except SbcError as error:
        raise Unreadable(str(error)) from None


def _describe(store: ReferenceStore, model: str | None, chunks: Sequence[Chunk]) -> list[np.ndarray]:
    """Descriptors, or without a model the features."""
    encoder = None if model is None else model_of(store, model).encoder
    with _decoding():
        return [np.stack(list(one.features())) if encoder is None else one.cells(encoder) for one in chunks]


def _learn_model(store: ReferenceStore, key: str, settings: Settings, batches: Sequence[list[np.ndarray]]) -> None:
    store.save_model(key, learn_model([piece for batch in batches for piece in batch], settings.descriptor))


def _build_shard(
    store: ReferenceStore,
    model_key: str,
    settings: Settings,
    record: ShardRecord,
    absorbed: Sequence[str],
    batches: Sequence[list[np.ndarray]],
) -> None:
    volumes = [segment.cells for key in absorbed for segment in store.load_shard(key).volumes()]
    volumes += [cells for batch in batches for cells in batch]
    model, descriptor = model_of(store, model_key), settings.descriptor
    samples = [sample_keys(cells, informative_cells(descriptor, cells, model.encoder), model.keys) for cells in volumes]
    segments = [Segment(s.item, s.mirrored, s.start, v, s.turn) for s, v in zip(record.segments, volumes, strict=True)]
    store.save_shard(record.key, build_shard(segments, model.null, model.keys), np.stack(samples))


def _observe(store: ReferenceStore, parts: Sequence[tuple[Chunk, str, Observation]]) -> None:
    for chunk, key, whole in parts:
        if not store.has(f"observations/{key}", f"{chunk.start}.{DONE}"):
            with _decoding():
                part = chunk.observe().observation
            store.save_observation(key, whole, part)
