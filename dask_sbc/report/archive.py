"""The pages beside the tables of `rank`, `cluster`, `reuse` and `duplicates`. Each writer returns its page's path.

A *preview* is a thumbnail or a short clip of an item. page/previews.js shows them.
"""

import math
import posixpath
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from dask_sbc.errors import SbcError
from dask_sbc.flows.archive.output import ArchiveResult, records
from dask_sbc.flows.archive.reuse import IN_REFERENCE
from dask_sbc.flows.archive.thumbnails import BACKGROUND
from dask_sbc.flows.frames import FrameReader
from dask_sbc.media.timeline import footage_seconds, source_seconds
from dask_sbc.report.site import Assets, Json, Site, relative_box
from dask_sbc.retrieval.clusters import ALONE
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item, scaled_size

Span = Sequence[Any]
"""Start and end, in the source's seconds. Both are None for the whole item."""
Box = list[float] | None
"""x0, y0, x1, y1 as fractions of the picture, or None for the whole picture."""

_LONG_CLIP_SECONDS, _SHORT_CLIP_SECONDS = 20, 6
"""The longest preview of a page's main subject, and of an item in a gallery."""
_SIDE, _FPS, _EXCERPT_FRAMES = 240, 15.0, 30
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
    site, rows = Site(page), _query_rows(result, "rank")
    for row in rows[:_PICTURED_ROWS]:
        row["key"] = _add_preview(site, result.items[row["name"]], _LONG_CLIP_SECONDS)
        for place, match in enumerate(row["matches"][:_PICTURED_MEMBERS]):
            limit = _SHORT_CLIP_SECONDS * (place < _PLAYED_MATCHES) if place else _LONG_CLIP_SECONDS
            item, span = result.references[match["reference"]], (match["reference_start"], match["reference_end"])
            match["key"] = _add_preview(site, item, limit, span, _crop_box(item, match))
    return _publish(site, "rank.js", result, rows)


def write_reuse_page(result: ArchiveResult, page: Folder) -> str:
    """Show each span on two aligned timelines, with clips for the strongest."""
    site, rows = Site(page), sorted(_query_rows(result, "query_start"), key=lambda row: not row["matches"])
    spans = sorted((span for row in rows for span in row["matches"]), key=lambda span: -span["evidence"])
    for place, span in enumerate(spans):
        query, reference = result.items[span["query"]], result.references[span["reference"]]
        box = _crop_box(reference, span)
        span |= {"reference_seconds": reference.seconds, "is_cropped": box is not None}
        if place < _PICTURED_ROWS:
            times, source_times = ((span[f"{side}_start"], span[f"{side}_end"]) for side in ("query", "reference"))
            span["keys"] = _add_previews_in_step(site, query, times, reference, source_times, box)
    unread = sum(name.endswith(IN_REFERENCE) for name in result.table.attrs["failed"])
    return _publish(site, "reuse.js", result, rows, unread=unread)


def _query_rows(result: ArchiveResult, column: str) -> list[Json]:
    """A row for each query that was searched, with its matches sorted by a column."""
    rows: dict[str, Json] = {}
    for name in sorted(result.items.keys() - result.table.attrs["failed"].keys()):
        rows[name] = {"name": name, "seconds": result.items[name].seconds, "matches": []}
    for match in records(result.table.sort_values(column, kind="stable")):
        rows[match["query"]]["matches"].append(match)
    return list(rows.values())


def write_cluster_page(result: ArchiveResult, page: Folder) -> str:
    """Show each cluster, with pictures of its most typical members."""
    site = Site(page)
    rows: list[Json] = [
        {"name": "Like no other" if number == ALONE else f"Cluster {number}", "cluster": number, "members": [*members]}
        for number, members in groupby(records(result.table), itemgetter("cluster"))
    ]
    for row in rows[:_PICTURED_ROWS]:
        for place, member in enumerate(row["members"][:_PICTURED_MEMBERS]):
            limit = _SHORT_CLIP_SECONDS * (place < _PLAYED_MEMBERS)
            member["key"] = _add_preview(site, result.items[member["item"]], limit)
    return _publish(site, "clusters.js", result, rows)


def write_duplicates_page(result: ArchiveResult, page: Folder) -> str:
    """Show each group's members side by side, and then the pairs that are no duplicates."""
    site, items, (groups, parts) = Site(page), result.items, _duplicate_rows(result)
    for row in groups[:_PICTURED_ROWS] + parts[:_PICTURED_ROWS]:
        for member in row.get("members", [])[:_PICTURED_GROUP_MEMBERS]:
            member["key"] = _add_preview(site, items[member["item"]], _SHORT_CLIP_SECONDS)
        for pair in row["pairs"][:_PICTURED_PAIRS]:
            times, other_times = (pair["start"], pair["end"]), (pair["other_start"], pair["other_end"])
            item, other = items[pair["item"]], items[pair["other"]]
            pair["keys"] = _add_previews_in_step(site, item, times, other, other_times, _crop_box(other, pair))
    rows = groups + parts[:_LISTED_PARTS]
    return _publish(site, "duplicates.js", result, rows, searched=len(items), parts=len(parts))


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
        is_cropped = _crop_box(items[other], pair) is not None
        pair |= {"seconds": items[name].seconds, "other_seconds": items[other].seconds, "is_cropped": is_cropped}
        if pair["duplicate"]:
            row_of[name]["pairs"].append(pair)
        else:
            parts.append({"id": f"{name} and {other}", "name": name, "pairs": [pair]})
    for row in groups:  # the comparisons with the best member come first
        row["pairs"].sort(key=lambda pair: sorted([place_of[pair["item"]], place_of[pair["other"]]]))
    return groups, sorted(parts, key=lambda row: -max(row["pairs"][0]["share"], row["pairs"][0]["other_share"]))


def _publish(site: Site, script: str, result: ArchiveResult, rows: list[Json], **data: int) -> str:
    """Draw the previews and write the page. The items that failed are listed first."""
    title = posixpath.splitext(posixpath.basename(site.page.url))[0]
    failures = [{"name": name, "failure": cause} for name, cause in sorted(result.table.attrs["failed"].items())]
    return site.publish(script, title, {"rows": failures + rows, "top": _PICTURED_ROWS, **data})


def _add_preview(site: Site, item: Item, limit: int, span: Span = (None, None), box: Box = None) -> str:
    """The key of a preview of a span: in excerpts if it lasts more than `limit` seconds, or a still for 0."""
    start, end = _without_pauses(item, span)
    inputs = item, (start, end), box, end - start, limit
    return site.add_view(partial(_preview, *inputs), inputs)


def _add_previews_in_step(site: Site, copy: Item, span: Span, source: Item, source_span: Span, box: Box) -> list[str]:
    """The keys of a copy's preview and of its source's, which has the box and plays at the copy's speed."""
    start, end = _without_pauses(copy, span)
    inputs = source, _without_pauses(source, source_span), box, end - start, _LONG_CLIP_SECONDS
    return [_add_preview(site, copy, _LONG_CLIP_SECONDS, span), site.add_view(partial(_preview, *inputs), inputs)]


def _crop_box(item: Item, row: Json) -> Box:
    """The box that a table's row gives in the item's pixels."""
    fractions = relative_box([row["x0"], row["y0"], row["x1"], row["y1"]], item.size)
    return None if fractions == [0, 0, 1, 1] else fractions


def _without_pauses(item: Item, span: Span) -> Span:
    return tuple(footage_seconds(np.array((0, item.seconds) if None in span else span, float), item.pauses).tolist())


def _excerpt_frames(count: int, limit: int) -> np.ndarray:
    """Which of `count` frames a clip of at most `limit` seconds shows: all, or evenly spaced excerpts.

    >>> _excerpt_frames(1000, 6)[[0, 29, 30, 59, 60, 89]].tolist()
    [0, 29, 485, 514, 970, 999]
    """
    if count <= limit * _FPS:
        return np.arange(count)
    starts = np.linspace(0, count - _EXCERPT_FRAMES, math.floor(limit * _FPS / _EXCERPT_FRAMES)).round()
    return np.add.outer(starts.astype(int), np.arange(_EXCERPT_FRAMES)).ravel()


def _preview(item: Item, span: Span, box: Box, seconds: float, limit: int, assets: Assets) -> Json:
    """The view of a span, which is retimed to last `seconds` and then cut down to `limit` seconds."""
    size = scaled_size(item.size, min(_SIDE, *item.size))
    view: Json = {"size": size, "box": box}
    count = max(1, round(seconds * _FPS)) if item.frames > 1 and limit else 1
    numbers = _excerpt_frames(count, limit) if count > 1 else np.array([0.5])
    # Times are not rounded to frames, so that a copy and its source show the same instants.
    times = span[0] + (span[1] - span[0]) * numbers / count
    with assets.showing("its pictures"):
        frames = FrameReader(item, size, _FPS, BACKGROUND).frames(times * _FPS)
        if count == 1:
            return view | {"picture": assets.picture(next(frames))}
        view |= assets.video(frames, _FPS, poster=len(numbers) // 2) | {
            "seconds": len(numbers) / _FPS,
            "times": source_seconds(times, item.pauses).round(2).tolist(),
            "excerpts": len(numbers) // _EXCERPT_FRAMES if len(numbers) < count else 0,
        }
    return view
