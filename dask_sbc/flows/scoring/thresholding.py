"""Applying a threshold to scored items. It reads their maps, and searches nothing."""

from collections.abc import Sequence

import msgspec

from dask_sbc.batching import up_to
from dask_sbc.cluster.jobs import Work, map_items, submit
from dask_sbc.errors import SbcError, attempt
from dask_sbc.monitoring.run import Run
from dask_sbc.store.contents import State
from dask_sbc.store.extents import Event
from dask_sbc.store.folder import Folder
from dask_sbc.store.result import Scored
from dask_sbc.store.results import ResultsManifest
from dask_sbc.store.writer import Writer

_TASK_STEPS = 64


def set_threshold(manifest: ResultsManifest, scoring: str, threshold: float | None) -> None:
    for scored in list(manifest.scored.values()):
        if scored.scoring == scoring and scored.threshold != threshold:
            manifest.enter(msgspec.structs.replace(scored, threshold=threshold, events=None))


def awaiting_events(manifest: ResultsManifest) -> list[Scored]:
    return [scored for scored in manifest.scored.values() if scored.flagged and scored.events is None]


def add_events(run: Run, writer: Writer[ResultsManifest]) -> None:
    waiting = awaiting_events(writer.manifest)
    run.begin("Finding events", len(waiting))
    for scored, events in map_items(
        run.client,
        Work(lambda client, batch: submit(client, "events", _events, writer.folder, batch)),
        waiting,
        batches=up_to(_TASK_STEPS, lambda scored: scored.grid[0]),
        on_error=lambda scored, error: run.fail(f"{scored.item.name}: {error}; score it with --again"),
    ):
        writer.manifest.set_events(scored.item.name, events)
        run.advance()
        writer.commit_if_due()


def _events(results: Folder, batch: Sequence[Scored]) -> list[list[Event] | SbcError]:
    settings = {key: State(results, key).read().settings for key in {scored.state for scored in batch}}
    # One item's damaged map must not stop every later run.
    return [attempt(one.find_events, one.files(results, settings[one.state]), settings[one.state]) for one in batch]
