"""Applying a threshold to scored items. It reads their maps, and searches nothing."""

from collections.abc import Sequence

import msgspec

from dask_sbc.batching import up_to
from dask_sbc.cluster.jobs import Work, map_items, submit
from dask_sbc.cluster.run import Run
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.scoring.notifying import announce
from dask_sbc.store.extents import Event
from dask_sbc.store.folder import Folder
from dask_sbc.store.result import Scored, Standing
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.state import settings_by_state
from dask_sbc.store.writer import Writer

_TASK_STEPS = 64


def set_threshold(writer: Writer[ResultsManifest], scoring: str, threshold: float | None) -> None:
    """An item whose maps were kept only for a higher threshold gets that one."""

    def possible(standing: Standing) -> float | None:
        return threshold if standing.serves(threshold) else standing.kept_above

    for scored in writer.manifest.scored_with(lambda s: s.scoring == scoring and s.threshold != possible(s)):
        writer.manifest.enter(msgspec.structs.replace(scored, threshold=possible(scored.tag), events=None))
        writer.commit_if_due()


def awaits_events(manifest: ResultsManifest) -> bool:
    return any(standing.awaits_events for standing in manifest.standings())


def add_events(run: Run, writer: Writer[ResultsManifest], announcing: bool) -> None:
    waiting = list(writer.manifest.scored_with(lambda standing: standing.awaits_events))
    run.begin("Finding events", len(waiting))
    for scored, events in map_items(
        run.client,
        Work(lambda client, batch: submit(client, "events", _events, writer.folder, batch)),
        waiting,
        batches=up_to(_TASK_STEPS, lambda scored: scored.grid[0]),
        on_error=lambda scored, error: run.fail(f"{scored.item.name}: {error}; score it with --again"),
    ):
        writer.manifest.set_events(scored.item.name, events)
        if announcing:  # in the commit that holds them, so that no kill comes between
            announce(writer.manifest, [scored.item.name])
        run.advance()
        writer.commit_if_due()


def _events(results: Folder, batch: Sequence[Scored]) -> list[list[Event] | SbcError]:
    settings = settings_by_state(results, (scored.state for scored in batch))
    # One item's damaged map must not stop every later run.
    return [attempt(one.find_events, one.files(results, settings[one.state]), settings[one.state]) for one in batch]
