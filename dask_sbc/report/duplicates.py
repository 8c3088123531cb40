"""The command `duplicates`: its two tables, and a page with each group's members side by side."""

import posixpath
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from dask_sbc.errors import counted
from dask_sbc.flows.archive.duplicates import COLUMNS, PAIR_COLUMNS, find_duplicates
from dask_sbc.flows.inputs.finding import Reading
from dask_sbc.media.source import Location
from dask_sbc.report.previews import Previews, box_of, box_shares
from dask_sbc.report.searches import Answer, write_answer
from dask_sbc.report.site import Json, check_top
from dask_sbc.report.table_pages import failure_rows, records, site_at, title_of
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item
from dask_sbc.store.tables import check_own_table, write_csv

if TYPE_CHECKING:
    import pandas as pd

_PICTURED_MEMBERS, _PICTURED_PAIRS = 12, 6
_LISTED_PARTS = 5000  # a thousand episodes with one intro are half a million pairs


def write_duplicates(*, sources: tuple[str, ...], output: str, cache: str | None, view: bool, **reading: Any) -> str:
    def find(file: Folder) -> Answer:
        beside = Folder(posixpath.splitext(file.url)[0] + "_pairs.csv")
        check_own_table(beside, list(PAIR_COLUMNS))
        given = sources[0] if len(sources) == 1 else sources  # only a source that is named alone can be a reference
        groups, pairs, items = find_duplicates(given, cache, Reading(**reading), file)
        write_csv(beside.parent, posixpath.basename(beside.url), list(PAIR_COLUMNS), map(dict.values, records(pairs)))
        found = f"{len(groups)} duplicates in {counted(groups['group'].nunique(), 'group')}"
        searched = counted(len(items.keys() - groups.attrs["failed"].keys()), "item")
        summary = f"{found if len(groups) else 'no duplicates'} among {searched}"
        summary += f"\n{beside}: {counted(len(pairs), 'pair')} with footage in common"
        return Answer(groups, partial(write_duplicates_view, groups, pairs, items), summary)

    return write_answer(find, COLUMNS, output, view)


def write_duplicates_view(
    groups: "pd.DataFrame", pairs: "pd.DataFrame", items: Mapping[str, Item], page: Location, *, top: int = 100
) -> str:
    """Show the groups, then the pairs that only share a part, with pictures for the first `top` of each.

    `groups` has a row for each item with a duplicate, the best of a group first. Returns the page's path.
    """
    check_top(top)
    site, previews = site_at(page), Previews()
    group_rows, part_rows = _rows(groups, pairs, items)
    for row in group_rows[:top] + part_rows[:top]:
        for member in row.get("members", [])[:_PICTURED_MEMBERS]:
            member["key"] = previews.of(items[member["item"]])
        for pair in row["pairs"][:_PICTURED_PAIRS]:
            ours, theirs = (pair["start"], pair["end"]), (pair["other_start"], pair["other_end"])
            pair["keys"] = previews.in_step(items[pair["item"]], ours, items[pair["other"]], theirs, box_of(pair))
    site.make(previews.makers)
    rows = failure_rows(groups) + group_rows + part_rows[:_LISTED_PARTS]
    searched = len(items.keys() - groups.attrs["failed"].keys())
    data = {"rows": rows, "top": top, "searched": searched, "parts": len(part_rows)}
    return site.publish("duplicates.js", title_of(page), data)


def _rows(groups: "pd.DataFrame", pairs: "pd.DataFrame", items: Mapping[str, Item]) -> tuple[list[Json], list[Json]]:
    """A row for each group, and one for each pair that no group holds, those that share the most first."""
    by_number: dict[int, Json] = {}
    row_of, place_of = {}, {}
    for member in records(groups):
        number, name = member["group"], member["item"]
        new = {"id": f"group {number}", "name": name, "group": number, "members": [], "pairs": []}
        row = row_of[name] = by_number.setdefault(number, new)
        place_of[name] = len(row["members"])
        row["members"].append(member)
    parts = []
    for pair in records(pairs):
        name, other = pair["item"], pair["other"]
        is_cropped = box_shares(items[other], box_of(pair)) is not None
        pair |= {"seconds": items[name].seconds, "other_seconds": items[other].seconds, "is_cropped": is_cropped}
        # Two members may share only a part, when each is a duplicate of a third.
        if name in row_of and row_of[name] is row_of.get(other):
            row_of[name]["pairs"].append(pair)
        else:
            parts.append({"id": f"{name} and {other}", "name": name, "pairs": [pair]})
    for row in by_number.values():  # the comparisons with the one to keep matter most
        row["pairs"].sort(key=lambda pair: sorted([place_of[pair["item"]], place_of[pair["other"]]]))
    parts.sort(key=lambda row: -max(row["pairs"][0]["share"], row["pairs"][0]["other_share"]))
    return [by_number[number] for number in sorted(by_number)], parts
