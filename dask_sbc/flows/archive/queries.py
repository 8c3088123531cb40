"""A search's arguments and result, and for `rank`: opening the reference and probing the queries."""

import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from distributed import Future

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.cluster.jobs import graph_of, map_items
from dask_sbc.cluster.run import running
from dask_sbc.config import setting
from dask_sbc.engine.grid import CellGrid, Chunk, grids_of
from dask_sbc.engine.options import FitOptions
from dask_sbc.flows.archive.tally import Tally
from dask_sbc.flows.inputs.finding import Reading, Sources, find_inputs
from dask_sbc.flows.inputs.probing import probe_all
from dask_sbc.flows.reference.fit import open_or_fit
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
class Search(Tally):
    """A search of a fitted reference, chunk by chunk of each query."""

    reference: Snapshot

    def grids(self, pictures: bool = False) -> Iterator[CellGrid]:
        """Probe the queries lazily and yield the cell grid of each. Unusable ones are recorded as failed.

        With `pictures`, a reference of video takes a picture as a clip of one frame.
        """
        settings, probed = self.reference.contents.settings, probe_all(self.run, self.sources, self.fail)
        if pictures and settings.temporal:
            probed = (one._replace(probe=one.probe._replace(is_clip=True)) for one in probed)
        for grid in grids_of(probed, settings, self.fail):
            self.queries[grid.probed.source.name] = grid.probed.item(settings.fps)
            yield grid

    def over(self, chunks: Iterator[Chunk], start: Callable[[Chunk], Future]) -> Iterator[tuple[Chunk, Any]]:
        """Submit `start(chunk)` for each chunk, and yield (chunk, result). An error fails the chunk's query."""
        return map_items(
            self.run.client,
            graph_of(start),
            chunks,
            blame=lambda chunk: chunk.selection.source.url,
            on_error=lambda chunk, error: self.fail(chunk.selection.source, error),
        )

    def finish(self, rows: Sequence[Sequence[object]], columns: dict[str, type]) -> Matches:
        """Build the table from `rows`, without those of failed queries. Raises if every query failed."""
        references = {item.name: item for item in self.reference.contents.items}
        return Matches(self.table(rows, columns), self.queries, references)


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
                yield Search(run, inputs.sources, inputs.unsettled, opened)
    finally:
        scratch.remove()
