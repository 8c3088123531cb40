"""Results: for each item its maps, and for each window its regions, bounds and frame scores."""

import math
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, get_type_hints

from dask_sbc.errors import SbcError, attempt
from dask_sbc.store.contents import Contents
from dask_sbc.store.display import table
from dask_sbc.store.extents import Event
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of, read_manifest
from dask_sbc.store.result import Result
from dask_sbc.store.results_manifest import EVENT_COLUMNS, SUMMARY_COLUMNS, ResultsManifest
from dask_sbc.store.state import State

if TYPE_CHECKING:
    import pandas as pd

_SHOWN = SUMMARY_COLUMNS.index("reference")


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


def folder_of(results: Results | str | os.PathLike[str]) -> Folder:
    return Folder.at(results.url if isinstance(results, Results) else results)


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
