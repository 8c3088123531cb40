"""`--notify`: delivering each event at least once. An event stays in the manifest's outbox until it is delivered.

The receiver's URL may hold a secret, so no message, log record or traceback shows any part of it.
"""

import json
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from urllib.parse import unquote

import msgspec
import urllib3
from urllib3.exceptions import HTTPError, LocationParseError, NewConnectionError, SSLError

from dask_sbc import __version__
from dask_sbc.cluster.metrics import Metrics
from dask_sbc.cluster.runner import Job
from dask_sbc.config import setting
from dask_sbc.errors import SbcError, counted
from dask_sbc.store.result_tables import write_tables
from dask_sbc.store.results_manifest import EVENT_COLUMNS, OutboxEntry, ResultsManifest
from dask_sbc.store.writer import Writer

logger = logging.getLogger(__name__)
_REFUSALS_IN_A_ROW = 3
_RETRIES = urllib3.Retry(
    total=2,
    backoff_factor=0.5,
    allowed_methods=["POST"],
    status_forcelist=[408, 429, 500, 502, 503, 504],
    raise_on_status=False,
    respect_retry_after_header=False,  # it may ask for hours, and the next run tries again anyway
)
_CAUSES = {  # in this order, since the first is a subclass of the last
    NewConnectionError: "cannot be reached",
    SSLError: "has no TLS certificate that is trusted here",
    urllib3.exceptions.TimeoutError: "did not answer in time",
}
_LOGGERS = "urllib3.connection", "urllib3.connectionpool", "urllib3.poolmanager", "urllib3.util.retry"


class DeliveryRefused(SbcError):
    """The receiver answered, with a status other than 2xx."""


class Webhook:
    """A receiver at an http or https URL. A login in the URL is sent as basic authentication."""

    def __init__(self, url: str) -> None:
        parts = urllib3.util.Url()
        if isinstance(url, str) and url.isprintable() and " " not in url:
            with suppress(LocationParseError):
                parts = urllib3.util.parse_url(url)
        if parts.scheme not in ("http", "https") or not parts.host:
            raise SbcError("--notify must be a URL that begins with http:// or https://, with a valid host and port")
        self._url = parts._replace(auth=None).url
        self._headers = {"Content-Type": "application/json"} | urllib3.make_headers(
            user_agent=f"dask-sbc/{__version__}",
            basic_auth=parts.auth and unquote(parts.auth + ":" * (":" not in parts.auth), "latin-1"),
        )

    def post(self, key: str, message: Mapping[str, object]) -> None:
        """Post JSON with this idempotency `key`. Raise `SbcError` unless the receiver answers with a status of 2xx."""
        with _without_urllib3_logs(), urllib3.PoolManager(retries=_RETRIES, timeout=setting("notify-timeout")) as pool:
            try:
                response = pool.request(
                    "POST",
                    self._url,
                    body=json.dumps(message).encode(),
                    headers=self._headers | {"Idempotency-Key": key},
                    redirect=False,
                    preload_content=False,
                )
            except HTTPError as error:
                reason = getattr(error, "reason", error)
                cause = next((text for kind, text in _CAUSES.items() if isinstance(reason, kind)), "broke off")
                raise SbcError(f"the receiver {cause}") from None
            response.close()
        if not 200 <= response.status < 300:
            raise DeliveryRefused(f"the receiver answered with the status {response.status}")


@contextmanager
def _without_urllib3_logs() -> Iterator[None]:
    """Drop what urllib3 logs in this thread, since it names the URL."""
    thread = threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    for name in _LOGGERS:
        logging.getLogger(name).addFilter(is_from_another_thread)
    try:
        yield
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(is_from_another_thread)


def announce(manifest: ResultsManifest, names: Iterable[str]) -> None:
    """Put these items' new events into the outbox, and update those that are already in it."""
    for name in names:
        announced = set(manifest.announced.get(name, ()))
        for row in manifest.event_rows([name]):
            message = dict(zip(EVENT_COLUMNS, row, strict=True))
            event_id = str(message["id"])
            if event_id in manifest.outbox:
                manifest.outbox[event_id].message = message
            elif event_id not in announced and not message["accepted"]:
                manifest.outbox[event_id] = OutboxEntry(message)
                manifest.announced[name] = [*manifest.announced.get(name, ()), event_id]
        manifest.scored[name] = msgspec.structs.replace(manifest.scored[name], has_news=False)


def send_events(job: Job, writer: Writer[ResultsManifest], webhook: Webhook) -> None:
    """Put the new events of all items into the outbox, and deliver what is in it. This starts no cluster."""
    manifest = writer.manifest
    announce(manifest, [scored.item.name for scored in manifest.scored_with(lambda status: status.has_news)])
    if manifest.outbox:
        if job.has_started:
            job.run.begin("Notifying", 1)
        _deliver(writer, webhook, job.metrics)


def _deliver(writer: Writer[ResultsManifest], webhook: Webhook, metrics: Metrics) -> None:
    """Post the outbox, oldest first. Stop if the receiver cannot be reached, or refuses several events in a row."""
    outbox = writer.manifest.outbox
    writer.commit()
    write_tables(writer.folder, writer.manifest)  # the receiver may look an event up at once
    causes, in_a_row = [], 0
    for event_id in sorted(outbox, key=lambda event_id: _delivery_order(outbox[event_id])):
        stored = outbox[event_id].message
        message = {column: None if stored.get(column) == "" else stored.get(column) for column in EVENT_COLUMNS}
        try:
            webhook.post(event_id, message)
        except SbcError as error:
            causes.append(error)
            outbox[event_id].refusals += isinstance(error, DeliveryRefused)
            in_a_row += 1
            if not isinstance(error, DeliveryRefused) or in_a_row == _REFUSALS_IN_A_ROW:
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


def _delivery_order(notice: OutboxEntry) -> tuple[object, ...]:
    """Events that were refused go last, so that they cannot block the others."""
    return notice.refusals, *(notice.message.get(column) for column in ("start_time", "item", "start_frame"))
