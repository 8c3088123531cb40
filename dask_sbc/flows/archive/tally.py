"""How far a search of an archive has come, and which of its queries have failed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dask_sbc.cluster.run import Run
from dask_sbc.errors import SbcError
from dask_sbc.flows.inputs.checks import nothing_usable
from dask_sbc.media.source import Source
from dask_sbc.store.records import Item

if TYPE_CHECKING:
    import pandas as pd


@dataclass
class Tally:
    """`unsettled` are the sources that are still being written, and `queries` those that have been probed."""

    run: Run
    sources: Sequence[Source]
    unsettled: Sequence[Source]
    queries: dict[str, Item] = field(default_factory=dict, init=False)
    failed: dict[str, str] = field(default_factory=dict, init=False)
    _searched: dict[str, float] = field(default_factory=dict, init=False)

    def advance(self, name: str, share: float) -> None:
        """Count a share of a query as searched, and the query as done once all of it is."""
        if name not in self.failed:
            self._searched[name] = self._searched.get(name, 0) + share
            self.run.metrics.items_done += math.isclose(self._searched[name], 1)
            self.run.metrics.frames += round(share * self.queries[name].frames)
            self.run.advance(share)

    def fail(self, source: Source, error: SbcError) -> None:
        if source.name not in self.failed:
            self.failed[source.name] = str(error)
            self.run.fail(str(error))
            searched = self._searched.get(source.name, 0)
            self.run.metrics.items_done -= math.isclose(searched, 1)
            self.run.advance(1 - searched)

    def conclude(self) -> None:
        """Fail the unsettled sources, since to have no rows would say that they have no match. Raises if all failed."""
        for source in self.unsettled:
            self.fail(source, SbcError(f"{source.url}: is still being written"))
        nothing_usable([*self.sources, *self.unsettled], self.failed)

    def table(self, rows: Iterable[Sequence[object]], columns: dict[str, type]) -> "pd.DataFrame":
        """Conclude, and give the rows of the queries that have not failed, with the causes of the others."""
        import pandas as pd

        self.conclude()
        table = pd.DataFrame([row for row in rows if row[0] not in self.failed], columns=list(columns)).astype(columns)
        table.attrs["failed"] = self.failed
        return table
