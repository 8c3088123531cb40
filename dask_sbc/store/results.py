"""Results: for each item its maps, and for each window its regions, bounds and frame scores."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, get_type_hints

import msgspec

from dask_sbc.errors import SbcError, attempt
from dask_sbc.store.contents import Contents, State
from dask_sbc.store.display import table
from dask_sbc.store.events import recognise, utc_text, with_ids, with_times
from dask_sbc.store.extents import Event
from dask_sbc.store.failures import WithFailures
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of, read_manifest
from dask_sbc.store.result import Result, Scored
from dask_sbc.store.tables import write_csv

if TYPE_CHECKING:
    import pandas as pd

SUMMARY_COLUMNS = ["item", "status", "ges_lower", "ges_upper", "score", "threshold", "flagged", "message"]
SUMMARY_COLUMNS += ["reference", "reference_state", "start_time"]
_SHOWN = SUMMARY_COLUMNS.index("reference")
EVENT_COLUMNS = ["item", *Event._fields, "current", "camera"]


class Scoring(msgspec.Struct, frozen=True):
    """What items were scored against: a reference's URL, or None for themselves; and a shape prior's URL.

    `outliers` has the score of each picture that stands out from the rest of the reference.
    """

    reference: str | None
    shape_prior: str | None
    outliers: dict[str, float] = {}


class History(msgspec.Struct):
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
    are delivered. `camera` is the name of the sources' folder under --per-folder.
    """

    KIND: ClassVar[str] = "results"
    FORMAT_VERSION: ClassVar[int] = 2

    scorings: dict[str, Scoring] = {}
    scored: dict[str, Scored] = {}
    histories: dict[str, History] = {}
    announced: dict[str, list[str]] = {}
    outbox: dict[str, Notice] = {}
    forgotten: dict[str, Forgotten] = {}
    camera: str = ""

    def __post_init__(self) -> None:
        if not {scored.scoring for scored in self.scored.values()} <= self.scorings.keys():
            raise ValueError("an item names a scoring that is not listed")

    def summary_rows(self) -> Iterator[list[object]]:
        for name in sorted(self.scored.keys() | self.failed.keys()):
            if name not in self.scored:
                yield [name, "failed", None, None, None, None, False, self.failed[name], "", "", ""]
            else:
                done = self.scored[name]
                figures = done.lower, done.upper, done.score, done.threshold, done.flagged
                reference = self.scorings[done.scoring].reference or ""
                yield [name, "ok", *figures, self.message(name), reference, done.state, utc_text(done.start_time)]

    def message(self, name: str) -> str:
        """What a reader of a scored item's row should know."""
        cause = self.failed.get(name)
        kept = cause and f"the result is from an earlier run; the latest failed: {cause}"
        return "; ".join(filter(None, [self.scored[name].item.loss, kept]))

    def event_rows(self, names: Iterable[str] | None = None) -> Iterator[list[object]]:
        for name in sorted(self.scored if names is None else names):
            current = {event.id for event in self.scored[name].events or ()}
            yield from ([name, *event, event.id in current, self.camera] for event in self.events_of(name))

    def events_of(self, name: str) -> list[Event]:
        """A scored item's current events, and then those that only an earlier scoring found."""
        history = self.histories.get(name, History(""))
        return [*(self.scored[name].events or ()), *history.provisional, *history.past]

    def find_event(self, event_id: str) -> tuple[Scored, Event]:
        """The event with this id, and its item's row."""
        for name, scored in self.scored.items():
            for event in self.events_of(name):
                if event.id == event_id:
                    return scored, event
        raise SbcError(f"no event has the id {event_id!r}; events.csv lists the ids")

    def set_accepted(self, event_id: str, accepted: bool) -> None:
        scored, event = self.find_event(event_id)
        if accepted:
            self.outbox.pop(event_id, None)
        history = self.histories.get(scored.item.name, History(""))
        for events in scored.events or [], history.provisional, history.past:
            if event in events:
                events[events.index(event)] = event._replace(accepted=accepted)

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
        self.scored[name] = scored
        if name in self.histories and not scored.flagged:
            self.set_events(name, [])

    def withdraw(self, name: str, keep_events: bool = False) -> None:
        """Take out an item's row, and remember its events for when it is entered again."""
        scored = self.scored.pop(name)
        history = self.histories.pop(name, History(scored.item.digest))
        history.provisional += scored.events or ()
        if keep_events:
            history.past, history.provisional = history.past + history.provisional, []
        if history.past or history.provisional:
            self.histories[name] = history

    def set_events(self, name: str, found: Sequence[Event]) -> None:
        scored = self.scored[name]
        history = self.histories.pop(name, History(scored.item.digest))
        events, left = recognise(found, history.provisional + history.past)
        events = with_times(with_ids(events, scored.item, left, self.camera), scored.start_time)
        self.scored[name] = msgspec.structs.replace(scored, events=events)
        if past := [event for event in left if event.accepted or event in history.past]:
            self.histories[name] = History(history.digest, with_times(past, scored.start_time))

    def set_start_time(self, name: str, time: datetime) -> None:
        scored = self.scored[name]
        events = scored.events and with_times(scored.events, time)
        self.scored[name] = msgspec.structs.replace(scored, start_time=time, events=events)
        if history := self.histories.get(name):
            history.past, history.provisional = with_times(history.past, time), with_times(history.provisional, time)

    def rename(self, old: str, new: str) -> None:
        """Drop the row of a file that is scored under a new name too, and hand its events' ids to that."""
        self.withdraw(old, keep_events=self.scored[old].scoring != self.scored[new].scoring)
        history, announced, scored = self.histories.get(old), self.announced.get(old), self.scored[new]
        self.remove(old)
        if history and history.digest == scored.item.digest:
            self.histories[new] = history
            if announced:
                self.announced.setdefault(new, []).extend(announced)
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
        self._names = dict.fromkeys(sorted(self._manifest.scored))

    def __getitem__(self, name: str) -> Result:
        if name not in self._names:
            raise KeyError(f"{name} failed: {self.failed[name]}" if name in self.failed else name)
        scored = self._manifest.scored[name]
        if scored.state not in self._references:
            self._references[scored.state] = State(self._folder, scored.state).read()
        return Result(self._folder, scored, self._references[scored.state])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @cached_property
    def summary(self) -> "pd.DataFrame":
        """One row for each item, as in summary.csv."""
        import pandas as pd

        rows = pd.DataFrame(self._manifest.summary_rows(), columns=SUMMARY_COLUMNS)
        return rows.astype(dict.fromkeys(["ges_lower", "ges_upper", "score", "threshold"], float))

    @cached_property
    def events(self) -> "pd.DataFrame":
        """One row for each event, as in events.csv."""
        import pandas as pd

        rows = pd.DataFrame(self._manifest.event_rows(), columns=EVENT_COLUMNS)
        return rows.astype(get_type_hints(Event) | {"current": bool})

    def __repr__(self) -> str:
        return f"<Results of {len(self)} items at {self.url}>"

    def _repr_html_(self) -> str:
        """Failures first, then the most irregular."""
        scores = {name: self._manifest.scored[name].score for name in self}
        rows = sorted(self._manifest.summary_rows(), key=lambda row: -scores.get(str(row[0]), float("inf")))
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


def write_tables(folder: Folder, manifest: ResultsManifest) -> None:
    """The CSV files, which repeat the manifest for other programs."""
    write_csv(folder, "summary.csv", SUMMARY_COLUMNS, manifest.summary_rows())
    write_csv(folder, "events.csv", EVENT_COLUMNS, manifest.event_rows())
