"""Results: for each item its maps, and for each window its regions, bounds and frame scores."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_type_hints

import msgspec

from dask_sbc.errors import SbcError, attempt
from dask_sbc.store.contents import Contents, State
from dask_sbc.store.display import table
from dask_sbc.store.events import recognise, utc_text, with_ids, with_times
from dask_sbc.store.extents import Event
from dask_sbc.store.failures import WithFailures
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of, read_manifest
from dask_sbc.store.result import Result, Scored, Standing
from dask_sbc.store.rows import Rows

if TYPE_CHECKING:
    import pandas as pd

SUMMARY_COLUMNS = ["item", "status", "ges_lower", "ges_upper", "score", "threshold", "flagged", "message"]
SUMMARY_COLUMNS += ["reference", "reference_state", "start_time"]
_SHOWN = SUMMARY_COLUMNS.index("reference")
EVENT_COLUMNS = ["item", *Event._fields, "current", "camera"]
Keep = Literal["all", "events"]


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


class Results(Mapping[str, Result]):
    """A mapping from item name to result. `failed` gives the cause for each item that could not be scored.

    An item is in both if it keeps the result of an earlier run. `undelivered` has the ids of the events that wait for
    a receiver.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._folder = Folder.at(location)
        self._manifest = read_manifest(self._folder, ResultsManifest)
        self._references: dict[str, Contents] = {}
        self.url, self.failed = self._folder.url, dict(self._manifest.failed)
        self.undelivered = sorted(self._manifest.outbox)

    def __getitem__(self, name: str) -> Result:
        if name not in self:
            raise KeyError(f"{name} failed: {self.failed[name]}" if name in self.failed else name)
        scored = self._manifest.scored[name]
        if scored.state not in self._references:
            self._references[scored.state] = State(self._folder, scored.state).read()
        return Result(self._folder, scored, self._references[scored.state])

    def __iter__(self) -> Iterator[str]:
        return iter(self._manifest.scored)

    def __contains__(self, name: object) -> bool:
        return name in self._manifest.scored

    def __len__(self) -> int:
        return len(self._manifest.scored)

    @cached_property
    def summary(self) -> "pd.DataFrame":
        """One row for each item, as in summary.csv."""
        import pandas as pd

        rows = pd.DataFrame(self._manifest.summary_rows(self._manifest.names()), columns=SUMMARY_COLUMNS)
        return rows.astype(dict.fromkeys(["ges_lower", "ges_upper", "score", "threshold"], float))

    @cached_property
    def events(self) -> "pd.DataFrame":
        """One row for each event, as in events.csv."""
        import pandas as pd

        rows = pd.DataFrame(self._manifest.event_rows(self), columns=EVENT_COLUMNS)
        return rows.astype(get_type_hints(Event) | {"current": bool})

    def __repr__(self) -> str:
        return f"<Results of {len(self)} items at {self.url}>"

    def _repr_html_(self) -> str:
        """Failures first, then the most irregular."""
        rows, column = list(self._manifest.summary_rows(self._manifest.names())), SUMMARY_COLUMNS.index("score")
        rows.sort(key=lambda row: -score if isinstance(score := row[column], float) else -math.inf)
        return table(repr(self)[1:-1], SUMMARY_COLUMNS[:_SHOWN], [row[:_SHOWN] for row in rows], len(rows))


def open_results(location: str | os.PathLike[str]) -> Results:
    """Open the results that `score` wrote.

    Parameters
    ----------
    location : path or URL
        The `output` of `score`.

    Returns
    -------
    Results
        A mapping from item name to `Result`, whose arrays are read lazily. Its `summary` is a table of all items, and
        its `failed` gives the cause for each item that could not be scored.

    Examples
    --------
    >>> import numpy as np
    >>> import dask_sbc as sbc
    >>> a, b = np.random.default_rng(0).integers(0, 256, (2, 48, 64, 3), np.uint8)
    >>> _ = sbc.score({"copy": a}, {"a": a, "b": b}, "results")
    >>> results = sbc.open_results("results")
    >>> list(results)
    ['copy']
    >>> 0 < results["copy"].ges_lower <= results["copy"].ges_upper
    True
    """
    return Results(location)


def cameras_in(parent: Folder) -> list[str]:
    """The names of the results stores directly in a folder that is no store itself. Damaged stores are among them."""
    if kind_of(parent) is not None:
        return []
    kinds = {name: attempt(kind_of, Folder(f"{parent.url}/{name}")) for name in parent.names() if name != "lost+found"}
    return [name for name, kind in kinds.items() if kind == ResultsManifest.KIND or isinstance(kind, SbcError)]


def results_in(folder: Folder) -> dict[str, Folder]:
    """Each camera's results in a folder that --per-folder has filled, or else the folder itself under the name ""."""
    if cameras := cameras_in(folder):
        return {name: folder / name for name in cameras}
    read_manifest(folder, ResultsManifest)
    return {"": folder}


def count_flagged(results: Results) -> int:
    return sum(count for standing, count in results._manifest.standings().items() if standing.flagged)
