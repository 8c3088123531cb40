"""The graphs of `fit`: learning the model from a sample, and building the shards."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from dask.utils import parse_bytes
from distributed import Future

from dask_sbc.cluster.jobs import Crash, result_of, run_jobs, submit
from dask_sbc.cluster.run import Run
from dask_sbc.composition.descriptors import telling_cells
from dask_sbc.composition.learning import learn_model, sample_windows
from dask_sbc.composition.library import descriptor_for
from dask_sbc.composition.shard import Segment, build_shard, cell_bytes
from dask_sbc.composition.shortlist import sample_keys
from dask_sbc.config import setting
from dask_sbc.errors import SbcError
from dask_sbc.flows.footage import blame
from dask_sbc.flows.layout import Layout, Passage, batched_by_weight
from dask_sbc.flows.worker_cache import model_of
from dask_sbc.store.contents import Contents, ShardRecord, State, Stretch
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.shards import has_model, has_shard, load_shard, save_model, save_shard

_SEGMENT_STEPS = 256
_MAX_SEGMENTS = 4096  # index entries are uint16, and every search copies the table
_TASK_CELLS = 100_000
_ABSORBS = 4  # times its own size: few shards are then left part full, and no cell is indexed again often


class Unreadable(Exception):
    """Items that probed well and then failed to decode: the causes by name."""

    def __init__(self, causes: dict[str, str]) -> None:
        super().__init__(causes)
        self.causes = causes


class _ShardPlan(NamedTuple):
    record: ShardRecord
    passages: list[Passage]
    absorbed: Sequence[str] = ()
    """The keys of earlier shards, whose cells come before those of the passages."""


def learn(run: Run, folder: Folder, layouts: Sequence[Layout]) -> str:
    """Store the model, unless an interrupted fit already has, and return its key."""
    windows = sample_windows([layout.grid for layout in layouts])
    passages = [layouts[item].passage(start, stop) for item, start, stop in windows]
    key = key_of(layouts[0].settings, [(_identity(layouts[item]), start, stop) for item, start, stop in windows])
    if not has_model(folder, key):
        run.begin("Learning the model", 1)
        features = _described(run, passages, None)
        try:
            result_of(submit(run.client, "learn", _learn, features, folder, key, layouts[0].settings.temporal))
        except Crash as crash:
            raise _find_culprits(run, passages, None) or SbcError(f"{folder}: {crash}; lower --size") from crash
        run.advance()
    return key


def build_shards(
    run: Run, folder: Folder, model: str, layouts: Sequence[Layout], base: Contents | None
) -> list[ShardRecord]:
    """Store the shards of items that follow those of `base`, and return all shards. Those that exist are kept."""
    records, first_item = (list(base.shards), len(base.items)) if base else ([], 0)

    def missing() -> Iterator[_ShardPlan]:
        for number, plan in enumerate(_plan_shards(layouts, first_item, model)):
            if number == 0:
                plan = _absorbing(plan, records, _capacity(layouts[0]))
                del records[len(records) - len(plan.absorbed) :]
            records.append(plan.record)
            if has_shard(folder, plan.record.key):
                run.advance(_cells(plan.passages))
            else:
                yield plan

    def start(plan: _ShardPlan) -> Future:
        described = _described(run, plan.passages, (folder, model))
        temporal = layouts[0].settings.temporal
        return submit(run.client, "index", _index, described, plan.record, plan.absorbed, folder, model, temporal)

    run.begin("Indexing", sum(math.prod(layout.grid) for layout in layouts) * (1 + layouts[0].settings.mirror))
    for plan, crash in run_jobs(run.client, missing(), start):
        if isinstance(crash, Crash):
            raise _find_culprits(run, plan.passages, (folder, model)) or SbcError(
                f"{folder}: a shard could not be built: {crash}; lower sbc.shard-bytes or --size"
            )
        run.advance(_cells(plan.passages))
    return records


def fit_alone(layout: Layout, folder: Folder) -> Contents:
    """Fit a reference to one item within a single task, a shard at a time."""
    windows = sample_windows([layout.grid])
    model = key_of(layout.settings, _identity(layout))
    if not has_model(folder, model):
        features = _describe([layout.passage(start, stop) for _, start, stop in windows], None)
        _learn([features], folder, model, layout.settings.temporal)
    records = []
    for record, passages, _ in _plan_shards([layout], 0, model):
        if not has_shard(folder, record.key):
            _index([_describe(passages, (folder, model))], record, (), folder, model, layout.settings.temporal)
        records.append(record)
    contents = Contents(layout.settings, model, [layout.footage.item(layout.settings.fps)], records)
    State(folder, contents.key).write(contents)
    return contents


def _identity(layout: Layout) -> tuple[object, ...]:
    source = layout.footage.source
    return source.name, source.revision, source.hints, layout.footage.digest


def _cells(passages: Sequence[Passage]) -> int:
    return sum(math.prod(passage.shape) for passage in passages)


def _capacity(layout: Layout) -> int:
    """The cells of a full shard."""
    return int(parse_bytes(setting("shard-bytes")) // cell_bytes(layout.descriptor.dimensions))


def _weight(stretches: Sequence[Stretch], capacity: int) -> float:
    return sum(max(math.prod(stretch.shape), capacity / _MAX_SEGMENTS) for stretch in stretches)


def _absorbing(plan: _ShardPlan, earlier: Sequence[ShardRecord], capacity: int) -> _ShardPlan:
    """Take in the last shards while they are small. A block uses few shards, so many small ones would go unused."""
    for last in reversed(earlier):
        ours, theirs = _weight(plan.record.segments, capacity), _weight(last.segments, capacity)
        if theirs > _ABSORBS * ours or ours + theirs > capacity:
            break
        record = ShardRecord(key_of(last.key, plan.record.key), last.segments + plan.record.segments)
        plan = _ShardPlan(record, plan.passages, [last.key, *plan.absorbed])
    return plan


def _plan_shards(layouts: Sequence[Layout], first_item: int, model: str) -> Iterator[_ShardPlan]:
    capacity = _capacity(layouts[0])

    def stretches() -> Iterator[Stretch]:
        for number, layout in enumerate(layouts, first_item):
            steps, *frame = layout.grid
            count = math.ceil(steps / max(1, min(_SEGMENT_STEPS, capacity // math.prod(frame))))
            for part in range(count):
                start, stop = steps * part // count, steps * (part + 1) // count
                for mirrored in (False, True)[: 1 + layout.settings.mirror]:
                    yield Stretch(number, mirrored, start, (stop - start, frame[0], frame[1]))

    for batch in batched_by_weight(stretches(), lambda stretch: _weight([stretch], capacity), capacity):
        owners = [layouts[stretch.item - first_item] for stretch in batch]
        record = ShardRecord(key_of(model, batch, [_identity(layout) for layout in owners]), batch)
        yield _ShardPlan(record, [o.passage(s.start, s.stop, s.mirrored) for o, s in zip(owners, batch, strict=True)])


def _described(run: Run, passages: Sequence[Passage], model: tuple[Folder, str] | None) -> list[Future]:
    batches = batched_by_weight(passages, lambda passage: math.prod(passage.shape), _TASK_CELLS)
    return [submit(run.client, "describe", _describe, batch, model) for batch in batches]


def _find_culprits(run: Run, passages: Sequence[Passage], model: tuple[Folder, str] | None) -> Unreadable | None:
    causes = {}
    for passage in passages:
        try:
            result_of(submit(run.client, "describe", _try_describe, passage, model))
        except Crash as crash:
            causes[passage.excerpt.source.name] = str(blame(passage.excerpt.source, crash))
    return Unreadable(causes) if causes else None


def _try_describe(passage: Passage, model: tuple[Folder, str] | None) -> None:
    _describe([passage], model)


def _describe(passages: Sequence[Passage], model: tuple[Folder, str] | None) -> list[np.ndarray]:
    """Descriptors, or without a model the features."""
    encoder = None if model is None else model_of(*model).encoder
    described, causes = [], {}
    for passage in passages:
        try:
            described.append(np.stack(list(passage.features())) if encoder is None else passage.cells(encoder))
        except SbcError as error:
            causes[passage.excerpt.source.name] = str(error)
    if causes:
        raise Unreadable(causes)
    return described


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
    model = model_of(folder, model_key)
    descriptor = descriptor_for(temporal)
    samples = [sample_keys(cells, telling_cells(descriptor, cells, model.encoder), model.keys) for cells in volumes]
    save_shard(folder, record.key, build_shard(segments, model.null, model.keys), np.stack(samples))
