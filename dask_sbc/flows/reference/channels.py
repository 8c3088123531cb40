"""The graphs of `fit` for the channels beside composition: observing the items, and learning from that."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from dask_sbc.batching import up_to
from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.cluster.run import Run
from dask_sbc.detection.lessons import Later, cut_into_pieces
from dask_sbc.detection.observation import Observation
from dask_sbc.engine.grid import CellGrid, Chunk
from dask_sbc.engine.inspecting import fit_picture_channels
from dask_sbc.engine.shard_plans import identity
from dask_sbc.engine.teaching import Mapper, calibrate_channels, learn_lessons
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.reference.shards import Unreadable
from dask_sbc.flows.reference.worker_cache import lessons_of
from dask_sbc.store.contents import Contents
from dask_sbc.store.folder import Folder
from dask_sbc.store.layout import ObservationRecord
from dask_sbc.store.manifest import key_of
from dask_sbc.store.observations import (
    ROWS,
    has_part,
    observations_of,
    save_lessons,
    save_part,
    stored_observation,
)
from dask_sbc.store.pictures import load_places, save_places
from dask_sbc.store.reference import ReferenceManifest
from dask_sbc.store.shards import read_cells
from dask_sbc.store.state import State

_TASK_STEPS = 256


def observe(run: Run, folder: Folder, grids: Sequence[CellGrid]) -> list[ObservationRecord]:
    """Store each item's observation. Parts that an interrupted fit has written are kept."""
    records = [
        ObservationRecord(key_of(grid.settings, identity(grid)), grid.cadence.frames, grid.cuts) for grid in grids
    ]

    def parts() -> Iterator[tuple[Chunk, Observation]]:
        for grid, record in zip(grids, records, strict=True):
            whole = stored_observation(folder, record, grid.probed.probe.size, grid.settings)
            chunk_steps = ROWS * grid.cadence.snapshot_steps
            length = chunk_steps * -(-_TASK_STEPS // chunk_steps)
            for start in range(0, grid.shape[0], length):
                yield grid.chunk_to_observe(start, min(start + length, grid.shape[0])), whole

    def give_up(_: object, error: SbcError) -> None:
        raise Unreadable(str(error))

    run.begin("Observing", sum(grid.shape[0] for grid in grids))
    for (chunk, _), _ in map_items(
        run.client,
        each("observe", _observe),
        parts(),
        batches=up_to(_TASK_STEPS, lambda part: part[0].steps),
        blame=lambda part: part[0].selection.source.url,
        on_error=give_up,
    ):
        run.advance(chunk.steps)
    return records


def _observe(part: tuple[Chunk, Observation]) -> SbcError | None:
    chunk, whole = part
    if not has_part(whole, chunk.start):
        if isinstance(observed := attempt(chunk.observe), SbcError):
            return observed
        save_part(whole, observed[1])
    return None


def mapper_of(run: Run, state: State) -> Mapper:
    def mapper(stage: str, function: Callable[..., Any], items: Sequence[Any], *arguments: Any) -> Iterator[Any]:
        run.begin(stage, len(items))
        work, failure = each("channels", function, *arguments), f"{state.folder}: its channels could not be fitted"
        for outcome in map_items(run.client, work, items, blame=lambda _: failure):
            yield outcome
            run.advance()

    return mapper


def fit_channels(run: Run, state: State, contents: Contents, manifest: ReferenceManifest, is_new: bool) -> None:
    """Judge the manifest's held-out windows by all channels. For a new state, these are first learned and stored."""
    settings, mapper = contents.settings, mapper_of(run, state)
    if is_new:
        manifest.scales, manifest.balance, manifest.combined, manifest.later = None, None, [], Later()
    if settings.is_observed:
        observations = observations_of(state.folder, contents)
        if is_new:
            save_lessons(state, learn_lessons(observations, mapper))
        pieces = cut_into_pieces([one.cadence for one in observations], manifest.later.items)
        manifest.scales, manifest.combined, _ = calibrate_channels(
            observations, partial(lessons_of, state), manifest.held_out, settings, mapper, manifest.scales, pieces
        )
    elif settings.has_channels:
        cells_of, known = partial(read_cells, state.folder, start=0, stop=1), None if is_new else load_places(state)
        places, manifest.balance, manifest.combined = fit_picture_channels(
            contents, manifest.held_out, manifest.held_out_pretrained, cells_of, mapper, manifest.balance, known
        )
        if is_new:
            save_places(state, places)
