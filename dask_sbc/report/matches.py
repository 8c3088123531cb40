"""The pages of `rank` and `reuse`: each query beside what it matches."""

import posixpath
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dask_sbc.media.source import Location
from dask_sbc.media.timeline import footage_seconds, source_seconds
from dask_sbc.report.reel import Reel
from dask_sbc.report.site import Assets, Json, Maker, Site, check_top, view_key
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item, scaled_size

if TYPE_CHECKING:
    import pandas as pd

_SIDE, _FPS, _CLIP_SECONDS = 240, 15.0, 3.0
_PICTURED_MATCHES = 10


def site_at(page: Location) -> Site:
    """The `Site` of a page such as ranks.html, with assets in ranks_files. Raises if another program wrote either."""
    file = Folder.at(page)
    return Site(file, Folder(posixpath.splitext(file.url)[0] + "_files"))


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
    site, previews = site_at(page), _Previews()
    rows = _rows(table.sort_values("rank", kind="stable"), queries)
    for row in rows[:top]:
        row["key"] = previews.of(queries[row["name"]])
        for match in row["matches"][:_PICTURED_MATCHES]:
            match["key"] = previews.of(references[match["reference"]])
    site.make(previews.makers)
    return site.publish("rank.js", _title(page), {"rows": rows, "top": top})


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
    site, previews = site_at(page), _Previews()
    rows = sorted(_rows(table.sort_values("query_start", kind="stable"), queries), key=lambda row: not row["matches"])
    spans = sorted((span for row in rows for span in row["matches"]), key=lambda span: -span["evidence"])
    for place, span in enumerate(spans):
        query, reference = queries[span["query"]], references[span["reference"]]
        span["reference_seconds"] = reference.seconds
        if place < top:
            span["keys"] = [
                previews.of(item, (span[f"{side}_start"], span[f"{side}_end"]))
                for side, item in (("query", query), ("reference", reference))
            ]
    site.make(previews.makers)
    return site.publish("reuse.js", _title(page), {"rows": rows, "top": top})


def _title(page: Location) -> str:
    return posixpath.splitext(posixpath.basename(Folder.at(page).url))[0]


def _rows(table: "pd.DataFrame", queries: Mapping[str, Item]) -> list[Json]:
    rows: dict[str, Json] = {name: {"name": name, "seconds": queries[name].seconds, "matches": []} for name in queries}
    for match in table.astype(object).where(table.notna(), None).to_dict("records"):
        rows[match["query"]]["matches"].append(match)
    return [rows[name] for name in sorted(rows)]


class _Previews:
    """The previews to draw, by key, so that an item that matches many queries is drawn once."""

    def __init__(self) -> None:
        self.makers: dict[str, Maker] = {}

    def of(self, item: Item, span: tuple[float, float] | None = None) -> str:
        key = view_key(item, span)
        self.makers[key] = partial(_preview, item, *span or (0.0, item.seconds))
        return key


def _preview(item: Item, start: float, end: float, assets: Assets) -> Json:
    """A picture of the middle of a span, and a clip around it."""
    size = scaled_size(item.size, min(_SIDE, *item.size))
    view: Json = {"size": size}
    with assets.showing("its pictures"):
        start, end = footage_seconds([start, end], item.pauses).tolist()
        count = max(1, int(min(end - start, _CLIP_SECONDS) * _FPS)) if item.frames > 1 else 1
        first = max(start, (start + end - count / _FPS) / 2)
        # The numbers need not be whole, so both sides of a span begin at the same instant of it.
        frames = list(Reel(item, size, _FPS).frames(first * _FPS + np.arange(count)))
        view["picture"] = assets.picture(frames[count // 2])
        if count > 1:
            view |= {
                "clip": assets.clip(frames, _FPS),
                "start": float(source_seconds(first, item.pauses)),
                "seconds": count / _FPS,
            }
    return view
