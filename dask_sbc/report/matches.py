"""The pages of `rank` and `reuse`: each query beside what it matches."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from dask_sbc.media.source import Location
from dask_sbc.report.previews import GLIMPSE_SECONDS, SPAN_SECONDS, Previews, box_of, box_shares
from dask_sbc.report.site import Json, check_top
from dask_sbc.report.table_pages import failure_rows, records, site_at, title_of
from dask_sbc.store.records import Item

if TYPE_CHECKING:
    import pandas as pd

_PICTURED_MATCHES = 10


def write_rank_view(
    table: "pd.DataFrame",
    queries: Mapping[str, Item],
    references: Mapping[str, Item],
    page: Location,
    *,
    top: int = 100,
) -> str:
    """Show each query beside its matches, with pictures for the first `top` queries. Return the page's path."""
    check_top(top)
    site, previews = site_at(page), Previews()
    rows = _rows(table, "rank", queries)
    for row in rows[:top]:
        row["key"] = previews.of(queries[row["name"]], limit=SPAN_SECONDS)
        for place, match in enumerate(row["matches"][:_PICTURED_MATCHES]):
            limit = GLIMPSE_SECONDS if place else SPAN_SECONDS
            span = match["reference_start"], match["reference_end"]
            match["key"] = previews.of(references[match["reference"]], span, box_of(match), limit)
    site.make(previews.makers)
    return site.publish("rank.js", title_of(page), {"rows": failure_rows(table) + rows, "top": top})


def write_reuse_view(
    table: "pd.DataFrame",
    queries: Mapping[str, Item],
    references: Mapping[str, Item],
    page: Location,
    *,
    top: int = 100,
) -> str:
    """Show each span on two aligned timelines, with clips for the `top` strongest. Return the page's path."""
    check_top(top)
    site, previews = site_at(page), Previews()
    rows = sorted(_rows(table, "query_start", queries), key=lambda row: not row["matches"])
    spans = sorted((span for row in rows for span in row["matches"]), key=lambda span: -span["evidence"])
    for place, span in enumerate(spans):
        query, reference = queries[span["query"]], references[span["reference"]]
        span["reference_seconds"] = reference.seconds
        span["is_cropped"] = box_shares(reference, box_of(span)) is not None
        if place < top:
            ours, theirs = ((span[f"{side}_start"], span[f"{side}_end"]) for side in ("query", "reference"))
            span["keys"] = previews.in_step(query, ours, reference, theirs, box_of(span))
    site.make(previews.makers)
    return site.publish("reuse.js", title_of(page), {"rows": failure_rows(table) + rows, "top": top})


def _rows(table: "pd.DataFrame", order: str, queries: Mapping[str, Item]) -> list[Json]:
    """A row for each query that was searched, with its matches in the order of a column."""
    names = sorted(queries.keys() - table.attrs["failed"].keys())
    rows: dict[str, Json] = {name: {"name": name, "seconds": queries[name].seconds, "matches": []} for name in names}
    for match in records(table.sort_values(order, kind="stable")):
        rows[match["query"]]["matches"].append(match)
    return list(rows.values())
