"""`duplicates`: the items of an archive that are copies of each other, and which of them can be deleted."""

import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from dask_sbc.cluster.runner import ItemPlan, Job, Subtask, run_job
from dask_sbc.cluster.tasks import each
from dask_sbc.config import setting
from dask_sbc.engine.sources import FrameSelection, check_unchanged, probe_item
from dask_sbc.errors import attempt, blaming, counted
from dask_sbc.flows.archive.catalogue import lone_reference, report_unread
from dask_sbc.flows.archive.comparing import with_alterations
from dask_sbc.flows.archive.copies import search_copies, span_columns
from dask_sbc.flows.archive.output import BOX_COLUMNS, ArchiveResult, Columns, make_table, pairs_file, scratch_folder
from dask_sbc.flows.archive.thumbnails import BACKGROUND, ThumbnailEntry, batched_by_frames, source_thumbnails, to_grey
from dask_sbc.flows.inputs import Inputs, Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.flows.references import fitted_reference
from dask_sbc.media.containers import open_video
from dask_sbc.media.images import open_image
from dask_sbc.media.pixels import to_bytes
from dask_sbc.media.source import Location, Source, array_digest, filesystem, is_local, local_path
from dask_sbc.retrieval.copies.groups import Member, Overlap, detail_spectrum, find_groups, overlaps_of
from dask_sbc.retrieval.copies.search import CopyCriteria
from dask_sbc.retrieval.copies.spans import CopiedSpan
from dask_sbc.retrieval.copies.thumbnails import UnitBox
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import check_own_table
from dask_sbc.store.records import Item
from dask_sbc.store.reference import Reference

logger = logging.getLogger(__name__)
COLUMNS: Columns = {
    "item": str,
    **dict.fromkeys(("group", "width", "height"), int),
    "seconds": float,
    "bytes": "Int64",
    "codec": str,
    "modified": str,
    "keep": bool,
    "replaced_by": object,
}
PAIR_COLUMNS: Columns = {
    "item": str,
    "other": str,
    "duplicate": bool,
    **dict.fromkeys(("share", "other_share", "start", "end", "other_start", "other_end", "speed"), float),
    "mirrored": bool,
    **BOX_COLUMNS,
    "evidence": float,
    "relation": str,
}
_SMALL_SIDE = 128  # a smaller picture may have too few pixels to give the evidence that a copy needs
_GREY_CHROMA = 2.0  # the mean spread between the channels that compression gives a grey picture
_BIN_OR_SNAPSHOT = re.compile(r"^[#@~$.]|recycle|trash", re.IGNORECASE)  # such as #recycle, @GMT-… and .zfs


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
        One row for each item that has a duplicate: item, group, width, height, seconds, and its file's bytes, codec and
        date `modified`. Groups are numbered from 1, and the best member comes first. `keep` is false only if a kept
        member, `replaced_by`, clearly holds all that this one does. `attrs["failed"]` gives the cause for each item
        that could not be read.
    pairs : pandas.DataFrame
        Only with `return_pairs`. One row for each two items that share footage: item, other, duplicate, and the share
        of each that is in both. The next columns describe their strongest span, as `reuse` does. `relation` is
        "identical", "copy", "altered" or, for pictures that differ where a logo would lie, "patched".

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
    # Only the first columns must match, since the tables of earlier releases have fewer.
    with scratch_folder(file, list(COLUMNS)[:5]) as scratch:
        if file:
            check_own_table(pairs_file(file), list(PAIR_COLUMNS)[:3])
        if fitted := fitted_reference(lone_reference(sources)):
            inputs, fps = Inputs([item.source for item in fitted.contents.items]), fitted.contents.settings.fps
        else:
            inputs, fps = find_inputs(sources, Reading(**reading), scratch), float(setting("fps"))
        inputs.sources, thumbnails = _one_path_per_file(inputs.sources), Folder.at(cache or scratch.url)
        with run_job("duplicates", inputs, file) as job:
            unread = report_unread(job, fitted) if fitted else {}
            entries = source_thumbnails(job, fps, thumbnails)
            # Of identical files only one is searched, so that they cannot crowd out other neighbours.
            distinct = {entry.key: entry for entry in reversed(entries)}
            searched = [entry for entry in entries if distinct[entry.key] is entry]
            overlaps = _equal_pairs((entry.item, entry.key) for entry in entries)
            for is_still in False, True:
                of_kind = [entry for entry in searched if entry.is_still == is_still]
                overlaps += _search_each_other(job, of_kind, fps, thumbnails, scratch)
            small = [one.item for one in searched if one.is_still and min(one.item.size) < _SMALL_SIDE]
            wanted = {item.name for item in small}.union(*(one[:2] for one in overlaps if one.is_whole or one.trimmed))
            plans = [
                ItemPlan(one.item.source, one.item.name, [Subtask((one.item, distinct[one.key].item.name))])
                for one in entries
                if one.item.name in wanted and one.item.name not in job.failed
            ]
            batches = batched_by_frames(lambda task: task[0].frames)
            measured = job.map("Measuring", each("measure", partial(attempt, _measure)), plans, batches=batches)
            members = {name: member for name, [member] in measured}
            overlaps = with_alterations(job, overlaps, {entry.item.name: entry.item for entry in entries})
            overlaps += _equal_pairs((item, members[item.name].pixel_digest) for item in small if item.name in members)
            items = {entry.item.name: entry.item for entry in entries if entry.item.name not in job.failed}
            job.metrics.items_done = len(items)
    overlaps = [one for one in overlaps if one.item in items and one.other in items]
    return _result(overlaps, items, members, unread | job.failed)


def _remoteness(source: Source) -> int:
    """The number of symbolic links, bins and snapshot folders in a source's path. The live file has the fewest."""
    path = Path(local_path(source.url))
    links = sum(map(os.path.islink, [path, *path.parents])) if is_local(source.url) else 0
    return links + sum(bool(_BIN_OR_SNAPSHOT.search(folder)) for folder in path.parent.parts)


def _one_path_per_file(sources: Sequence[Source]) -> list[Source]:
    """Leave out further paths to one file. They are no duplicates: deleting `latest/a.mp4` may delete the only copy."""
    files = dict[object, Source]()
    for source in sorted(sources, key=_remoteness):
        identity: object = source
        if source.kind not in ("memory", "volume") and is_local(source.url):
            with suppress(OSError):  # it fails as an item
                identity = (stat := os.stat(local_path(source.url))).st_dev, stat.st_ino or source.url
        files.setdefault(identity, source)
    if links := len(sources) - len(files):
        logger.info("passed over %s to files that are searched under another name", counted(links, "link"))
    return sorted(files.values(), key=lambda source: source.name)


def _equal_pairs(digests: Iterable[tuple[Item, str]]) -> list[Overlap]:
    """The overlap of each item with the first that has the same digest. No evidence is measured for these."""
    firsts, overlaps = dict[str, Item](), []
    for item, digest in digests:
        if (first := firsts.setdefault(digest, item)) is not item:
            seconds = item.footage_seconds if item.frames > 1 else 0
            span = CopiedSpan(0, False, 0, seconds, 0, seconds, UnitBox(), UnitBox(), math.nan)
            overlaps.append(Overlap(item.name, first.name, 1.0, 1.0, span))
    return overlaps


def _measure(task: tuple[Item, str]) -> Member:
    """Read a file's size, date and codec, and its middle frame at full size."""
    item, searched_as = task
    check_unchanged(item)  # its thumbnails may come from the cache
    source, codec, tracks, file_bytes, modified = item.source, "array", [], 0, 0.0
    [frame] = FrameSelection.of(probe_item(item), np.array([item.frames // 2]), item.size).read(BACKGROUND)
    if source.kind == "video":
        with open_video(source.url) as (container, stream):
            codec = stream.codec_context.codec.canonical_name
            channels = [one.codec_context.channels if one.codec_context else 1 for one in container.streams.audio]
            tracks = [f"sound {n}.{channel}" for n, count in enumerate(channels) for channel in range(count)]
            tracks += [f"subtitles {n}" for n in range(len(container.streams.subtitles))]
    elif source.kind in ("image", "frames"):
        with open_image(source.parts[0] if source.parts else source.url) as image:
            codec = str(image.format).lower()
    if source.kind not in ("memory", "volume"):
        for fs, path in map(filesystem, source.parts or [source.url]):
            with blaming(source.url, "be read", OSError):
                file_bytes += fs.du(path) if source.kind == "array" else fs.size(path)
            with suppress(OSError, NotImplementedError):  # an object store has no dates for folders
                modified = max(modified, fs.modified(path).timestamp())
    has_colour = np.ptp(to_bytes(frame[::4, ::4]), axis=2).mean() > _GREY_CHROMA
    features = {"colour": has_colour, "16 bits": frame.itemsize > 1, **dict.fromkeys(tracks, True)}
    return Member(
        *(searched_as, item.size, item.footage_seconds, item.frames / item.footage_seconds),
        *(file_bytes, codec, modified, _remoteness(source)),
        features=frozenset(feature for feature, is_there in features.items() if is_there),
        spectrum=detail_spectrum(to_grey(frame)),
        pixel_digest=array_digest(frame),
    )


def _search_each_other(
    job: Job, entries: Sequence[ThumbnailEntry], fps: float, cache: Folder, scratch: Folder
) -> Iterator[Overlap]:
    """Search for each entry among the others. A pair may be found in both directions."""
    if len(entries) < 2:
        return
    durations = [(entry.item.name, entry.item.footage_seconds) for entry in entries]
    queries, criteria = [entry.item.source for entry in entries], CopyCriteria(mirror=True, exhaustive=False)
    for item, spans in search_copies(job, queries, entries, criteria, cache, scratch, fps=fps, skip_self=True):
        yield from overlaps_of(item.name, item.footage_seconds, spans, durations)


def _result(
    overlaps: Sequence[Overlap], items: Mapping[str, Item], members: Mapping[str, Member], failed: Mapping[str, str]
) -> ArchiveResult:
    groups, pairs = find_groups(overlaps, members)
    rows = [
        _member_row(items[name], number, members[name], replacement)
        for number, group in enumerate(groups, 1)
        for name, replacement in group.items()
    ]
    numbers = {row[0]: row[1] for row in rows}
    pair_rows = sorted((_pair_row(pair, items, numbers) for pair in pairs), key=lambda row: (not row[2], *row[:2]))
    table, pair_table = make_table(rows, COLUMNS, failed), make_table(pair_rows, PAIR_COLUMNS, failed)
    found = f"{len(rows)} duplicates in {counted(len(groups), 'group')}" if groups else "no duplicates"
    summary = f"{found} among {counted(len(items), 'item')}"
    if groups:
        summary += f"; {(~table.keep).sum()} can be deleted"
    if patched := sum(pair.span.has_patch for pair in pairs):
        summary += f"; {counted(patched, 'pair')} of pictures alike but for a corner or edge"
    return ArchiveResult(table, items, summary=summary, pairs=pair_table)


def _member_row(item: Item, group: int, member: Member, replacement: str | None) -> list[Any]:
    seconds = round(item.seconds, 3) if item.frames > 1 else math.nan
    modified = datetime.fromtimestamp(member.modified).isoformat(" ", "seconds") if member.modified else ""
    file = member.file_bytes or None, member.codec, modified
    return [item.name, group, *item.size[::-1], seconds, *file, replacement is None, replacement]


def _pair_row(pair: Overlap, items: Mapping[str, Item], groups: Mapping[str, int]) -> list[object]:
    span, shares = pair.span, (round(pair.share, 3), round(pair.other_share, 3))
    times, box = span_columns(span, items[pair.item], items[pair.other])
    times = [math.nan] * len(times) if span.is_still else times
    is_duplicate = groups.get(pair.item, 0) == groups.get(pair.other)
    relation = "patched" if span.has_patch else "altered" if span.is_altered else "copy"
    relation = "identical" if items[pair.item].digest == items[pair.other].digest else relation
    return [*pair[:2], is_duplicate, *shares, *times, span.mirrored, *box, round(span.evidence, 1), relation]
