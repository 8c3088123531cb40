"""Applying a threshold to scored items, which finds their events from the stored maps without composing again."""

from collections.abc import Sequence

import msgspec

from dask_sbc.batching import up_to
from dask_sbc.cluster.runner import Job
from dask_sbc.cluster.tasks import Work, map_items, submit
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.notify import announce
from dask_sbc.store.contents import settings_by_state
from dask_sbc.store.extents import Event
from dask_sbc.store.folder import Folder
from dask_sbc.store.results_manifest import ResultRow, ResultsManifest, RowStatus
from dask_sbc.store.writer import Writer

_TASK_STEPS = 64


def set_threshold(writer: Writer[ResultsManifest], scoring: str, threshold: float | None) -> None:
    """Give the items of a scoring this threshold, or the higher one for which --keep events stored their maps."""

    def possible(status: RowStatus) -> float | None:
        return threshold if status.serves(threshold) else status.kept_above

    for scored in writer.manifest.scored_with(lambda s: s.scoring == scoring and s.threshold != possible(s)):
        writer.manifest.enter(msgspec.structs.replace(scored, threshold=possible(scored.tag), events=None))
        writer.commit_if_due()


def add_events(job: Job, writer: Writer[ResultsManifest], announcing: bool) -> None:
    """Find the events of every flagged item that lacks them, and with `announcing` put them into the outbox."""
    waiting = list(writer.manifest.scored_with(lambda status: status.awaits_events))
    if not waiting:
        return
    run = job.run
    run.begin("Finding events", len(waiting))
    for scored, events in map_items(
        run.client,
        Work(lambda client, batch: submit(client, "events", _events, writer.folder, batch)),
        waiting,
        batches=up_to(_TASK_STEPS, lambda scored: scored.grid[0]),
        on_error=lambda scored, error: run.fail(f"{scored.item.name}: {error}; score it with --again"),
    ):
        writer.manifest.set_events(scored.item.name, events)
        if announcing:  # in the same commit as the events, so that a kill loses no notification
            announce(writer.manifest, [scored.item.name])
        run.advance()
        writer.commit_if_due()


def _events(results: Folder, batch: Sequence[ResultRow]) -> list[list[Event] | SbcError]:
    settings = settings_by_state(results, (scored.state for scored in batch))
    # One item's damaged map must not stop every later run.
    return [attempt(one.find_events, one.files(results, settings[one.state]), settings[one.state]) for one in batch]
