"""The rows of results, and how an item's events keep their ids from one scoring to the next."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, ClassVar, Literal

import msgspec

from dask_sbc.errors import SbcError
from dask_sbc.store.events import recognise, utc_text, with_ids, with_times
from dask_sbc.store.extents import Event
from dask_sbc.store.failures import WithFailures
from dask_sbc.store.result import Scored, Standing
from dask_sbc.store.rows import Rows

SUMMARY_COLUMNS = ["item", "status", "ges_lower", "ges_upper", "score", "threshold", "flagged", "message"]
SUMMARY_COLUMNS += ["reference", "reference_state", "start_time"]
EVENT_COLUMNS = ["item", *Event._fields, "current", "camera"]
Keep = Literal["all", "events"]
OWN_REFERENCES = "self"
"""The folder in which each item is its own reference while it is scored with --self."""


class Scoring(msgspec.Struct, frozen=True):
    """What items were scored against: a reference's URL, or None for themselves; and a shape prior's URL.

    `outliers` has the score of each picture that stands out from the rest of the reference.
    """

    reference: str | None
    shape_prior: str | None
    outliers: dict[str, float] = {}


class History(msgspec.Struct, frozen=True):
    """Events that an item with this `digest` had before, whose ids pass to the events that are found in their place.

    The `past` ones stay listed even if they are not found again. The `provisional` ones then go, unless accepted.
    """

    digest: str
    past: list[Event] = []
    provisional: list[Event] = []


class Notice(msgspec.Struct):
    """An event's row that waits for its receiver, and how often that has refused it."""

    message: dict[str, Any]
    refusals: int = 0


class Forgotten(msgspec.Struct, frozen=True):
    """The mark of a file that is not to be scored again. One that could not be read has no `digest`."""

    url: str
    revision: str
    digest: str | None


class ResultsManifest(WithFailures, msgspec.Struct):
    """An item is both `scored` and `failed` if a later attempt has failed. Its result then stands.

    `announced` has the ids of each item's events that were put into the `outbox`, which holds them by id until they
    are delivered. `camera` is the name of the sources' folder under --per-folder, and `keep` the latest --keep.
    """

    KIND: ClassVar[str] = "results"
    FORMAT_VERSION: ClassVar[int] = 2

    scorings: dict[str, Scoring] = {}
    scored: Rows[Scored] = msgspec.field(default_factory=Rows)
    histories: Rows[History] = msgspec.field(default_factory=Rows)
    announced: Rows[list[str]] = msgspec.field(default_factory=Rows)
    outbox: dict[str, Notice] = {}
    forgotten: Rows[Forgotten] = msgspec.field(default_factory=Rows)
    camera: str = ""
    keep: Keep = "all"

    def __post_init__(self) -> None:
        if not {standing.scoring for standing in self.standings()} <= self.scorings.keys():
            raise ValueError("an item names a scoring that is not listed")

    def standings(self) -> dict[Standing, int]:
        """How many scored items have each."""
        return {Standing._make(tag): count for tag, count in self.scored.tally.items()}

    def scored_with(self, wanted: Callable[[Standing], bool]) -> Iterator[Scored]:
        return self.scored.having(lambda tag: wanted(Standing._make(tag)))

    def names(self) -> list[str]:
        """Of the scored and the failed."""
        return sorted({*self.scored, *self.failed})

    def summary_rows(self, names: Iterable[str]) -> Iterator[list[object]]:
        for name in names:
            if (done := self.scored.get(name)) is None:
                yield [name, "failed", None, None, None, None, False, self.failed[name], "", "", ""]
            else:
                figures = done.lower, done.upper, done.score, done.threshold, done.flagged
                reference = self.scorings[done.scoring].reference or ""
                yield [name, "ok", *figures, self._message(done), reference, done.state, utc_text(done.start_time)]

    def _message(self, scored: Scored) -> str:
        """What a reader of a scored item's row should know."""
        cause = self.failed.get(scored.item.name)
        kept = cause and f"the result is from an earlier run; the latest failed: {cause}"
        return "; ".join(filter(None, [scored.item.loss, kept]))

    def event_rows(self, names: Iterable[str]) -> Iterator[list[object]]:
        for scored in filter(None, map(self.scored.get, names)):
            current = {event.id for event in scored.events or ()}
            yield from ([scored.item.name, *event, event.id in current, self.camera] for event in self._events(scored))

    def events_of(self, name: str) -> list[Event]:
        """A scored item's current events, and then those that only an earlier scoring found."""
        return self._events(self.scored[name])

    def _events(self, scored: Scored) -> list[Event]:
        history = self.histories.get(scored.item.name, History(""))
        return [*(scored.events or ()), *history.provisional, *history.past]

    def find_event(self, event_id: str) -> tuple[Scored, Event]:
        """The event with this id, and its item's row."""
        for scored in self.scored.values():
            for event in self._events(scored):
                if event.id == event_id:
                    return scored, event
        raise SbcError(f"no event has the id {event_id!r}; events.csv lists the ids")

    def set_accepted(self, event_id: str, accepted: bool) -> None:
        scored, event = self.find_event(event_id)
        if accepted:
            self.outbox.pop(event_id, None)
        self._rewrite_events(
            scored, lambda events: [e._replace(accepted=accepted) if e == event else e for e in events]
        )

    def enter(self, scored: Scored) -> None:
        """Put in a row whose events are yet to be found. Those of another scoring of the same content stay listed."""
        name = scored.item.name
        if (old := self.scored.get(name)) is not None:
            self.withdraw(name, keep_events=old.scoring != scored.scoring)
            if old.item.digest != scored.item.digest:
                self.announced.pop(name, None)
            elif old.start_time is not None:
                scored = msgspec.structs.replace(scored, start_time=old.start_time)
        if name in self.histories and self.histories[name].digest != scored.item.digest:
            del self.histories[name]
        self._put(scored)
        if name in self.histories and not scored.flagged:
            self.set_events(name, [])

    def withdraw(self, name: str, keep_events: bool = False) -> None:
        """Take out an item's row, and remember its events for when it is entered again."""
        scored = self.scored.pop(name)
        history = self.histories.pop(name, History(scored.item.digest))
        past, provisional = history.past, [*history.provisional, *(scored.events or ())]
        if keep_events:
            past, provisional = past + provisional, []
        if past or provisional:
            self.histories[name] = History(history.digest, past, provisional)

    def set_events(self, name: str, found: Sequence[Event]) -> None:
        scored = self.scored[name]
        history = self.histories.pop(name, History(scored.item.digest))
        events, left = recognise(found, history.provisional + history.past)
        events = with_times(with_ids(events, scored.item, left, self.camera), scored.start_time)
        if past := [event for event in left if event.accepted or event in history.past]:
            self.histories[name] = History(history.digest, with_times(past, scored.start_time))
        self._put(msgspec.structs.replace(scored, events=events))

    def set_start_time(self, name: str, time: datetime) -> None:
        scored = msgspec.structs.replace(self.scored[name], start_time=time)
        self._rewrite_events(scored, lambda events: with_times(events, time))

    def _rewrite_events(self, scored: Scored, rewrite: Callable[[list[Event]], list[Event]]) -> None:
        if history := self.histories.get(scored.item.name):
            self.histories[scored.item.name] = History(
                history.digest, *map(rewrite, (history.past, history.provisional))
            )
        self._put(msgspec.structs.replace(scored, events=scored.events and rewrite(scored.events)))

    def _put(self, scored: Scored) -> None:
        self.scored[scored.item.name] = msgspec.structs.replace(scored, has_news=bool(self._events(scored)))

    def rename(self, old: str, new: str) -> None:
        """Drop the row of a file that is scored under a new name too, and hand its events' ids to that."""
        self.withdraw(old, keep_events=self.scored[old].scoring != self.scored[new].scoring)
        history, announced, scored = self.histories.get(old), self.announced.get(old), self.scored[new]
        self.remove(old)
        if history and history.digest == scored.item.digest:
            self.histories[new] = history
            if announced:
                self.announced[new] = [*self.announced.get(new, ()), *announced]
            self._put(scored)
            if scored.events is not None or not scored.flagged:
                self.set_events(new, scored.events or [])

    def remove(self, name: str) -> None:
        """Take out all that is known of an item. What waits in the outbox is still delivered."""
        self.forget_failure(name)
        for by_name in self.scored, self.histories, self.announced:
            by_name.pop(name, None)
