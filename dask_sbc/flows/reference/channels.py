"""The graphs of `fit` for the channels beside composition: observing the items, and learning from that."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from dask_sbc.batching import up_to
from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.detection.balance import Balance
from dask_sbc.detection.calibration import HeldOut
from dask_sbc.detection.lessons import Later, cut_into_pieces, later_pieces
from dask_sbc.detection.observation import Observation
from dask_sbc.detection.places import MOST_LAYOUTS, Places
from dask_sbc.engine.grid import CellGrid, Chunk
from dask_sbc.engine.inspecting import fit_picture_channels
from dask_sbc.engine.shard_plans import identity
from dask_sbc.engine.teaching import Mapper, add_to_lessons, calibrate_channels, learn_lessons
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.reference.shards import Unreadable
from dask_sbc.flows.reference.worker_cache import lessons_of
from dask_sbc.monitoring.run import Run
from dask_sbc.store.contents import Contents
from dask_sbc.store.folder import Folder
from dask_sbc.store.layout import ObservationRecord
from dask_sbc.store.manifest import key_of
from dask_sbc.store.observations import (
    ROWS,
    has_part,
    load_lessons,
    observations_of,
    save_lessons,
    save_part,
    stored_observation,
)
from dask_sbc.store.pictures import load_places, save_places
from dask_sbc.store.reference import ReferenceManifest, calibration_of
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


def _mapper(run: Run, state: State) -> Mapper:
    def mapper(stage: str, function: Callable[..., Any], items: Sequence[Any], *arguments: Any) -> Iterator[Any]:
        run.begin(stage, len(items))
        work, failure = each("channels", function, *arguments), f"{state.folder}: its channels could not be fitted"
        for outcome in map_items(run.client, work, items, blame=lambda _: failure):
            yield outcome
            run.advance()

    return mapper


def fit_channels(
    run: Run, state: State, contents: Contents, manifest: ReferenceManifest, first_item: int | None, rate: float
) -> None:
    """Judge the manifest's held-out windows by all channels. These first learn from the new items, if there are any.

    Learning anew reads much of the reference. So it waits until a share of that is new, and costs each item alike.
    """
    settings, mapper = contents.settings, _mapper(run, state)
    if not settings.has_channels:
        return
    if first_item and manifest.state and _can_wait(contents, later := _later(contents, manifest.later, first_item)):
        add = partial(_add_videos, rate=rate) if settings.temporal else _add_pictures
        judged = add(State(state.folder, manifest.state), state, contents, manifest, first_item, mapper)
        if judged is not None:
            held_out = {window[:2] for window in manifest.held_out}
            manifest.combined = [window for window in manifest.combined if window[:2] in held_out] + judged
            manifest.later = later
            return
    if is_new := first_item is not None:
        manifest.scales, manifest.balance, manifest.later = None, None, Later()
    if settings.temporal:
        observations = observations_of(state.folder, contents)
        if is_new:
            save_lessons(state, learn_lessons(observations, mapper))
        pieces = cut_into_pieces([one.cadence for one in observations], manifest.later.items)
        manifest.scales, manifest.combined, _ = calibrate_channels(
            observations, partial(lessons_of, state), manifest.held_out, settings, mapper, manifest.scales, pieces
        )
    else:
        known = None if is_new else load_places(state)
        places, manifest.balance, manifest.combined = _judge_pictures(state, contents, manifest, 0, mapper, known)
        if is_new:
            save_places(state, places)


def _later(contents: Contents, earlier: Later, first_item: int) -> Later:
    steps = [contents.member(number).grid[0] for number in range(first_item, len(contents.items))]
    return Later(earlier.items + len(steps), earlier.steps + sum(steps))


def _can_wait(contents: Contents, later: Later) -> bool:
    """Pictures wait only once the places are a sample, which so few would hardly enter."""
    is_sampled = (len(contents.items) - later.items) * len(contents.settings.poses) > MOST_LAYOUTS
    return later.are_few_of(contents.steps) and (contents.settings.temporal or is_sampled)


def _add_videos(
    before: State,
    state: State,
    contents: Contents,
    manifest: ReferenceManifest,
    first_item: int,
    mapper: Mapper,
    rate: float,
) -> list[HeldOut] | None:
    """Count the new items in the views that there are, and return their held-out windows as all channels judge them.

    Return None if they would have raised an alarm. They then have more to teach: other views, scales or limits.
    """
    observations, lessons = observations_of(state.folder, contents, first_item), load_lessons(before)
    cadences, earlier = [one.cadence for one in observations], manifest.later
    done = contents.steps - sum(cadence.steps for cadence in cadences)
    pieces = later_pieces(cadences, len(lessons.counts) - bool(earlier.items), done, done - earlier.steps)
    windows = [one._replace(item=one.item - first_item) for one in manifest.held_out if one.item >= first_item]
    judged = calibrate_channels(
        observations, partial(lessons_of, before), windows, contents.settings, mapper, manifest.scales, pieces
    )
    if judged.would_alarm(calibration_of(manifest, contents.settings).threshold(rate) or 0):
        return None
    save_lessons(state, add_to_lessons(lessons, observations, pieces, mapper))
    return [one._replace(item=one.item + first_item) for one in judged.windows]


def _add_pictures(
    before: State, state: State, contents: Contents, manifest: ReferenceManifest, first_item: int, mapper: Mapper
) -> list[HeldOut]:
    save_places(state, places := load_places(before))
    return _judge_pictures(state, contents, manifest, first_item, mapper, places)[2]


def _judge_pictures(
    state: State,
    contents: Contents,
    manifest: ReferenceManifest,
    first_item: int,
    mapper: Mapper,
    places: Places | None,
) -> tuple[Places, Balance, list[HeldOut]]:
    windows = [window for window in manifest.held_out if window.item >= first_item]
    cells_of = partial(read_cells, state.folder, start=0, stop=1)
    return fit_picture_channels(
        contents, windows, manifest.held_out_pretrained, cells_of, mapper, manifest.balance, places
    )
