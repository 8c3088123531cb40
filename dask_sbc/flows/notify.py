"""`--notify`: delivering each event to each receiver at least once. Until then it waits in the manifest's outbox."""

import logging
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
from msgspec.structs import replace

from dask_sbc.cluster.runner import Job
from dask_sbc.errors import SbcError, attempt, counted
from dask_sbc.flows.messages import Message, digest, inert, sentence, still
from dask_sbc.flows.receivers import Busy, Receiver, Refused, Unanswered, receivers_of
from dask_sbc.media.drawing import box_overlay, picture_bytes
from dask_sbc.media.start_times import zone_named
from dask_sbc.store.event_ids import utc_text
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of, read_manifest
from dask_sbc.store.result_tables import write_tables
from dask_sbc.store.results_manifest import EVENT_COLUMNS, OutboxEntry, ResultsManifest
from dask_sbc.store.writer import Writer, writing

logger = logging.getLogger(__name__)
_FAILURES_IN_A_ROW, _FIRST_PAUSE_SECONDS, _PATIENCE_SECONDS, _REST_SECONDS = 3, 0.5, 120.0, 30.0
_BURST, _BURST_SECONDS = 3, 60.0
"""For people, more than _BURST events become one digest, and `watch` sends at most _BURST messages in this time."""


def send_test_message(notify: str | Iterable[str]) -> None:
    """Send each receiver a message with a picture, to see that it arrives.

    Parameters
    ----------
    notify : str or iterable of str
        The addresses, as in `score`. If any does not take the message, an `SbcError` gives the causes.

    Examples
    --------
    >>> import dask_sbc as sbc
    >>> sbc.send_test_message("nowhere")
    Traceback (most recent call last):
    dask_sbc.errors.SbcError: --notify: the receiver is neither an http:// or https:// URL, nor an address of Apprise's
    """
    message = notice("", "test", "This is a test message from dask-sbc.") | {"title": "Test"}
    picture = picture_bytes(box_overlay(np.full((180, 320, 3), 128, np.uint8), 130, 50, 190, 150), "JPEG")
    outcomes = [attempt(receiver.send, message, picture) for receiver in receivers_of(notify)]
    if not outcomes or any(outcomes):
        raise SbcError("; ".join(map(str, filter(None, outcomes))) or "no receiver was named")


def notice(camera: str, fault: str, text: str) -> dict[str, Any]:
    """A status message, with the same columns as an event."""
    facts = {"id": f"n{uuid.uuid4().hex[:9]}", "kind": "notice", "fault": fault, "camera": camera or None}
    return dict.fromkeys(EVENT_COLUMNS) | facts | {"start_time": utc_text(datetime.now(UTC)), "text": text}


def address_to(manifest: ResultsManifest, receivers: Sequence[Receiver]) -> None:
    """Set the receivers of the outbox. Entries for dropped receivers are removed, and a new one gets all events."""
    keys = [receiver.key for receiver in receivers]
    for mark in [mark for mark in manifest.outbox if mark.partition(" ")[2] not in keys]:
        event_id, entry = mark.partition(" ")[0], manifest.outbox.pop(mark)
        name = entry.message["item"]
        if name in manifest.announced:
            manifest.announced[name] = [other for other in manifest.announced[name] if other != mark]
        if name not in manifest.scored:  # it cannot be announced again, so it passes to the new receivers
            for key in set(keys) - set(manifest.receivers):
                manifest.outbox[f"{event_id} {key}"] = OutboxEntry(entry.message)
    is_served, manifest.receivers = set(keys) <= set(manifest.receivers), keys
    if not is_served:
        announce(manifest, sorted(manifest.with_events()))


def announce(manifest: ResultsManifest, names: Iterable[str]) -> None:
    """Put these items' new events into the outbox, and update those that are already in it."""
    for name in names:
        for first in manifest.scored[name].ends:  # a file may arrive after the one in which its event goes on
            for later, part in manifest.parts_after(first):
                manifest.copy_marks(manifest.announced.get(later.item.name, ()), part.id, name, first)
        announced = set(manifest.announced.get(name, ()))
        for row in manifest.event_rows([name]):
            message = dict(zip(EVENT_COLUMNS, row, strict=True))
            # Against the fit of a new view, all earlier footage is of a moved camera.
            is_news = not (message["accepted"] or (message["fault"] and manifest.scored[name].predates_fit))
            for mark in (f"{message['id']} {key}" for key in manifest.receivers):
                if mark in manifest.outbox:
                    manifest.outbox[mark].message = message
                elif announced.isdisjoint([mark, message["id"]]) and is_news:
                    manifest.outbox[mark] = OutboxEntry(message)
                    manifest.announced[name] = [*manifest.announced.get(name, ()), mark]
        manifest.scored[name] = replace(manifest.scored[name], has_news=False)


def send_events(
    job: Job, writer: Writer[ResultsManifest], receivers: Sequence[Receiver], notices: Iterable[Message]
) -> None:
    """Put the new events of all items and the `notices` into the outbox, and deliver it. This starts no cluster."""
    manifest, metrics = writer.manifest, job.metrics
    announce(manifest, [scored.item.name for scored in manifest.scored_with(lambda status: status.has_news)])
    manifest.outbox |= {f"{one['id']} {key}": OutboxEntry(dict(one)) for one in notices for key in manifest.receivers}
    if manifest.outbox:
        if job.has_started:
            job.run.begin("Notifying", 1)
        writer.commit()
        write_tables(writer.folder, manifest)  # the receiver may look an event up at once
        metrics.events_delivered += _deliver(writer, receivers, metrics.is_endless)
    metrics.events_undelivered = len(manifest.undelivered())


def send_waiting(folder: Folder, receivers: Sequence[Receiver]) -> None:
    """Deliver what an earlier run has left in the outbox, if there are results."""
    if receivers and kind_of(folder) == ResultsManifest.KIND and read_manifest(folder, ResultsManifest).outbox:
        with writing(folder, ResultsManifest()) as writer:
            if not writer.manifest.receivers:  # format 2 names none. Other receivers may be another job's.
                address_to(writer.manifest, receivers)
            _deliver(writer, receivers, is_repeated=False)
            writer.commit()


def _deliver(writer: Writer[ResultsManifest], receivers: Sequence[Receiver], is_repeated: bool) -> int:
    """Returns the number of events that no longer wait."""
    manifest, waiting = writer.manifest, len(writer.manifest.undelivered())
    for receiver in receivers:
        with receiver.lock:  # cameras take turns, since they share its rate limit
            cause = _Delivery(writer, receiver, is_repeated).run()
        if cause:
            left = counted(sum(mark.endswith(receiver.key) for mark in manifest.outbox), "event")
            logger.error("%s: %s not delivered, and kept for the next run: %s", writer.folder, left, cause)
    if delivered := waiting - len(manifest.undelivered()):
        logger.info("%s: %s delivered", writer.folder, counted(delivered, "event"))
    return delivered


class _Delivery:
    """Sends one receiver its outbox entries, oldest first. If it `is_repeated`, as by `watch`, it never sleeps."""

    def __init__(self, writer: Writer[ResultsManifest], receiver: Receiver, is_repeated: bool) -> None:
        self._writer, self._outbox, self._receiver = writer, writer.manifest.outbox, receiver
        self._is_repeated, self._deadline = is_repeated, time.monotonic() + _PATIENCE_SECONDS * (not is_repeated)
        zone = writer.manifest.zone
        self._zone = zone_named(zone) if zone else None

    def run(self) -> SbcError | None:
        """Send until the receiver seems to be down. Return the latest error, if any."""
        receiver, cause, in_a_row = self._receiver, None, 0
        if self._is_repeated and time.monotonic() < receiver.resting_until:
            return None
        for marks in self._batches():
            if (error := self._send_patiently(marks)) is None:
                in_a_row = 0
                for mark in marks:
                    del self._outbox[mark]
                self._writer.commit_if_due()
                continue
            cause, in_a_row = error, in_a_row + isinstance(error, Refused)
            if isinstance(error, Refused | Unanswered):
                for mark in marks:
                    self._outbox[mark].refusals += 1
                if in_a_row < _FAILURES_IN_A_ROW and time.monotonic() < self._deadline:
                    continue
            if self._is_repeated:
                receiver.resting_until = max(receiver.resting_until, time.monotonic() + _REST_SECONDS)
            break
        return cause

    def _batches(self) -> list[list[str]]:
        """The marks of each message. Events that were refused go last, so that they cannot block the others."""

        def order(mark: str) -> tuple[object, ...]:
            refusals, event = self._outbox[mark].refusals, self._outbox[mark].message
            return refusals, event["start_time"] or "", event["item"] or "", event["start_frame"] or 0

        marks = sorted((mark for mark in self._outbox if mark.endswith(self._receiver.key)), key=order)
        if not self._receiver.is_for_people:
            return [[mark] for mark in marks]
        events = [mark for mark in marks if self._outbox[mark].message["item"]]
        notices = [[mark] for mark in marks if not self._outbox[mark].message["item"]]
        sent = self._receiver.sent[self._writer.folder.url]
        while sent and sent[0] < time.monotonic() - _BURST_SECONDS:
            sent.popleft()
        if not events or len(sent) >= _BURST:
            return notices
        batches = [events] if len(sent) + len(events) > _BURST else [[mark] for mark in events]
        sent.extend([time.monotonic()] * len(batches) * self._is_repeated)
        return notices + batches

    def _send_patiently(self, marks: list[str]) -> SbcError | None:
        """Wait for as long as a busy receiver asks, and try a few times if it does not say."""
        message, picture = self._message(marks)
        tries, failures = 0, min(self._outbox[mark].refusals for mark in marks)
        while True:
            if (pause := self._receiver.resting_until - time.monotonic()) > 0:
                if self._receiver.resting_until > self._deadline:
                    return Busy(f"{self._receiver.name} is busy, and asks for a pause of {pause:.0f} s")
                time.sleep(pause)
            try:
                self._receiver.send(message, picture, failures)
                return None
            except Busy as busy:
                self._receiver.resting_until = time.monotonic() + (busy.seconds or _FIRST_PAUSE_SECONDS * 2**tries)
                if (tries := tries + (not busy.seconds)) == _FAILURES_IN_A_ROW:
                    return busy
            except SbcError as error:
                return error

    def _message(self, marks: list[str]) -> tuple[Message, bytes | None]:
        events = []
        for stored in (self._outbox[mark].message for mark in marks):
            row = {column: None if stored.get(column) == "" else stored.get(column) for column in EVENT_COLUMNS}
            events.append(row | {"text": stored.get("text") or sentence(row, self._zone)})
        highest, picture = max(events, key=lambda event: event["peak_score"] or 0), None
        if not self._receiver.is_for_people:
            return highest, None
        manifest = self._writer.manifest
        if scored := highest["item"] and manifest.scored.get(highest["item"]):
            later = manifest.later_peak(scored, str(highest["id"]))
            with suppress(SbcError):  # the words must arrive even if the file has gone
                picture = still(later[0], later[1]._asdict()) if later else still(scored.item, highest)
        title = inert(highest["camera"] or "dask-sbc")
        return highest | {"title": title} | ({"text": digest(events)} if len(events) > 1 else {}), picture
