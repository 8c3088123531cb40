"""The graphs of `fit`: learning the model from a sample, and building the shards."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from distributed import Future

from dask_sbc.batching import batched_by_weight
from dask_sbc.cluster.jobs import Crash, each, graph_of, map_items, result_of, submit
from dask_sbc.cluster.run import Run
from dask_sbc.composition.features.descriptor import informative_cells
from dask_sbc.composition.learning import learn_model
from dask_sbc.engine.fitting import index_segments, learning_sample
from dask_sbc.engine.grid import CellGrid, Chunk
from dask_sbc.engine.shard_plans import ShardPlan, absorbing, plan_shards, shard_capacity
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.reference.worker_cache import model_of
from dask_sbc.retrieval.shortlist import sample_keys
from dask_sbc.store.contents import Contents
from dask_sbc.store.folder import Folder
from dask_sbc.store.layout import ShardRecord
from dask_sbc.store.records import Settings
from dask_sbc.store.shards import has_model, has_shard, load_shard, save_model, save_shard
from dask_sbc.store.state import State

_TASK_CELLS = 100_000


class Unreadable(SbcError):
    """A step failed, perhaps for an item that probed well and cannot be decoded."""


def learn(run: Run, folder: Folder, grids: Sequence[CellGrid]) -> str:
    """Store the model, unless an interrupted fit already has, and return its key."""
    key, chunks = learning_sample(grids)
    if not has_model(folder, key):
        run.begin("Learning the model", 1)
        features = _described(run, chunks, None)
        try:
            result_of(submit(run.client, "learn", _learn, features, folder, key, grids[0].settings))
        except Crash as crash:
            raise Unreadable(f"{folder}: {crash}; lower --size") from crash
        run.advance()
    return key


def build_shards(run: Run, folder: Folder, grids: Sequence[CellGrid], base: Contents) -> list[ShardRecord]:
    """Store and return the shards of items that follow those of `base`. Those that exist are kept."""
    records, first_item, model = [], len(base.items), base.model
    capacity, settings = shard_capacity(grids[0]), grids[0].settings

    def missing() -> Iterator[ShardPlan]:
        for number, plan in enumerate(plan_shards(grids, first_item, model, capacity)):
            if number == 0:
                plan = absorbing(plan, map(base.record_of, reversed(base.shards)), capacity)
            records.append(plan.record)
            if has_shard(folder, plan.record.key):
                run.advance(plan.new_cells)
            else:
                yield plan

    def start(plan: ShardPlan) -> Future:
        described = _described(run, plan.chunks, (folder, model))
        return submit(run.client, "index", _index, described, plan.record, plan.absorbed, folder, model, settings)

    run.begin("Indexing", sum(math.prod(grid.shape) for grid in grids) * len(settings.poses))

    def give_up(_: ShardPlan, crash: SbcError) -> None:
        raise Unreadable(f"{folder}: a shard could not be built: {crash}; lower sbc.shard-bytes or --size")

    for plan, _ in map_items(run.client, graph_of(start), missing(), on_error=give_up):
        run.advance(plan.new_cells)
    return records


def find_unreadable(run: Run, grids: Sequence[CellGrid]) -> dict[str, SbcError]:
    """Read every item to its end, and name those that fail. A fit then starts over once, however many are broken."""
    plans = plan_shards(grids, 0, "", shard_capacity(grids[0]))
    chunks = (chunk for plan in plans for chunk in plan.chunks if not (chunk.mirrored or chunk.turn))
    run.begin("Looking for broken items", sum(math.prod(grid.shape) for grid in grids))
    faults: list[tuple[Chunk, SbcError]] = []
    for chunk, _ in map_items(
        run.client,
        each("describe", _fault),
        chunks,
        batches=_batches,
        blame=lambda chunk: chunk.selection.source.url,
        on_error=lambda chunk, error: faults.append((chunk, error)),
    ):
        run.advance(math.prod(chunk.shape))
    # The earliest fault of an item comes last, and stands.
    return {chunk.selection.source.name: error for chunk, error in sorted(faults, key=lambda fault: -fault[0].start)}


def fit_alone(grid: CellGrid, folder: Folder, capacity: int) -> tuple[State, Contents]:
    """Fit a reference to one item within a single task, a shard at a time."""
    (model, chunks), settings = learning_sample([grid]), grid.settings
    if not has_model(folder, model):
        _learn([_describe(chunks, None)], folder, model, settings)
    records = []
    for record, chunks, _ in plan_shards([grid], 0, model, capacity):
        if not has_shard(folder, record.key):
            _index([_describe(chunks, (folder, model))], record, (), folder, model, settings)
        records.append(record)
    contents = Contents(grid.settings, model).extended([grid.probed.item(grid.settings.fps)], records)
    state = State(folder, contents.new_key())
    state.write(contents)
    return state, contents


def _batches(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    return batched_by_weight(chunks, lambda chunk: math.prod(chunk.shape), _TASK_CELLS)


def _described(run: Run, chunks: Sequence[Chunk], model: tuple[Folder, str] | None) -> list[Future]:
    return [submit(run.client, "describe", _describe, batch, model) for batch in _batches(chunks)]


def _describe(chunks: Sequence[Chunk], model: tuple[Folder, str] | None) -> list[np.ndarray]:
    """Descriptors, or without a model the features."""
    encoder = None if model is None else model_of(*model).encoder
    try:
        return [np.stack(list(one.features())) if encoder is None else one.cells(encoder) for one in chunks]
    except SbcError as error:
        raise Unreadable(str(error)) from None


def _fault(chunk: Chunk) -> SbcError | None:
    return attempt(_read_through, chunk)


def _read_through(chunk: Chunk) -> None:
    deque(chunk.features(), maxlen=0)


def _learn(batches: Sequence[Sequence[np.ndarray]], folder: Folder, key: str, settings: Settings) -> None:
    save_model(folder, key, learn_model([piece for batch in batches for piece in batch], settings.descriptor))


def _index(
    batches: Sequence[Sequence[np.ndarray]],
    record: ShardRecord,
    absorbed: Sequence[str],
    folder: Folder,
    model_key: str,
    settings: Settings,
) -> None:
    volumes = [segment.cells for key in absorbed for segment in load_shard(folder, key).volumes()]
    volumes += [cells for batch in batches for cells in batch]
    model, descriptor = model_of(folder, model_key), settings.descriptor
    samples = [sample_keys(cells, informative_cells(descriptor, cells, model.encoder), model.keys) for cells in volumes]
    save_shard(folder, record.key, index_segments(record, volumes, model), np.stack(samples))
