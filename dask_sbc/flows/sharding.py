"""The graphs of `fit`: learning the model from a sample, and building the shards."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from distributed import Future

from dask_sbc.cluster.jobs import Crash, result_of, run_jobs, submit
from dask_sbc.cluster.run import Run
from dask_sbc.composition.descriptors import telling_cells
from dask_sbc.composition.learning import learn_model, sample_windows
from dask_sbc.composition.library import descriptor_for
from dask_sbc.composition.shard import Segment, build_shard
from dask_sbc.composition.shortlist import sample_keys
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.footage import blame
from dask_sbc.flows.layout import Layout, Passage, batched_by_weight
from dask_sbc.flows.shard_plans import ShardPlan, absorbing, identity, plan_shards, shard_capacity
from dask_sbc.flows.worker_cache import model_of
from dask_sbc.store.contents import Contents, ShardRecord, State
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.shards import has_model, has_shard, load_shard, save_model, save_shard

_TASK_CELLS = 100_000


class Unreadable(SbcError):
    """A step failed, perhaps for an item that probed well and cannot be decoded."""


def learn(run: Run, folder: Folder, layouts: Sequence[Layout]) -> str:
    """Store the model, unless an interrupted fit already has, and return its key."""
    key, passages = _sample(layouts)
    if not has_model(folder, key):
        run.begin("Learning the model", 1)
        features = _described(run, passages, None)
        try:
            result_of(submit(run.client, "learn", _learn, features, folder, key, layouts[0].settings.temporal))
        except Crash as crash:
            raise Unreadable(f"{folder}: {crash}; lower --size") from crash
        run.advance()
    return key


def build_shards(
    run: Run, folder: Folder, model: str, layouts: Sequence[Layout], base: Contents | None
) -> list[ShardRecord]:
    """Store the shards of items that follow those of `base`, and return all shards. Those that exist are kept."""
    records, first_item = (list(base.shards), len(base.items)) if base else ([], 0)
    capacity, settings = shard_capacity(layouts[0]), layouts[0].settings

    def missing() -> Iterator[ShardPlan]:
        for number, plan in enumerate(plan_shards(layouts, first_item, model, capacity)):
            if number == 0:
                plan = absorbing(plan, records, capacity)
                del records[len(records) - len(plan.absorbed) :]
            records.append(plan.record)
            if has_shard(folder, plan.record.key):
                run.advance(plan.new_cells)
            else:
                yield plan

    def start(plan: ShardPlan) -> Future:
        described = _described(run, plan.passages, (folder, model))
        return submit(
            run.client, "index", _index, described, plan.record, plan.absorbed, folder, model, settings.temporal
        )

    run.begin("Indexing", sum(math.prod(layout.grid) for layout in layouts) * (1 + settings.mirror))
    for plan, crash in run_jobs(run.client, missing(), start):
        if isinstance(crash, Crash):
            raise Unreadable(f"{folder}: a shard could not be built: {crash}; lower sbc.shard-bytes or --size")
        run.advance(plan.new_cells)
    return records


def find_unreadable(run: Run, layouts: Sequence[Layout]) -> dict[str, SbcError]:
    """Read every item to its end, and name those that fail. A fit then starts over once, however many are broken."""
    plans = plan_shards(layouts, 0, "", shard_capacity(layouts[0]))
    passages = (passage for plan in plans for passage in plan.passages if not passage.mirrored)
    run.begin("Looking for broken items", sum(math.prod(layout.grid) for layout in layouts))
    faults = []
    for batch, errors in run_jobs(
        run.client,
        _batches(passages),
        lambda batch: submit(run.client, "describe", _faults, batch),
        lambda batch: [[passage] for passage in batch],
    ):
        for passage, error in zip(batch, [errors] if isinstance(errors, Crash) else errors, strict=True):
            if error is not None:
                faults.append((passage.start, passage.excerpt.source, error))
            run.advance(math.prod(passage.shape))
    # The earliest fault of an item comes last, and stands.
    return {source.name: blame(source, error) for _, source, error in sorted(faults, key=lambda fault: -fault[0])}


def fit_alone(layout: Layout, folder: Folder, capacity: int) -> Contents:
    """Fit a reference to one item within a single task, a shard at a time."""
    (model, passages), temporal = _sample([layout]), layout.settings.temporal
    if not has_model(folder, model):
        _learn([_describe(passages, None)], folder, model, temporal)
    records = []
    for record, passages, _ in plan_shards([layout], 0, model, capacity):
        if not has_shard(folder, record.key):
            _index([_describe(passages, (folder, model))], record, (), folder, model, temporal)
        records.append(record)
    contents = Contents(layout.settings, model, [layout.footage.item(layout.settings.fps)], records)
    State(folder, contents.key).write(contents)
    return contents


def _sample(layouts: Sequence[Layout]) -> tuple[str, list[Passage]]:
    """The key of the model of these items, and what it is learned from."""
    windows = sample_windows([layout.grid for layout in layouts])
    key = key_of(layouts[0].settings, [(identity(layouts[item]), start, stop) for item, start, stop in windows])
    return key, [layouts[item].passage(start, stop) for item, start, stop in windows]


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    return batched_by_weight(passages, lambda passage: math.prod(passage.shape), _TASK_CELLS)


def _described(run: Run, passages: Sequence[Passage], model: tuple[Folder, str] | None) -> list[Future]:
    return [submit(run.client, "describe", _describe, batch, model) for batch in _batches(passages)]


def _describe(passages: Sequence[Passage], model: tuple[Folder, str] | None) -> list[np.ndarray]:
    """Descriptors, or without a model the features."""
    encoder = None if model is None else model_of(*model).encoder
    try:
        return [np.stack(list(one.features())) if encoder is None else one.cells(encoder) for one in passages]
    except SbcError as error:
        raise Unreadable(str(error)) from None


def _faults(passages: Sequence[Passage]) -> list[SbcError | None]:
    return [attempt(_read_through, passage) for passage in passages]


def _read_through(passage: Passage) -> None:
    deque(passage.features(), maxlen=0)


def _learn(batches: Sequence[Sequence[np.ndarray]], folder: Folder, key: str, temporal: bool) -> None:
    save_model(folder, key, learn_model([piece for batch in batches for piece in batch], descriptor_for(temporal)))


def _index(
    batches: Sequence[Sequence[np.ndarray]],
    record: ShardRecord,
    absorbed: Sequence[str],
    folder: Folder,
    model_key: str,
    temporal: bool,
) -> None:
    volumes = [segment.cells for key in absorbed for segment in load_shard(folder, key).volumes()]
    volumes += [cells for batch in batches for cells in batch]
    segments = [Segment(s.item, s.mirrored, s.start, cells) for s, cells in zip(record.segments, volumes, strict=True)]
    model, descriptor = model_of(folder, model_key), descriptor_for(temporal)
    samples = [sample_keys(cells, telling_cells(descriptor, cells, model.encoder), model.keys) for cells in volumes]
    save_shard(folder, record.key, build_shard(segments, model.null, model.keys), np.stack(samples))
