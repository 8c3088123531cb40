"""Reading results: each item's maps, regions, frame scores and events, in its source's pixels, frames and seconds."""

import base64
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, get_type_hints

import numpy as np

from dask_sbc.composition.gather import REGION
from dask_sbc.errors import SbcError, attempt, blaming
from dask_sbc.media.drawing import chart, grey_panel, montage, picture_bytes
from dask_sbc.store.contents import Contents, ReferenceState
from dask_sbc.store.event_ids import with_ids, with_times
from dask_sbc.store.extents import Event, event_table, frame_scores, frame_steps, region_columns, region_table
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import html_table
from dask_sbc.store.manifest import kind_of, read_manifest
from dask_sbc.store.result_rows import ResultRow
from dask_sbc.store.results_manifest import EVENT_COLUMNS, SUMMARY_COLUMNS, ResultsManifest
from dask_sbc.store.rules import Rules

if TYPE_CHECKING:
    import dask.array as da
    import pandas as pd

_SHOWN = SUMMARY_COLUMNS.index("reference")


class Result:
    """How one item is composed from the reference. All evidence is in bits.

    Attributes
    ----------
    ges_lower, ges_upper
        The bounds on the global evidence score. The lower one holds whatever the search misses. The upper one
        bounds only the compositions of the regions that were found: a fuller search may exceed it.
    log_n
        The sum of the windows' log N terms: `ges_lower` is Σ (les − length) over `regions()`, minus this.
    score, threshold, flagged
        The peak of `frame_scores`, where higher is more irregular, and whether it is above the threshold. Under rules,
        an item is flagged if it has an event.
    reference_state
        The state of the reference that the item was scored against.
    kept
        The slices of time steps whose maps and regions can be read: all, unless it was scored with `keep="events"`.
    """

    def __init__(self, results: Folder, row: ResultRow, reference: Contents, rules: Rules) -> None:
        self._row, self._reference, self._rules = row, reference, rules
        self._files = row.files(results, reference.settings)
        self.name, self.reference_state = row.item.name, row.state
        self.ges_lower, self.ges_upper, self.log_n = row.lower, row.upper, row.log_n
        self.score, self.threshold, self.flagged = row.score, row.threshold, row.flagged
        self.kept = [slice(start, stop) for start, stop in self._files.kept]

    def __repr__(self) -> str:
        return (
            f"<Result {self.name!r}: score {self.score:.1f}, GES {self.ges_lower:,.0f} to {self.ges_upper:,.0f} bits>"
        )

    def _repr_html_(self) -> str:
        columns = ["ges_lower", "ges_upper", "score", "threshold", "flagged"]
        table = html_table(self.name, columns, [[getattr(self, column) for column in columns]])
        step = int(self._files.steps["peak"].argmax())
        if not self._files.is_kept(step, step + 1):
            return table
        peak_map, frame = self._files.map("irregularity")[step], int(self._files.steps["start_frame"][step])
        return table + _peak_picture(peak_map, frame, self.frame_scores, self.threshold)

    @property
    def pes(self) -> "da.Array":
        """Each cell's point evidence score, (t, y, x). It sums to `ges_upper`."""
        return self._files.map("pes").lazy()

    @property
    def irregularity(self) -> "da.Array":
        """The score of each cell, (t, y, x): its channels' highest surprise, or else the bits left unexplained."""
        return self._files.map("irregularity").lazy()

    @property
    def pieces(self) -> "da.Array":
        """Each cell's region, (t, y, x): the `piece` column of `regions()`, or 0. Numbers restart in each `window`."""
        return self._files.map("pieces").lazy()

    @cached_property
    def frame_scores(self) -> np.ndarray:
        """The peak irregularity of each source frame."""
        with self._blaming():
            return frame_scores(self._files.steps, self._row.item.frames)

    @cached_property
    def frame_steps(self) -> np.ndarray:
        """The time step of the maps that each source frame lies in."""
        return frame_steps(self._files.steps, self._row.item.frames)

    @property
    def events(self) -> "pd.DataFrame":
        """The events above the threshold: the item's `current` rows of events.csv."""
        if (events := self._row.events) is None:
            found = self._row.find_events(self._files, self._rules)
            events = with_times(with_ids(found, self._row.item), self._row.start_time)
        return event_table(events)

    def regions(self, start: float | None = None, end: float | None = None) -> "pd.DataFrame":
        """The lower bound's disjoint regions that overlap the time from `start` to `end`, in seconds.

        A shift leads from the query to the reference item, mirrored if `mirrored`, in the query's frames and
        pixels. The `reference_` columns give the piece's place in the reference's own seconds and pixels.
        """
        start, end = -np.inf if start is None else start, np.inf if end is None else end
        steps, edges = self._files.steps, self._files.edges
        begins_before = np.minimum.reduceat(steps["start_seconds"], edges[:-1]) < end
        overlapping = np.flatnonzero(begins_before & (np.maximum.reduceat(steps["end_seconds"], edges[:-1]) > start))
        windows = range(overlapping[0], overlapping[-1] + 1) if len(overlapping) else range(0)
        return self._regions_in(windows, start, end)

    def _regions_in(self, windows: range, start: float = -np.inf, end: float = np.inf) -> "pd.DataFrame":
        steps, edges, item = self._files.steps, self._files.edges, self._row.item
        with self._blaming():
            columns = [
                region_columns(edges[number], regions, steps[edges[number] : edges[number + 1]], item, self._reference)
                for number, regions in zip(windows, self._files.read_regions(windows), strict=True)
            ] or [region_columns(0, np.zeros(0, REGION), steps, item, self._reference)]
        return region_table(columns, start, end)

    def _blaming(self) -> AbstractContextManager[None]:
        """The stored tables hold frame and item numbers, which are out of range if the manifest does not match."""
        return blaming(self._files.folder, "be read, it does not match its manifest", IndexError)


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
        self.undelivered = self._manifest.undelivered()

    def __getitem__(self, name: str) -> Result:
        if name not in self:
            raise KeyError(f"{name} failed: {self.failed[name]}" if name in self.failed else name)
        row = self._manifest.scored[name]
        if row.state not in self._references:
            self._references[row.state] = ReferenceState(self._folder, row.state).read()
        return Result(self._folder, row, self._references[row.state], self._manifest.rules)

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
        """A table of the failures, and then of the items with the highest scores."""
        rows, column = list(self._manifest.summary_rows(self._manifest.names())), SUMMARY_COLUMNS.index("score")
        rows.sort(key=lambda row: -score if isinstance(score := row[column], float) else -math.inf)
        return html_table(repr(self)[1:-1], SUMMARY_COLUMNS[:_SHOWN], [row[:_SHOWN] for row in rows], len(rows))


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


def cameras_in(parent: Folder, wanted: str = ResultsManifest.KIND) -> list[str]:
    """The names of the stores of a kind, damaged ones included, directly in a folder that is not a store itself."""
    if kind_of(parent) is not None:
        return []
    kinds = {name: attempt(kind_of, Folder(f"{parent.url}/{name}")) for name in parent.names() if name != "lost+found"}
    return [name for name, kind in kinds.items() if kind == wanted or isinstance(kind, SbcError)]


def results_in(folder: Folder) -> dict[str, Folder]:
    """Each camera's results store in an output of --per-folder. A single store is returned under the name ""."""
    if cameras := cameras_in(folder):
        return {name: folder / name for name in cameras}
    read_manifest(folder, ResultsManifest)
    return {"": folder}


def kept_windows(result: Result) -> list[int]:
    """The numbers of the windows whose maps and regions are stored."""
    return [number for number, steps in enumerate(pairwise(result._files.edges)) if result._files.is_kept(*steps)]


def read_window(result: Result, number: int) -> tuple[np.ndarray, "pd.DataFrame"]:
    """One window's part of `pieces` and of `regions`."""
    start, stop = result._files.edges[number : number + 2]
    return result._files.read_map("pieces", start, stop), result._regions_in(range(number, number + 1))


def count_flagged(results: Results) -> int:
    return sum(count for status, count in results._manifest.status_counts().items() if status.flagged)


def _peak_picture(peak_map: np.ndarray, frame: int, scores: np.ndarray, threshold: float | None) -> str:
    """An <img> of the irregularity map at the item's peak and, for a clip, a chart of the frames' scores."""
    top = max(float(peak_map.max()), threshold or 0, 1)
    panels = [grey_panel(f"Irregularity, 0 to {top:.0f} bits", peak_map, top)]
    if len(scores) > 1:
        starts = np.arange(0, len(scores), 1 + len(scores) // 500)
        points = list(zip(starts.tolist(), np.maximum.reduceat(scores, starts), strict=True))
        panels.append(chart(f"Frame scores; the map is of frame {frame}", "frame", points, level=threshold))
    data = base64.b64encode(picture_bytes(montage([panels]), "PNG")).decode()
    return f'<img alt="irregularity at the peak" src="data:image/png;base64,{data}">'
