"""What `rank` and `reuse` share: opening the reference, probing the queries, and building the table."""

import math
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from distributed import Future

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.cluster.jobs import graph_of, map_items
from dask_sbc.config import setting
from dask_sbc.engine.grid import CellGrid, Chunk, grids_of
from dask_sbc.engine.options import FitOptions
from dask_sbc.errors import SbcError
from dask_sbc.flows.inputs.checks import nothing_usable
from dask_sbc.flows.inputs.finding import Reading, Sources, find_inputs
from dask_sbc.flows.inputs.probing import probe_all
from dask_sbc.flows.reference.fit import open_or_fit
from dask_sbc.media.source import Source
from dask_sbc.monitoring.run import Run, running
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item
from dask_sbc.store.reference import Reference, Snapshot

if TYPE_CHECKING:
    import pandas as pd


class SearchRequest(NamedTuple):
    """The arguments common to `rank` and `reuse`. `table` is the CSV file that a command will write."""

    sources: Sources
    reference: Reference | Sources
    mirror: bool
    reading: Reading
    table: Folder | None = None


class Matches(NamedTuple):
    """A search's table, with the items that it names. `table.attrs["failed"]` gives the cause of each failure."""

    table: "pd.DataFrame"
    queries: dict[str, Item]
    references: dict[str, Item]


@dataclass
class Search:
    """The state of a running `rank` or `reuse`. `unsettled` are the sources that are still being written."""

    run: Run
    reference: Snapshot
    sources: Sequence[Source]
    unsettled: Sequence[Source]
    queries: dict[str, Item] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    _searched: dict[str, float] = field(default_factory=dict)

    def grids(self, pictures: bool = False) -> Iterator[CellGrid]:
        """Probe the queries lazily and yield the cell grid of each. Unusable ones are recorded as failed.

        With `pictures`, a reference of video takes a picture as a clip of one frame.
        """
        settings, probed = self.reference.contents.settings, probe_all(self.run, self.sources, self._fail)
        if pictures and settings.temporal:
            probed = (one._replace(probe=one.probe._replace(is_clip=True)) for one in probed)
        for grid in grids_of(probed, settings, self._fail):
            self.queries[grid.probed.source.name] = grid.probed.item(settings.fps)
            yield grid

    def over(self, chunks: Iterator[Chunk], start: Callable[[Chunk], Future]) -> Iterator[tuple[Chunk, Any]]:
        """Submit `start(chunk)` for each chunk, and yield (chunk, result). An error fails the chunk's query."""
        return map_items(
            self.run.client,
            graph_of(start),
            chunks,
            blame=lambda chunk: chunk.selection.source.url,
            on_error=lambda chunk, error: self._fail(chunk.selection.source, error),
        )

    def advance(self, name: str, share: float) -> None:
        """Count a share of a query as searched, and the query as done once all of it is."""
        if name not in self.failed:
            self._searched[name] = self._searched.get(name, 0) + share
            self.run.metrics.items_done += math.isclose(self._searched[name], 1)
            self.run.metrics.frames += round(share * self.queries[name].frames)
            self.run.advance(share)

    def finish(self, rows: Sequence[Sequence[object]], columns: dict[str, type]) -> Matches:
        """Build the table from `rows`, without those of failed queries. Raises if every query failed."""
        import pandas as pd

        for source in self.unsettled:  # to have no rows would say that it has no match
            self._fail(source, SbcError(f"{source.url}: is still being written"))
        nothing_usable([*self.sources, *self.unsettled], self.failed)
        table = pd.DataFrame([row for row in rows if row[0] not in self.failed], columns=list(columns)).astype(columns)
        table.attrs["failed"] = self.failed
        return Matches(table, self.queries, {item.name: item for item in self.reference.contents.items})

    def _fail(self, source: Source, error: SbcError) -> None:
        if source.name not in self.failed:
            self.failed[source.name] = str(error)
            self.run.fail(str(error))
            searched = self._searched.get(source.name, 0)
            self.run.metrics.items_done -= math.isclose(searched, 1)
            self.run.advance(1 - searched)


def scratch_folder(table: Folder | None, key: str | None = None) -> Folder:
    """Where a command that writes this table may keep things while it runs. Without a `key` the name is new."""
    # Workers that can be told where to put the table can see that place.
    place = setting("scratch") or (table.parent.url if table else tempfile.gettempdir())
    return Folder.at(place) / f"dask-sbc-{key or uuid.uuid4().hex}"


@contextmanager
def searching(command: str, request: SearchRequest, settings: dict[str, object]) -> Iterator[Search]:
    """Open or fit the reference, find the queries, and yield the `Search`.

    In-memory arrays, and a reference that has to be fitted, are written below `sbc.scratch` and removed at the end.
    """
    scratch = scratch_folder(request.table)
    inputs = find_inputs(request.sources, request.reading, scratch)
    options = FitOptions(mirror=request.mirror, alarms=False)
    fitted = open_or_fit(request.reference, request.reading, options, scratch / "reference")
    try:
        with sharing_a_cluster():
            opened = fitted()
            inputs.stage()
            url = opened.state.folder.url
            settings = settings | {"reference": url, "state": opened.state.key}
            with running(command, table=request.table, settings=settings, sees=[url, *inputs.samples()]) as run:
                yield Search(run, opened, inputs.sources, inputs.unsettled)
    finally:
        scratch.remove()
