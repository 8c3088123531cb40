"""The table of `cluster`, and its page: each cluster's most typical members."""

from collections.abc import Mapping
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from dask_sbc.errors import counted
from dask_sbc.flows.archive.clustering import COLUMNS, clustering
from dask_sbc.flows.inputs.finding import Reading
from dask_sbc.media.source import Location
from dask_sbc.report.previews import Previews
from dask_sbc.report.searches import Answer, write_answer
from dask_sbc.report.site import Json, check_top
from dask_sbc.report.table_pages import failure_rows, records, site_at, title_of
from dask_sbc.retrieval.clusters import ALONE
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item

if TYPE_CHECKING:
    import pandas as pd

_PICTURED_MEMBERS = 8


def write_clusters(
    *, sources: tuple[str, ...], output: str, k: int | None, mirror: bool, view: bool, **reading: Any
) -> str:
    def find(file: Folder) -> Answer:
        # Only a source that is named alone can be a fitted reference.
        found = clustering(sources[0] if len(sources) == 1 else sources, k, mirror, Reading(**reading), file)
        return Answer(found.table, partial(write_clusters_view, *found), _summary(found.table))

    return write_answer(find, COLUMNS, output, view)


def _summary(table: "pd.DataFrame") -> str:
    grouped = table.cluster[table.cluster != ALONE]
    alone = f", and {len(table) - len(grouped)} like no other" if len(grouped) < len(table) else ""
    return f"{counted(len(grouped), 'item')} in {counted(grouped.nunique(), 'cluster')}{alone}"


def write_clusters_view(table: "pd.DataFrame", items: Mapping[str, Item], page: Location, *, top: int = 100) -> str:
    """Show the clusters in the table's order, with pictures for the first `top`. Return the page's path."""
    check_top(top)
    site, previews = site_at(page), Previews()
    rows: list[Json] = [
        {"name": "Like no other" if number == ALONE else f"Cluster {number}", "cluster": number, "members": [*members]}
        for number, members in groupby(records(table), itemgetter("cluster"))
    ]
    for row in rows[:top]:
        for member in row["members"][:_PICTURED_MEMBERS]:
            member["key"] = previews.of(items[member["item"]])
    site.make(previews.makers)
    return site.publish("clusters.js", title_of(page), {"rows": failure_rows(table) + rows, "top": top})
