"""`duplicates`: the items of an archive that are copies of each other."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

from dask_sbc.cluster.runner import Job, run_job
from dask_sbc.config import setting
from dask_sbc.errors import counted
from dask_sbc.flows.archive.copies import search_copies, span_columns
from dask_sbc.flows.archive.output import BOX_COLUMNS, ArchiveResult, Columns, make_table, pairs_file, scratch_folder
from dask_sbc.flows.archive.thumbnails import ThumbnailEntry, source_thumbnails
from dask_sbc.flows.fit import fitted_reference
from dask_sbc.flows.inputs import Inputs, Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.media.source import Location
from dask_sbc.retrieval.copies.search import CopyCriteria
from dask_sbc.retrieval.copies.spans import Overlap, group_duplicates, one_for_each_pair, overlaps_of
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import check_own_table
from dask_sbc.store.records import Item
from dask_sbc.store.reference import Reference

COLUMNS: Columns = {"item": str, "group": int, "width": int, "height": int, "seconds": float}
PAIR_COLUMNS: Columns = {
    "item": str,
    "other": str,
    "duplicate": bool,
    **dict.fromkeys(("share", "other_share", "start", "end", "other_start", "other_end", "speed"), float),
    "mirrored": bool,
    **BOX_COLUMNS,
    "evidence": float,
}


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
        The items. For a fitted reference, its items' files are read.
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
        1, and the most complete member comes first. `attrs["failed"]` gives the cause for each item that could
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
    found = find_duplicates(sources, None, cache, **reading)
    return (found.table, found.pairs) if return_pairs else found.table


def find_duplicates(
    sources: Reference | Sources, file: Folder | None, cache: Location | None, **reading: Unpack[ReadingOptions]
) -> ArchiveResult:
    """Run `duplicates` for a command that will write its table of groups to `file`."""
    with scratch_folder(file, COLUMNS) as scratch:
        if file:
            check_own_table(pairs_file(file), list(PAIR_COLUMNS))
        if fitted := fitted_reference(sources):
            inputs, fps = Inputs([item.source for item in fitted.contents.items]), fitted.contents.settings.fps
        else:
            inputs, fps = find_inputs(sources, Reading(**reading), scratch), float(setting("fps"))
        thumbnails = Folder.at(cache or scratch.url)
        with run_job("duplicates", inputs, file) as job:
            entries, distinct, overlaps = source_thumbnails(job, fps, thumbnails), dict[str, ThumbnailEntry](), []
            # Of identical files only one is searched, so that they cannot crowd out other neighbours.
            for entry in entries:
                if (first := distinct.setdefault(entry.key, entry).item) is not entry.item:
                    seconds = 0 if entry.is_still else entry.item.footage_seconds
                    overlaps.append(Overlap.of_identical(entry.item.name, first.name, seconds))
                    job.done(entry.item.source)
            for is_still in False, True:
                of_kind = [entry for entry in distinct.values() if entry.is_still == is_still]
                overlaps += _search_each_other(job, of_kind, fps, thumbnails, scratch)
    return _result(overlaps, {entry.item.name: entry.item for entry in entries}, job.failed)


def _search_each_other(
    job: Job, entries: Sequence[ThumbnailEntry], fps: float, cache: Folder, scratch: Folder
) -> Iterator[Overlap]:
    """Search for each entry among the others. A pair may be found in both directions."""
    if len(entries) < 2:
        job.metrics.items_done += len(entries)
        return
    durations = [(entry.item.name, entry.item.footage_seconds) for entry in entries]
    queries, criteria = [entry.item.source for entry in entries], CopyCriteria(mirror=True, exhaustive=False)
    for item, spans in search_copies(job, queries, entries, criteria, cache, scratch, fps=fps, skip_self=True):
        yield from overlaps_of(item.name, item.footage_seconds, spans, durations)


def _result(overlaps: Sequence[Overlap], items: dict[str, Item], failed: Mapping[str, str]) -> ArchiveResult:
    items = {name: item for name, item in items.items() if name not in failed}
    pairs = one_for_each_pair(one for one in overlaps if one.item in items and one.other in items)
    barred = {one.other for one in overlaps if one.other_has_bars}
    groups = group_duplicates(pairs, {name: math.prod(item.size) for name, item in items.items()}, barred)
    numbers = {name: number for number, names in enumerate(groups, 1) for name in names}
    members = [
        [name, number, *items[name].size[::-1], round(items[name].seconds, 3) if items[name].frames > 1 else math.nan]
        for name, number in numbers.items()
    ]
    rows = sorted((_pair_row(pair, items, numbers) for pair in pairs), key=lambda row: (not row[2], *row[:2]))
    found = f"{len(members)} duplicates in {counted(len(groups), 'group')}" if groups else "no duplicates"
    summary, pair_table = f"{found} among {counted(len(items), 'item')}", make_table(rows, PAIR_COLUMNS, failed)
    return ArchiveResult(make_table(members, COLUMNS, failed), items, summary=summary, pairs=pair_table)


def _pair_row(pair: Overlap, items: Mapping[str, Item], groups: Mapping[str, int]) -> list[object]:
    span, shares = pair.span, (round(pair.share, 3), round(pair.other_share, 3))
    times, box = span_columns(span, items[pair.item], items[pair.other])
    times = [math.nan] * len(times) if span.is_still else times
    is_duplicate = groups.get(pair.item, 0) == groups.get(pair.other)
    return [pair.item, pair.other, is_duplicate, *shares, *times, span.mirrored, *box, round(span.evidence, 1)]
