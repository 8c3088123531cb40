"""Telling a receiver of each event at least once. An event waits in the manifest's outbox until it is taken."""

import logging
from collections.abc import Iterable

import msgspec

from dask_sbc.cluster.metrics import Metrics
from dask_sbc.cluster.webhook import Refused, Webhook
from dask_sbc.errors import SbcError, counted
from dask_sbc.store.result_tables import write_tables
from dask_sbc.store.results_manifest import EVENT_COLUMNS, Notice, ResultsManifest
from dask_sbc.store.writer import Writer

logger = logging.getLogger(__name__)
_REFUSALS_IN_A_ROW = 3


def announce(manifest: ResultsManifest, names: Iterable[str]) -> None:
    """Put these items' new events into the outbox, and bring up to date those that wait there."""
    for name in names:
        announced = set(manifest.announced.get(name, ()))
        for row in manifest.event_rows([name]):
            message = dict(zip(EVENT_COLUMNS, row, strict=True))
            event_id = str(message["id"])
            if event_id in manifest.outbox:
                manifest.outbox[event_id].message = message
            elif event_id not in announced and not message["accepted"]:
                manifest.outbox[event_id] = Notice(message)
                manifest.announced[name] = [*manifest.announced.get(name, ()), event_id]
        manifest.scored[name] = msgspec.structs.replace(manifest.scored[name], has_news=False)


def has_news(manifest: ResultsManifest) -> bool:
    """Announce the events of all items, and say whether any wait."""
    announce(manifest, [scored.item.name for scored in manifest.scored_with(lambda standing: standing.has_news)])
    return bool(manifest.outbox)


def deliver(writer: Writer[ResultsManifest], webhook: Webhook, metrics: Metrics) -> None:
    """Post what waits, oldest first. A receiver that is down is soon given up until the next run."""
    outbox = writer.manifest.outbox
    writer.commit()
    write_tables(writer.folder, writer.manifest)  # the receiver may look an event up at once
    causes, in_a_row = [], 0
    for event_id in sorted(outbox, key=lambda event_id: _turn(outbox[event_id])):
        stored = outbox[event_id].message
        message = {column: None if stored.get(column) == "" else stored.get(column) for column in EVENT_COLUMNS}
        try:
            webhook.post(event_id, message)
        except SbcError as error:
            causes.append(error)
            outbox[event_id].refusals += isinstance(error, Refused)
            in_a_row += 1
            if not isinstance(error, Refused) or in_a_row == _REFUSALS_IN_A_ROW:
                break
        else:
            del outbox[event_id]
            metrics.events_delivered, in_a_row = metrics.events_delivered + 1, 0
            writer.commit_if_due()
    writer.commit()
    metrics.events_undelivered = len(outbox)
    if metrics.events_delivered:
        logger.info("%s: %s delivered", writer.folder, counted(metrics.events_delivered, "event"))
    if outbox:
        waiting = counted(len(outbox), "event")
        logger.error("%s: %s not delivered, and kept for the next run: %s", writer.folder, waiting, causes[-1])


def _turn(notice: Notice) -> tuple[object, ...]:
    """What the receiver has refused goes last, so that it cannot hold up the rest for ever."""
    return notice.refusals, *(notice.message.get(column) for column in ("start_time", "item", "start_frame"))
