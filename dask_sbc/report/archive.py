"""The pages beside the tables of `rank`, `cluster`, `reuse` and `duplicates`. Each writer returns its page's path."""

import posixpath
from itertools import groupby
from operator import itemgetter

from dask_sbc.errors import SbcError
from dask_sbc.flows.archive.output import ArchiveResult, records
from dask_sbc.flows.archive.reuse import IN_REFERENCE
from dask_sbc.report.previews import LONG_CLIP_SECONDS, SHORT_CLIP_SECONDS, Previews, box_of, crop_box
from dask_sbc.report.site import Json, Site
from dask_sbc.retrieval.clusters import ALONE
from dask_sbc.store.folder import Folder

_PICTURED_ROWS = 100
_PLAYED_MATCHES, _PLAYED_MEMBERS, _PICTURED_GROUP_MEMBERS, _PICTURED_PAIRS = 10, 8, 12, 6  # of each row
_PICTURED_MEMBERS = 200
"""Those that are not played get a still."""
_LISTED_PARTS = 5000  # a thousand episodes with one intro are half a million pairs


def page_beside(table: Folder, check: bool) -> Folder:
    """The page that belongs to a CSV file. With `check`, raises if writing it would overwrite anything else."""
    page = Folder(posixpath.splitext(table.url)[0] + ".html")
    if check:
        if page == table:
            raise SbcError(f"{table}: the table is a CSV file, and its page goes beside it; name it .csv")
        Site(page)
    return page


def write_rank_page(result: ArchiveResult, page: Folder) -> str:
    """Show each query beside its matches."""
    rows, previews = _query_rows(result, "rank"), Previews()
    for row in rows[:_PICTURED_ROWS]:
        row["key"] = previews.of(result.items[row["name"]], limit=LONG_CLIP_SECONDS)
        for place, match in enumerate(row["matches"][:_PICTURED_MEMBERS]):
            limit = SHORT_CLIP_SECONDS * (place < _PLAYED_MATCHES) if place else LONG_CLIP_SECONDS
            span = match["reference_start"], match["reference_end"]
            match["key"] = previews.of(result.references[match["reference"]], span, box_of(match), limit)
    return _publish(page, "rank.js", result, rows, previews)


def write_reuse_page(result: ArchiveResult, page: Folder) -> str:
    """Show each span on two aligned timelines, with clips for the strongest."""
    rows, previews = sorted(_query_rows(result, "query_start"), key=lambda row: not row["matches"]), Previews()
    spans = sorted((span for row in rows for span in row["matches"]), key=lambda span: -span["evidence"])
    for place, span in enumerate(spans):
        query, reference = result.items[span["query"]], result.references[span["reference"]]
        span["reference_seconds"] = reference.seconds
        span["is_cropped"] = crop_box(reference, box_of(span)) is not None
        if place < _PICTURED_ROWS:
            times, source_times = ((span[f"{side}_start"], span[f"{side}_end"]) for side in ("query", "reference"))
            span["keys"] = previews.in_step(query, times, reference, source_times, box_of(span))
    unread = sum(name.endswith(IN_REFERENCE) for name in result.table.attrs["failed"])
    return _publish(page, "reuse.js", result, rows, previews, unread=unread)


def _query_rows(result: ArchiveResult, column: str) -> list[Json]:
    """A row for each query that was searched, with its matches sorted by a column."""
    names = sorted(result.items.keys() - result.table.attrs["failed"].keys())
    rows: dict[str, Json] = {
        name: {"name": name, "seconds": result.items[name].seconds, "matches": []} for name in names
    }
    for match in records(result.table.sort_values(column, kind="stable")):
        rows[match["query"]]["matches"].append(match)
    return list(rows.values())


def write_cluster_page(result: ArchiveResult, page: Folder) -> str:
    """Show each cluster, with pictures of its most typical members."""
    previews = Previews()
    rows: list[Json] = [
        {"name": "Like no other" if number == ALONE else f"Cluster {number}", "cluster": number, "members": [*members]}
        for number, members in groupby(records(result.table), itemgetter("cluster"))
    ]
    for row in rows[:_PICTURED_ROWS]:
        for place, member in enumerate(row["members"][:_PICTURED_MEMBERS]):
            member["key"] = previews.of(
                result.items[member["item"]], limit=SHORT_CLIP_SECONDS * (place < _PLAYED_MEMBERS)
            )
    return _publish(page, "clusters.js", result, rows, previews)


def write_duplicates_page(result: ArchiveResult, page: Folder) -> str:
    """Show each group's members side by side, and then the pairs that are no duplicates."""
    (groups, parts), items, previews = _duplicate_rows(result), result.items, Previews()
    for row in groups[:_PICTURED_ROWS] + parts[:_PICTURED_ROWS]:
        for member in row.get("members", [])[:_PICTURED_GROUP_MEMBERS]:
            member["key"] = previews.of(items[member["item"]])
        for pair in row["pairs"][:_PICTURED_PAIRS]:
            times, other_times = (pair["start"], pair["end"]), (pair["other_start"], pair["other_end"])
            pair["keys"] = previews.in_step(items[pair["item"]], times, items[pair["other"]], other_times, box_of(pair))
    rows = groups + parts[:_LISTED_PARTS]
    return _publish(page, "duplicates.js", result, rows, previews, searched=len(items), parts=len(parts))


def _duplicate_rows(result: ArchiveResult) -> tuple[list[Json], list[Json]]:
    """A row for each group, and a row for each pair that is in no group, those that share most first."""
    groups: list[Json] = [
        {"id": f"group {number}", "name": best["item"], "group": number, "members": [best, *others], "pairs": []}
        for number, (best, *others) in groupby(records(result.table), itemgetter("group"))
    ]
    row_of = {member["item"]: row for row in groups for member in row["members"]}
    place_of, items, parts = {name: place for place, name in enumerate(row_of)}, result.items, list[Json]()
    for pair in records(result.pairs):
        name, other = pair["item"], pair["other"]
        is_cropped = crop_box(items[other], box_of(pair)) is not None
        pair |= {"seconds": items[name].seconds, "other_seconds": items[other].seconds, "is_cropped": is_cropped}
        if pair["duplicate"]:
            row_of[name]["pairs"].append(pair)
        else:
            parts.append({"id": f"{name} and {other}", "name": name, "pairs": [pair]})
    for row in groups:  # the comparisons with the best member come first
        row["pairs"].sort(key=lambda pair: sorted([place_of[pair["item"]], place_of[pair["other"]]]))
    return groups, sorted(parts, key=lambda row: -max(row["pairs"][0]["share"], row["pairs"][0]["other_share"]))


def _publish(
    page: Folder, script: str, result: ArchiveResult, rows: list[Json], previews: Previews, **data: int
) -> str:
    """Draw the previews and write the page. The items that failed are listed first."""
    site, title = Site(page), posixpath.splitext(posixpath.basename(page.url))[0]
    site.make(previews.makers)
    failures = [{"name": name, "failure": cause} for name, cause in sorted(result.table.attrs["failed"].items())]
    return site.publish(script, title, {"rows": failures + rows, "top": _PICTURED_ROWS, **data})
