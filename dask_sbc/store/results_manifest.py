"""The manifest of a results store. Its items' events keep their ids and deliveries when they are scored again."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, Literal

import msgspec
from msgspec.structs import astuple, replace

from dask_sbc.errors import SbcError
from dask_sbc.media.source import Source
from dask_sbc.store.event_ids import match_events, split_off, utc_text, with_ids, with_times
from dask_sbc.store.extents import Event
from dask_sbc.store.folder import Folder
from dask_sbc.store.identity import WithItems
from dask_sbc.store.records import Item
from dask_sbc.store.result_rows import ResultRow, RowStatus, Scoring
from dask_sbc.store.rows import Rows
from dask_sbc.store.rules import Rules

SUMMARY_COLUMNS = ["item", "status", "ges_lower", "ges_upper", "score", "threshold", "flagged", "message"]
SUMMARY_COLUMNS += ["reference", "reference_state", "start_time"]
EVENT_COLUMNS = ["item", *Event._fields[:-1], "current", "camera", "rule"]
Keep = Literal["all", "events"]
_MOST_BRIEF = 256
STRONGEST_PARTS = 3
"""Of an event that goes on in later files, so many of those parts are shown with it, and accepted with it."""
OWN_REFERENCES = "self"
"""The folder of the temporary references of --self, where each item is scored against itself."""
SEGMENTS = "segments"
"""The folder into which `watch` records a stream."""


class RememberedOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """The options of `score` that later runs into the same output inherit, since omitting them would change results."""

    threshold: float | None = None
    false_alarm_rate: float | None = None
    shape_prior: str | None = None
    size: int | None = None
    fps: float | None = None
    mirror: bool | None = None
    ignore: str | None = None
    rules: str | None = None
    name_time: str | None = None
    time_zone: str | None = None


class EventHistory(msgspec.Struct, frozen=True):
    """An item's earlier events. An event that is found at the same place inherits the id.

    The `past` events stay listed even if they are not found again. The `provisional` ones are then dropped, unless
    they were accepted. The `withdrawn` ones were dropped after they had been delivered, and are not listed.
    """

    past: list[Event] = []
    provisional: list[Event] = []
    withdrawn: list[Event] = []


class OutboxEntry(msgspec.Struct):
    """The row of an event that is yet to be delivered, and how often its receiver has refused it or not answered."""

    message: dict[str, Any]
    refusals: int = 0


class ResultsManifest(WithItems, msgspec.Struct, dict=True):
    """The manifest of results. An item is both `scored` and `failed` if it has a result and a later attempt failed.

    A *mark* is an event's id, a space, and the key of one of the last run's `receivers`. The `outbox` holds events by
    mark until they are delivered. `announced` has the marks of each item that are there or were delivered, and the
    bare ids of events that no receiver is to get. `camera` is the name of the sources' folder under --per-folder.
    `is_joined` says whether the rows' links to other files are up to date. `brief` has the latest items' events that
    are shorter than a rule demands. They are listed only if the next file continues them. `is_learned` says
    whether a run with --learn has written here. `reference_zone` is the --time-zone of the last reference's fit.
    `retention` has the seconds and bytes for which a stream's SEGMENTS are kept.
    """

    KIND: ClassVar[str] = "results"
    FORMAT_VERSION: ClassVar[int] = 3

    scorings: dict[str, Scoring] = {}
    scored: Rows[ResultRow] = msgspec.field(default_factory=Rows)
    histories: Rows[EventHistory] = msgspec.field(default_factory=Rows)
    announced: Rows[list[str]] = msgspec.field(default_factory=Rows)
    outbox: dict[str, OutboxEntry] = {}
    camera: str = ""
    keep: Keep = "all"
    options: RememberedOptions = RememberedOptions()
    is_joined: bool = True
    receivers: list[str] = []
    rules: Rules = Rules()
    brief: dict[str, list[Event]] = {}
    is_learned: bool = False
    reference_zone: str | None = None
    retention: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if not self.used_scorings() <= self.scorings.keys():
            raise ValueError("an item names a scoring that is not listed")

    @property
    def rows(self) -> Rows[ResultRow]:
        return self.scored

    @property
    def zone(self) -> str | None:
        """The time zone in which messages and the report give times."""
        return self.options.time_zone or self.rules.zone or self.reference_zone

    def status_counts(self) -> dict[RowStatus, int]:
        """The number of scored items of each status. No row is read for it."""
        return {RowStatus._make(tag): number for tag, number in self.scored.tally.items()}

    def used_scorings(self) -> set[str]:
        return {status.scoring for status in self.status_counts()}

    def row_of(self, source: Source) -> ResultRow | None:
        """A source's row, unless the source has changed since it was scored."""
        row = self.scored.get(source.name)
        return row if row and row.item.source == source else None

    def is_of_fit(self, row: ResultRow, model: str) -> bool:
        """Whether an item is footage of the fit with this model, and not of the view that the camera had before."""
        is_other_view = row.predates_fit and any(one.fault for one in row.events or ())
        return self.scorings[row.scoring].has_model(model) and not is_other_view

    def scored_with(self, wanted: Callable[[RowStatus], bool]) -> Iterator[ResultRow]:
        return self.scored.having(lambda tag: wanted(RowStatus._make(tag)))

    def summary_rows(self, names: Iterable[str]) -> Iterator[list[object]]:
        """The SUMMARY_COLUMNS of each of these items."""
        for name in names:
            row, cause = self.scored.get(name), self.failed.get(name)
            if row is None:
                yield [name, "failed", None, None, None, None, False, cause, "", "", ""]
                continue
            notes = row.item.loss, cause and f"the result is from an earlier run; the latest failed: {cause}"
            figures = row.lower, row.upper, row.score, row.threshold, row.flagged
            reference = self.scorings[row.scoring].reference or ""
            yield [name, "ok", *figures, "; ".join(filter(None, notes)), reference, row.state, utc_text(row.start_time)]

    def event_rows(self, names: Iterable[str]) -> Iterator[list[object]]:
        """The EVENT_COLUMNS of each event that begins in these items."""
        for row in filter(None, map(self.scored.get, names)):
            current = {event.id for event in row.events or ()}
            for event in (one for one in self._events(row) if one.id not in row.continues):
                yield [row.item.name, *row.whole(event)[:-1], event.id in current, self.camera, event.rule]

    def undelivered(self) -> list[str]:
        """The ids of the events that some receiver has yet to get."""
        return sorted({mark.partition(" ")[0] for mark in self.outbox})

    def events_of(self, name: str) -> list[Event]:
        """A scored item's current events, and then those that only an earlier scoring found."""
        return self._events(self.scored[name])

    def scored_since(self, name: str, folder: Folder) -> datetime | None:
        row = self.scored[name]  # an item whose events a killed run has not announced has no age yet
        return None if row.tag.awaits_events else row.scored_since(folder)

    def find_event(self, event_id: str) -> tuple[ResultRow, Event]:
        """Return the row of the item that has the event with this id, and the event."""
        for row in self.scored.values():
            for event in self._events(row):
                if event.id == event_id:
                    return row, event
        raise SbcError(f"no event has the id {event_id!r}; events.csv lists the ids")

    def parts_after(self, event_id: str) -> list[tuple[ResultRow, Event]]:
        """The parts of an event that lie in later files, each with its item's row. The strongest come first."""
        rows = self.scored.among(self._continued_in.get(event_id, ())).values()
        parts = [(row, one) for row in rows for one in self._events(row) if row.continues.get(one.id) == event_id]
        return sorted(parts, key=lambda part: -part[1].peak_score)

    def later_peak(self, row: ResultRow, event_id: str) -> tuple[Item, Event] | None:
        """The item and the part of a row's event in which it is strongest, if that is a later one."""
        parts = self.parts_after(event_id) if event_id in row.peaks else []
        return next(((later.item, part) for later, part in parts if part.peak_score == row.peaks[event_id]), None)

    @cached_property
    def _continued_in(self) -> dict[str, list[str]]:
        """The names of the items in which each event goes on."""
        names = defaultdict(list)
        for name, row in self.with_events().items():
            for first in row.continues.values():
                names[first].append(name)
        return names

    @cached_property
    def _begun_in(self) -> dict[str, str]:
        """The name of the item of each event that goes on in later files, until its marks have been passed on."""
        return {first: name for name, row in self.with_events().items() for first in row.ends}

    def _drop_links(self) -> None:
        for cached in "_continued_in", "_begun_in":
            vars(self).pop(cached, None)

    def link(self, name: str, continues: dict[str, str], ends: dict[str, float], peaks: dict[str, float]) -> None:
        """Store which events of an item are parts of earlier ones, and which go on in later files."""
        self.scored[name] = replace(self.scored[name], continues=continues, ends=ends, peaks=peaks, has_news=True)
        self._drop_links()

    def with_events(self) -> dict[str, ResultRow]:
        """By name, the rows that are flagged or have earlier events."""
        flagged = {row.item.name: row for row in self.scored_with(lambda status: status.flagged)}
        return flagged | self.scored.among(self.histories)

    def enter(self, row: ResultRow) -> None:
        """Add a row whose events are yet to be found, or replace an earlier row of the same item.

        If its scoring or content has changed, its events become `past`. Otherwise they become `provisional`, as do
        those below the old threshold.
        """
        name = row.item.name
        if (old := self.scored.get(name)) is not None:
            self._pass_on(old, with_waiting=False)
            self.brief.pop(name, None)
            history = self.histories.pop(name, EventHistory())
            events, stay = [*history.provisional, *(old.events or ())], list[Event]()
            if (old.scoring, old.item.digest) != (row.scoring, row.item.digest):
                stay = [e for e in events if e not in history.provisional or e.peak_score > (old.threshold or 0)]
            self._put_history(name, history.past + stay, [e for e in events if e not in stay], history.withdrawn)
            is_refitted = old.predates_fit or not self.scorings[old.scoring].has_model(self.scorings[row.scoring].model)
            predates_fit = is_refitted and old.item.digest == row.item.digest
            row = replace(row, start_time=old.start_time or row.start_time, predates_fit=predates_fit)
        self._put(row := replace(row, is_ruled=bool(self.rules.rules)))
        if name in self.histories and not row.flagged:
            self.set_events(name, [])

    def set_rules(self, rules: Rules) -> None:
        """Store the rules. If they have changed, mark all items for a new search for events."""
        if rules != self.rules:
            self.rules = rules
            for row in list(self.scored.values()):
                self.enter(replace(row, events=None))

    def set_events(self, name: str, found: Sequence[Event]) -> None:
        """Store the events found in an item. Each inherits its id from the item's history, or gets a new one."""
        row, history = self.scored[name], self.histories.pop(name, EventHistory())
        events, unmatched = match_events(found, known := history.provisional + history.past + history.withdrawn)
        events = with_times(with_ids(events, row.item, unmatched, self.camera), row.start_time)
        delivered_marks = [mark for mark in self.announced.get(name, ()) if mark not in self.outbox]
        for part, whole in split_off(events, known):
            self.copy_marks(delivered_marks, whole.id, name, part.id)
        brief = [event for event in events if not self.rules.is_long_enough(event.rule, event.seconds)]
        unlisted, past_ids = unmatched + brief, {event.id for event in history.past}
        past = [event for event in unlisted if event.accepted or event.id in past_ids]
        delivered = [event for event in unlisted if event not in past and self._cancel_delivery(name, event.id)]
        self._put_history(name, with_times(past, row.start_time), [], delivered)
        self.brief.pop(name, None)
        if brief and row.start_time:
            kept = sorted((self.brief | {name: brief}).items(), key=lambda pair: pair[1][0].start_time)
            self.brief, self.is_joined = dict(kept[-_MOST_BRIEF:]), False
        self._put(replace(row, events=[event for event in events if event not in brief]))

    def confirm(self, name: str, event: Event) -> None:
        """List a `brief` event, which has proved to be part of a long one."""
        self.brief[name].remove(event)
        if not self.brief[name]:
            del self.brief[name]
        history = astuple(self.histories.pop(name, EventHistory()))
        self._put_history(name, *([one for one in events if one.id != event.id] for events in history))
        self._put(replace(row := self.scored[name], events=[*(row.events or ()), event]))

    def set_accepted(self, event_id: str, accepted: bool) -> None:
        """Mark an event and its later parts."""
        parts = [self.find_event(event_id), *self.parts_after(event_id)]
        ids = {event.id for _, event in parts}
        for row, event in parts:
            if accepted:
                self._cancel_delivery(row.item.name, event.id)
            self._rewrite_events(row, lambda own: [e._replace(accepted=accepted) if e.id in ids else e for e in own])

    def set_start_time(self, name: str, time: datetime) -> None:
        self._rewrite_events(replace(self.scored[name], start_time=time), lambda events: with_times(events, time))
        if self.rules.rules:
            self.enter(replace(self.scored[name], events=None))

    def rename(self, name: str, item: Item) -> None:
        tables: list[Any] = [self.histories, self.announced, self.brief]
        for table in tables:
            if name in table:
                table[item.name] = table.pop(name)
        for mark in self.outbox.keys() & self.announced.get(item.name, ()):
            self.outbox[mark].message["item"] = item.name
        self._put(replace(self.scored.pop(name), item=item))
        self._drop_links()

    def remove(self, name: str) -> None:
        """Delete an item's row and history. Its events that wait in the outbox are still delivered."""
        if (row := self.scored.get(name)) and (row.ends or row.continues):
            self.is_joined = False
            self._pass_on(row, with_waiting=True)
        for table in self.scored, self.histories, self.announced, self.brief:
            table.pop(name, None)

    def is_worth_keeping(self, name: str) -> bool:
        return self.scored[name].flagged or name in self.histories

    def copy_marks(self, marks: Iterable[str], from_id: str, name: str, to_id: str) -> None:
        """Give those of `marks` that are of one event to another, of the item `name`, which is then no news."""
        if own := {mark.replace(from_id, to_id) for mark in marks if mark.startswith(from_id)}:
            self.announced[name] = sorted(own.union(self.announced.get(name, ())))

    def _pass_on(self, row: ResultRow, with_waiting: bool) -> None:
        """Give the marks of the long events in this row to all their later parts, which are no news if they split off.

        Marks that are still in the outbox are passed only `with_waiting`.
        """
        for first in (*row.ends, *row.continues.values()):
            if (head := self._begun_in.pop(first, None)) is not None:
                marks = [mark for mark in self.announced.get(head, ()) if with_waiting or mark not in self.outbox]
                for later, part in self.parts_after(first):
                    self.copy_marks(marks, first, later.item.name, part.id)

    def _cancel_delivery(self, name: str, event_id: str) -> bool:
        """Take an event out of the outbox, and return whether any receiver has got it already."""
        marks = [mark for mark in self.announced.get(name, ()) if mark.startswith(event_id)]
        if waiting := [mark for mark in marks if self.outbox.pop(mark, None)]:
            self.announced[name] = [mark for mark in self.announced[name] if mark not in waiting]
        return len(marks) > len(waiting)

    def _events(self, row: ResultRow) -> list[Event]:
        history = self.histories.get(row.item.name, EventHistory())
        return [*(row.events or ()), *history.provisional, *history.past]

    def _rewrite_events(self, row: ResultRow, rewrite: Callable[[list[Event]], list[Event]]) -> None:
        if old := self.histories.get(row.item.name):
            self._put_history(row.item.name, rewrite(old.past), rewrite(old.provisional), old.withdrawn)
        self._put(replace(row, events=row.events and rewrite(row.events)))

    def _put_history(self, name: str, *events: list[Event]) -> None:
        if any(events):
            self.histories[name] = EventHistory(*events)

    def _put(self, row: ResultRow) -> None:
        old = self.scored.get(row.item.name, row)
        self.is_joined &= not (row.start_time and (row.events or old.events))
        self.scored[row.item.name] = replace(row, has_news=bool(self._events(row)))
