"""Fitting a reference: learning its model and its channels, indexing its items in shards, and calibrating."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from dask_sbc.batching import batched_by_weight
from dask_sbc.composition.features.descriptor import informative_cells
from dask_sbc.composition.learning import Moments, learn_model, sample_windows
from dask_sbc.composition.shard import Segment, build_shard, cell_bytes
from dask_sbc.config import setting
from dask_sbc.detection.channels import channels_by_name
from dask_sbc.detection.folds import moment
from dask_sbc.detection.schedule import PERIOD_STEPS
from dask_sbc.engine.camera_fit import CameraFit
from dask_sbc.engine.channel_fit import calibrate
from dask_sbc.engine.executor import Call, Executor
from dask_sbc.engine.grid import CellGrid, Chunk, decoding
from dask_sbc.engine.loading import model_of, network_of
from dask_sbc.engine.sources import ProbedSource
from dask_sbc.engine.stored_footage import StoredChunk, StoredFootage, decode_once, decoded_bytes
from dask_sbc.retrieval.shortlist import sample_keys
from dask_sbc.store.contents import Contents, SegmentRecord, ShardRecord
from dask_sbc.store.formatting import name_without_suffix
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Settings
from dask_sbc.store.reference import ReferenceManifest
from dask_sbc.store.reference_arrays import ReferenceStore

_DESCRIBED_CELLS = 100_000  # in one task
_SEGMENT_STEPS, _CHOSEN_STEPS = 256, 64
_MAX_SEGMENTS = 4096  # index entries are uint16, and every search copies the table
_ABSORBS = 4  # times its own size: few shards are then left part full, and no cell is indexed again often
DEFAULT_MAX_SIZE = 10**9
_COVERED, _LEAST_NOVELTY = 0.5, 0.1
"""Of long footage the composition keeps what adds this share of the new exemplars, each piece so many for a place."""
_Piece = tuple[int, int, int]
"""The number of an item, and the time steps from a start to a stop."""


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
    days: Sequence[int] | None = None,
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
    days
        For unsorted footage that a camera is to go on learning from, the day of each item, as an ordinal.

    Returns
    -------
    contents, manifest
        The new state, which is stored, and the manifest that names it, which the caller commits.
    """
    indexer = _Indexer(executor, store, setting("shard-bytes", shard_bytes), days or ())
    manifest = msgspec.structs.replace(manifest or ReferenceManifest())
    if settings.is_observed:
        return _fit_camera(indexer, items, settings, manifest, base, setting("false-alarm-rate", rate)), manifest
    contents = indexer.extend(base, [CellGrid(one, settings) for one in items])
    if settings.network:  # the same items as the network describes them, in a state of their own
        grids = [CellGrid(one, settings.pretrained, partial(network_of, store, settings.network)) for one in items]
        described = indexer.extend(store.read_state(base.pretrained) if base and base.pretrained else None, grids)
        store.write_state(described.new_key(), described)
        contents = msgspec.structs.replace(contents, pretrained=described.new_key())
    store.write_state(key := contents.new_key(), contents)  # even under the same key, since sources may have moved
    if rate is not None and key != manifest.state:
        calibrate(executor, store, key, contents, manifest, len(base.items) if base else 0, rate)
    manifest.state = key
    return contents, manifest


def _fit_camera(
    indexer: "_Indexer",
    items: Sequence[ProbedSource],
    settings: Settings,
    manifest: ReferenceManifest,
    base: Contents | None,
    rate: float,
) -> Contents:
    """The channels come first, since they say which footage is worth indexing. The manifest is changed."""
    store, first, before = indexer.store, len(base.items) if base else 0, manifest.state if base else None
    footage: dict[int, CellGrid | StoredFootage] = {}
    if base and base.channels is None:  # a reference of format 2 is learned anew from what it holds
        footage, before = {number: StoredFootage.of_format_2(store, base, number) for number in range(first)}, None
        settings = msgspec.structs.replace(settings, channels=tuple(channels_by_name(True)))
        base = msgspec.structs.replace(base, settings=settings)
    grids = [CellGrid(one, settings) for one in items]
    camera = CameraFit(
        *(indexer.executor, store, settings, footage | _without_twins(grids, first), before),
        {number: _known_steps(base, grid) for number, grid in enumerate(grids, first) if base},
        dict(enumerate(indexer.days, first)) if indexer.days else None,
    )
    clocks = [grid.probed.probe.start_time for grid in grids]
    learned = key_of(base and manifest.state, settings, [grid.identity for grid in grids], clocks, indexer.days)
    # Of footage that may not be kept whole, most cells need never be described.
    if _keeps_all(camera, grids, _free_bytes(camera, base, manifest.max_size) - sum(map(decoded_bytes, grids))):
        base = base or Contents(settings, indexer.learn(grids))
        decoded = decode_once(indexer.executor, store, base.model, dict(enumerate(grids, first)))
        indexer = indexer._replace(decoded=decoded)
        camera.footage |= decoded
    # The cache leaves half of the room to the channels and the pieces.
    cached = camera.learn(learned, min(DEFAULT_MAX_SIZE, _free_bytes(camera, base, manifest.max_size)) / 2)
    base = base or Contents(settings, indexer.learn(grids, np.transpose(divmod(camera.gains[0], 2**32))))
    free = _free_bytes(camera, base, manifest.max_size) - cached
    pieces = _choose_pieces(camera, base, grids, free, indexer.capacity(settings))
    contents = msgspec.structs.replace(indexer.extend(base, grids, pieces), channels=learned)
    store.write_state(key := contents.new_key(), contents)
    unique = camera.calibrate(key, contents, manifest, rate)
    # One piece in the index is enough to explain its like, so one that shows what happened only once must go.
    if pieces and (usual := _apart_from(pieces, unique)) != pieces and (usual or base.shards):
        peaks = store.load_channels(key)
        contents = msgspec.structs.replace(indexer.extend(base, grids, usual), channels=learned)
        store.write_state(key := contents.new_key(), contents)
        store.save_channels(key, peaks)
    store.remove_decoded()
    manifest.state = key
    return contents


def _without_twins(grids: Sequence[CellGrid], first: int = 0) -> dict[int, CellGrid]:
    """The items to learn from, numbered from `first`. A copy would pass for a perfect match, and a second occasion."""
    distinct, seen = {}, set[object]()
    for number, grid in enumerate(grids, first):
        if seen.isdisjoint(keys := {grid.probed.digest, (name_without_suffix(grid.probed.source), grid.shape)}):
            distinct[number] = grid
        seen |= keys
    return distinct


def _known_steps(base: Contents, grid: CellGrid) -> int:
    """The time steps, in whole periods, that were learned before a file grew. They must not be a second occasion."""
    held = max((base.member(number).grid[0] for number in base.starts_of(grid.probed.source)), default=0)
    return PERIOD_STEPS * min(math.ceil(held / PERIOD_STEPS), (grid.shape[0] - 1) // PERIOD_STEPS)


def _free_bytes(camera: CameraFit, base: Contents | None, max_size: int | None) -> float:
    """What is left of `max_size`, where 0 sets no bound."""
    # The channels count twice, since the last state stays until the next is committed.
    used = 2 * camera.state_bytes + (base.cells if base else 0) * cell_bytes(camera.settings.descriptor.dimensions)
    return (DEFAULT_MAX_SIZE if max_size is None else max_size or math.inf) - used


def _room(settings: Settings, free: float) -> float:
    """How many cells fit in so many bytes, each in all its poses."""
    return free / cell_bytes(settings.descriptor.dimensions) / len(settings.poses)


def _keeps_all(camera: CameraFit, grids: Sequence[CellGrid], free: float) -> bool:
    """Days that a camera goes on learning are never kept whole, or it would grow with time."""
    is_unbounded, room = free == math.inf and not camera.days, _room(camera.settings, free)
    return bool(is_unbounded or (camera.folds.trusted.all() and sum(map(_cells, grids)) <= room))


def _choose_pieces(
    camera: CameraFit, base: Contents, grids: Sequence[CellGrid], free: float, capacity: int
) -> list[_Piece] | None:
    """The footage that the composition keeps, or None for all of it.

    Pieces are chosen by the normal exemplars that they add, so what was seen only once is left out.
    """
    if not grids or _keeps_all(camera, grids, free):
        return None
    first, room = len(base.items), _room(camera.settings, free)
    pieces = _pieces(grids, first, int(min(capacity, max(0, room) / 2)), _CHOSEN_STEPS)
    novelty, chosen, covered = camera.novelty(pieces), list[_Piece](), 0.0
    for number in np.argsort(-novelty, kind="stable").tolist():
        item, start, stop = pieces[number]
        room -= (stop - start) * math.prod(grids[item - first].shape[1:])
        is_enough = covered >= _COVERED * novelty.sum() or novelty[number] < _LEAST_NOVELTY
        if (chosen or base.shards) and (room < 0 or (is_enough and not camera.folds.trusted.all())):
            break
        chosen.append(pieces[number])
        covered += novelty[number]
    return sorted(chosen)


def _apart_from(pieces: list[_Piece], moments: np.ndarray) -> list[_Piece]:
    """The pieces that lie more than a period from all of these moments."""
    return [
        (item, start, stop)
        for item, start, stop in pieces
        if not any(moment(item, start - PERIOD_STEPS) <= at < moment(item, stop + PERIOD_STEPS) for at in moments)
    ]


def _pieces(grids: Sequence[CellGrid], first: int, cells: int, most_steps: int = _SEGMENT_STEPS) -> list[_Piece]:
    """Cut items, numbered from `first`, into pieces of at most so many cells and time steps, but at least one step."""
    pieces = []
    for number, (steps, *frame) in enumerate((grid.shape for grid in grids), first):
        count = math.ceil(steps / max(1, min(most_steps, cells // math.prod(frame))))
        pieces += [(number, steps * part // count, steps * (part + 1) // count) for part in range(count)]
    return pieces


class _Indexer(NamedTuple):
    executor: Executor
    store: ReferenceStore
    shard_bytes: int
    days: Sequence[int]
    decoded: Mapping[int, StoredFootage] = {}

    def capacity(self, settings: Settings) -> int:
        """The cells of a shard."""
        return int(self.shard_bytes // cell_bytes(settings.descriptor.dimensions))

    def extend(self, base: Contents | None, grids: Sequence[CellGrid], pieces: list[_Piece] | None = None) -> Contents:
        """Store the shards of further items, or of some `pieces` of them, and the model if they are the first."""
        base = base or Contents(grids[0].settings, self.learn(grids))
        if pieces is None:
            pieces = _pieces(grids, len(base.items), self.capacity(base.settings))
        shards = self._index(base, grids, pieces)
        items = [(grid.probed.item(base.settings.fps), grid.shape) for grid in grids]
        is_whole = sum(stop - start for _, start, stop in pieces) == sum(grid.shape[0] for grid in grids)
        return msgspec.structs.replace(base.extended(items, shards, self.days), is_whole=base.is_whole and is_whole)

    def learn(self, grids: Sequence[CellGrid], moments: Moments = ()) -> str:
        """Store the model, and return its key. `moments` are those of `sample_windows`."""
        shapes = {item: grid.shape for item, grid in _without_twins(grids).items()}
        settings, windows = grids[0].settings, sample_windows(shapes, moments)
        key = key_of(settings, [(grids[item].identity, start, stop) for item, start, stop in windows])
        if not self.store.has(f"models/{key}"):
            features = _in_tasks([grids[item].chunk(start, stop) for item, start, stop in windows], _features)
            learn = Call("learn", partial(_learn_model, self.store, key, settings), features)
            list(self.executor.run("Learning the model", 1, [learn]))
        return key

    def _index(self, base: Contents, grids: Sequence[CellGrid], pieces: list[_Piece]) -> list[ShardRecord]:
        """Store the pieces in all poses, and return their shards. The first may replace the last ones of `base`."""
        settings, first, capacity = base.settings, len(base.items), self.capacity(base.settings)
        records: list[ShardRecord] = []
        segments = [
            SegmentRecord(item, mirrored, start, (stop - start, *grids[item - first].shape[1:]), turn)
            for item, start, stop in pieces
            for mirrored, turn in settings.poses
        ]

        def chunk_of(one: SegmentRecord) -> Chunk | StoredChunk:
            if one.is_plain and one.item in self.decoded:
                return self.decoded[one.item].chunk_to_fit(one.start, one.stop)
            return grids[one.item - first].chunk(one.start, one.stop, one.mirrored, one.turn)

        def calls() -> Iterator[Call]:
            for batch in batched_by_weight(segments, lambda one: _weight([one], capacity), capacity):
                key = key_of(base.model, batch, [grids[one.item - first].identity for one in batch])
                earlier = () if records else map(base.record_of, reversed(base.shards))
                record, absorbed = _absorbing(ShardRecord(key, batch), earlier, capacity)
                records.append(record)
                if self.store.has(f"shards/{record.key}"):
                    self.executor.skip(sum(map(_cells, batch)))
                else:
                    build = partial(_build_shard, self.store, base.model, settings, record, absorbed)
                    described = _in_tasks(list(map(chunk_of, batch)), _describe, self.store, base.model)
                    yield Call("index", build, described, work=sum(map(_cells, batch)))

        list(self.executor.run("Indexing", sum(map(_cells, segments)), calls()))
        return records


def _in_tasks(chunks: Sequence[Chunk | StoredChunk], function: Callable[..., Any], *arguments: Any) -> list[Call]:
    batches = batched_by_weight(chunks, _cells, _DESCRIBED_CELLS)
    return [Call("describe", function, batch, *arguments) for batch in batches]


def _cells(part: Chunk | StoredChunk | CellGrid | SegmentRecord) -> int:
    return math.prod(part.shape)


def _absorbing(shard: ShardRecord, latest_first: Iterable[ShardRecord], capacity: int) -> tuple[ShardRecord, list[str]]:
    """Take in the last shards while they are small. A block uses few shards, so many small ones would go unused.

    Also returns their keys. Their cells come first, in that order.
    """
    absorbed: list[str] = []
    for last in latest_first:
        ours, theirs = _weight(shard.segments, capacity), _weight(last.segments, capacity)
        if theirs > _ABSORBS * ours or ours + theirs > capacity:
            break
        shard = ShardRecord(key_of(last.key, shard.key), last.segments + shard.segments)
        absorbed.insert(0, last.key)
    return shard, absorbed


def _weight(segments: Sequence[SegmentRecord], capacity: int) -> float:
    return sum(max(segment.cells, capacity / _MAX_SEGMENTS) for segment in segments)


@decoding()
def _features(chunks: Sequence[Chunk]) -> list[np.ndarray]:
    return [np.stack(list(one.features())) for one in chunks]


def _describe(chunks: Sequence[Chunk | StoredChunk], store: ReferenceStore, model: str) -> list[np.ndarray]:
    encoder = model_of(store, model).encoder
    with decoding():
        return [one.cells(encoder) for one in chunks]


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
