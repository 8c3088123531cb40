"""Results: for each item its maps, and for each window its regions, bounds and frame scores."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import msgspec

from dask_sbc.errors import SbcError
from dask_sbc.store.contents import Contents, State
from dask_sbc.store.display import table
from dask_sbc.store.events import recognise, with_ids, with_times
from dask_sbc.store.extents import Event
from dask_sbc.store.failures import WithFailures
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.result import Result, Scored
from dask_sbc.store.tables import write_csv

if TYPE_CHECKING:
    import pandas as pd

SUMMARY_COLUMNS = ["item", "status", "ges_lower", "ges_upper", "score", "threshold", "flagged", "message"]
EVENT_COLUMNS = ["item", *Event._fields, "current"]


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


class ResultsManifest(WithFailures, msgspec.Struct):
    """An item is both `scored` and `failed` if a later attempt has failed. Its result then stands."""

    KIND: ClassVar[str] = "results"
    FORMAT_VERSION: ClassVar[int] = 2

    scorings: dict[str, Scoring] = {}
    scored: dict[str, Scored] = {}
    histories: dict[str, History] = {}

    def __post_init__(self) -> None:
        if not {scored.scoring for scored in self.scored.values()} <= self.scorings.keys():
            raise ValueError("an item names a scoring that is not listed")

    def summary_rows(self) -> Iterator[list[object]]:
        for name in sorted(self.scored.keys() | self.failed.keys()):
            if name not in self.scored:
                yield [name, "failed", None, None, None, None, False, self.failed[name]]
            else:
                done = self.scored[name]
                yield [name, "ok", done.lower, done.upper, done.score, done.threshold, done.flagged, self.message(name)]

    def message(self, name: str) -> str:
        """What a reader of a scored item's row should know."""
        cause = self.failed.get(name)
        kept = cause and f"the result is from an earlier run; the latest failed: {cause}"
        return "; ".join(filter(None, [self.scored[name].item.loss, kept]))

    def event_rows(self) -> Iterator[list[object]]:
        for name in sorted(self.scored):
            current = {event.id for event in self.scored[name].events or ()}
            yield from ([name, *event, event.id in current] for event in self.events_of(name))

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
        history = self.histories.get(scored.item.name, History(""))
        for events in scored.events or [], history.provisional, history.past:
            if event in events:
                events[events.index(event)] = event._replace(accepted=accepted)

    def enter(self, scored: Scored) -> None:
        """Put in a row whose events are yet to be found. Those of another scoring of the same content stay listed."""
        name = scored.item.name
        if name in self.scored:
            self.withdraw(name, keep_events=self.scored[name].scoring != scored.scoring)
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
        events = with_times(with_ids(events, scored.item, left), scored.start_time)
        self.scored[name] = msgspec.structs.replace(scored, events=events)
        if past := [event for event in left if event.accepted or event in history.past]:
            self.histories[name] = History(history.digest, with_times(past, scored.start_time))


class Results(Mapping[str, Result]):
    """A mapping from item name to result. `failed` gives the cause for each item that could not be scored.

    An item is in both if it keeps the result of an earlier run.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._folder = Folder.at(location)
        self._manifest = read_manifest(self._folder, ResultsManifest)
        self._references: dict[str, Contents] = {}
        self.url, self.failed = self._folder.url, dict(self._manifest.failed)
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

    def __repr__(self) -> str:
        return f"<Results of {len(self)} items at {self.url}>"

    def _repr_html_(self) -> str:
        """Failures first, then the most irregular."""
        scores = {name: self._manifest.scored[name].score for name in self}
        rows = sorted(self._manifest.summary_rows(), key=lambda row: -scores.get(str(row[0]), float("inf")))
        return table(repr(self)[1:-1], SUMMARY_COLUMNS, rows, len(rows))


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


def write_tables(folder: Folder, manifest: ResultsManifest) -> None:
    """The CSV files, which repeat the manifest for other programs."""
    write_csv(folder, "summary.csv", SUMMARY_COLUMNS, manifest.summary_rows())
    write_csv(folder, "events.csv", EVENT_COLUMNS, manifest.event_rows())
