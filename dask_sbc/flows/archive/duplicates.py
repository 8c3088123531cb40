"""`duplicates`: the items of an archive that are copies of each other."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from dask_sbc.cluster.run import running
from dask_sbc.config import setting
from dask_sbc.flows.archive.tally import Tally
from dask_sbc.flows.copies.entries import enter_sources, footage_of
from dask_sbc.flows.copies.indexing import build_index
from dask_sbc.flows.copies.searching import search_each, span_columns, working_folder
from dask_sbc.flows.inputs.finding import Inputs, Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.flows.reference.fit import fitted_reference
from dask_sbc.media.source import Location
from dask_sbc.retrieval.copies.overlaps import Overlap, group_duplicates, one_for_each_pair, overlaps_of
from dask_sbc.retrieval.copies.search import Wanted
from dask_sbc.retrieval.copies.spans import CopiedSpan
from dask_sbc.retrieval.copies.thumbnails import Box
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item
from dask_sbc.store.reference import Reference
from dask_sbc.store.thumbnails import Entry

if TYPE_CHECKING:
    import pandas as pd

COLUMNS: dict[str, type] = {"item": str, "group": int, "width": int, "height": int, "seconds": float}
PAIR_COLUMNS: dict[str, type] = {
    "item": str,
    "other": str,
    "duplicate": bool,
    **dict.fromkeys(("share", "other_share", "start", "end", "other_start", "other_end", "speed"), float),
    "mirrored": bool,
    **dict.fromkeys(("x0", "y0", "x1", "y1"), int),
    "evidence": float,
}


class Duplicates(NamedTuple):
    """The two tables of `duplicates`, with all the items that were searched."""

    groups: "pd.DataFrame"
    pairs: "pd.DataFrame"
    items: dict[str, Item]


def duplicates(
    sources: Reference | Sources,
    *,
    return_pairs: bool = False,
    cache: Location | None = None,
    **reading: Unpack[ReadingOptions],
) -> Any:
    """Group the videos, and the images, that are copies of each other.

    Parameters
    ----------
    sources : Reference, path, array, Corpus, or a list or mapping of them
        The items. A fitted reference stands for its items' files.
    return_pairs : bool
        Return the table of pairs as well.
    cache : path, optional
        A folder in which to keep the items' thumbnails, so that a later call need not make them again.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.

    Returns
    -------
    groups : pandas.DataFrame
        One row for each item that has a duplicate: item, group, width, height and seconds. Groups are numbered from
        1, and the member that shows the most comes first. `attrs["failed"]` gives the cause for each item that could
        not be read.
    pairs : pandas.DataFrame
        Only with `return_pairs`. One row for each two items that share footage: item, other, duplicate, and the share
        of each that is in both. The other columns describe their strongest span, as `reuse` does.

    Examples
    --------
    >>> import dask_sbc as sbc
    >>> from skimage import data
    >>> pictures = {"camera": data.camera(), "coins": data.coins(), "detail": data.camera()[40:, 80:]}
    >>> sbc.duplicates(pictures)[["item", "group"]]
         item  group
    0  camera      1
    1  detail      1
    """
    found = find_duplicates(sources, cache, Reading(**reading), None)
    return (found.groups, found.pairs) if return_pairs else found.groups


def find_duplicates(
    sources: Reference | Sources, cache: Location | None, reading: Reading, table: Folder | None
) -> Duplicates:
    """`table` is the CSV file that a command will write."""
    with working_folder(table) as work:
        if reference := fitted_reference(sources):
            inputs, fps = Inputs([item.source for item in reference.contents.items]), reference.contents.settings.fps
        else:
            inputs, fps = find_inputs(sources, reading, work), float(setting("fps"))
        inputs.stage()
        kept = work if cache is None else Folder.at(cache)
        with running("duplicates", table=table, sees=inputs.samples()) as run:
            tally = Tally(run, inputs.sources, inputs.unsettled)
            entries = enter_sources(run, inputs.sources, fps, kept, tally.fail)
            items, firsts = {entry.item.name: entry.item for entry in entries}, dict[str, Entry]()
            # Of files with the same bytes one is searched, so that a thousand of them crowd out nothing.
            overlaps = [
                _identical(entry.item, firsts[entry.key].item)
                for entry in entries
                if firsts.setdefault(entry.key, entry) is not entry
            ]
            run.metrics.items_done += len(overlaps)
            for is_still in False, True:
                alike = [entry for entry in firsts.values() if (entry.item.frames == 1) == is_still]
                overlaps += _overlaps(tally, alike, fps, work, kept)
            return _tables(tally, overlaps, items)


def _identical(item: Item, other: Item) -> Overlap:
    seconds = item.footage_seconds * (item.frames > 1)
    return Overlap(
        item.name, other.name, 1.0, 1.0, CopiedSpan(0, False, 0, seconds, 0, seconds, Box(), Box(), math.nan)
    )


def _overlaps(tally: Tally, entries: Sequence[Entry], fps: float, work: Folder, cache: Folder) -> Iterator[Overlap]:
    """Search each entry among the others. A pair may be found from both sides."""
    if len(entries) < 2:
        tally.run.metrics.items_done += len(entries)
        return
    index, numbers = build_index(tally.run, entries, work, cache), {one.item.name: n for n, one in enumerate(entries)}
    sources = [(entry.item.name, entry.item.footage_seconds) for entry in entries]
    tally.run.begin("Searching", len(entries))
    footage = footage_of(tally.run, (entry.item.source for entry in entries), fps, tally.fail)
    queries = ((one, [numbers[one.item.name]]) for one in footage)
    for item, spans in search_each(tally, queries, index, entries, Wanted(mirror=True, every=False)):
        yield from overlaps_of(item.name, item.footage_seconds, spans, sources)


def _tables(tally: Tally, overlaps: Sequence[Overlap], items: dict[str, Item]) -> Duplicates:
    pairs = one_for_each_pair(one for one in overlaps if tally.failed.keys().isdisjoint((one.item, one.other)))
    barred = {one.other for one in overlaps if one.other_has_bars}
    groups = group_duplicates(pairs, {name: math.prod(item.size) for name, item in items.items()}, barred)
    numbers = {name: number for number, names in enumerate(groups, 1) for name in names}
    members = [
        [name, number, *items[name].size[::-1], round(items[name].seconds, 3) if items[name].frames > 1 else math.nan]
        for name, number in numbers.items()
    ]
    rows = [
        (one.item, one.other, numbers.get(one.item, 0) == numbers.get(one.other), *_pair_columns(one, items))
        for one in pairs
    ]
    rows.sort(key=lambda row: (not row[2], *row[:2]))
    return Duplicates(tally.table(members, COLUMNS), tally.table(rows, PAIR_COLUMNS), items)


def _pair_columns(pair: Overlap, items: dict[str, Item]) -> list[float]:
    times, box = span_columns(pair.span, items[pair.item], items[pair.other])
    times = [math.nan] * len(times) if pair.span.is_still else times
    return [
        round(pair.share, 3),
        round(pair.other_share, 3),
        *times,
        pair.span.mirrored,
        *box,
        round(pair.span.evidence, 1),
    ]
