"""`export`: masks, overlays, clips and stills of what was flagged, at the source's size.

Exported files are evidence, so none is ever written twice. A path is reserved by creating its *marker*, which only one
of several overlapping runs can do. The marker holds a hash of what the file shows, by which a later run recognises it.
"""

import logging
import math
import posixpath
import re
import shutil
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, count
from numbers import Real
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pandas as pd

from dask_sbc.batching import up_to
from dask_sbc.cluster.run import running
from dask_sbc.cluster.tasks import each
from dask_sbc.detection.events import defect_mask
from dask_sbc.engine.sources import check_readable
from dask_sbc.errors import SbcError, attempt, listed
from dask_sbc.flows.cameras import for_each_camera
from dask_sbc.flows.frames import FrameReader
from dask_sbc.media.drawing import box_overlay, mask_overlay, picture_bytes, write_clip
from dask_sbc.media.listing import EXPORT_MARKERS, export_marker
from dask_sbc.media.source import Location, Source
from dask_sbc.media.timeline import frame_rate
from dask_sbc.store.extents import Event, source_mask
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import name_without_suffix, safe_path
from dask_sbc.store.identity import original_name
from dask_sbc.store.manifest import key_of, read_manifest
from dask_sbc.store.packs import ItemFiles
from dask_sbc.store.records import Item
from dask_sbc.store.result_rows import ResultRow, with_files
from dask_sbc.store.results import Results, folder_of, results_in
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.rules import Rules

logger = logging.getLogger(__name__)
_TASK_PIXELS = 1_000_000
_MOST_JOINED_SECONDS = 300  # a van may stand for days, and its clip is written anew whenever that has grown
_CLOCK_SECONDS = 1.5  # names give times in whole seconds
_TIME_DIGITS = re.compile(r"(?<![A-Za-z\d])\d{2,}|\d{4,}")  # but not a camera's, as in ch02 or door_1
_CRF = 14  # visually lossless
_README = b"dask-sbc export marks its files here, so that they are neither exported again nor scored.\n"


class _FlaggedItem(NamedTuple):
    """An item to export: a flagged picture, or a video with `events`.

    `around` has the files that its clips reach into, each with the second of this one at which it begins.
    `peaks` has the strongest part, with its item, of each event that is stronger in one of those.
    """

    row: ResultRow
    files: ItemFiles
    events: list[Event]
    rules: Rules
    around: list[tuple[Item, float]]
    peaks: dict[str, tuple[Item, Event]]


def export(results: Results | Location, output: Location, *, margin: float = 3.0) -> pd.DataFrame:
    """Write each flagged picture's mask and overlay, and a clip and a still of each event, at the source's size.

    No file is ever overwritten or deleted. Run again, it writes only what is new or missing. Other content for a name
    that is taken, such as a mask at another threshold, gets a numbered name.
    An item whose source has gone or changed is logged as an error, and the rest are exported.

    Parameters
    ----------
    results : Results, path or URL
        What `score` returned, or its `output`, also with `per_folder`.
    output : path or URL
        The folder to fill.
    margin : float
        The seconds of footage before and after each event.

    Returns
    -------
    DataFrame
        A row for each file: its `item`, its `content` (mask, overlay, clip or still), and its absolute `path` or URL.

    Examples
    --------
    >>> import dask_sbc as sbc
    >>> from skimage import data
    >>> results = sbc.score({"brick": data.brick()[:64, :64]}, {"a": data.gravel()[:64, :64]}, "scored", threshold=0.1)
    >>> [path.split("/")[-1] for path in sbc.export(results, "flagged").path]
    ['brick_mask.png', 'brick_overlay.png']
    """
    if not (isinstance(margin, Real) and 0 <= margin < math.inf):
        raise SbcError(f"--margin must be a number of seconds, 0 or more, not {margin}")
    folder, target = folder_of(results), Folder.at(output)
    stores = results_in(folder)
    done = for_each_camera(stores, lambda camera: _export(stores[camera], target, float(margin)))
    return pd.DataFrame([file for files in done.values() for file in files], columns=["item", "content", "path"])


def _export(results: Folder, target: Folder, margin: float) -> list[tuple[str, str, str]]:
    """Export one camera's results, and return (item, content, path) for each file."""
    manifest = read_manifest(results, ResultsManifest)
    rows, camera = list(manifest.scored.values()), manifest.camera
    if rows and all(row.threshold is None for row in rows):
        raise SbcError(f"{results}: has no threshold, so nothing is flagged; score it with --threshold")
    flagged = [row for row in rows if row.flagged or manifest.events_of(row.item.name)]
    items, too_brief, dated = [], [], sorted((row for row in rows if row.start_time), key=_began)
    for row, stored in with_files(results, flagged):
        name, settings = row.item.name, stored.settings
        if settings.temporal and row.events is None:  # `score` was interrupted before it found them
            manifest.set_events(name, row.find_events(stored, manifest.rules))
        if settings.temporal and not manifest.events_of(name):
            too_brief.append(name)
        elif settings.temporal or row.flagged:
            events, around = manifest.events_of(name), _around(row, dated, margin)
            items.append(_FlaggedItem(row, stored, events, manifest.rules, around, {}))
    if too_brief:
        logger.warning("above the threshold too briefly for an event, so not exported: %s", listed(too_brief))
    if not items:
        return []
    files, failures = {}, []

    def fail(item: _FlaggedItem, error: SbcError) -> None:
        failures.append(f"cannot export {item.row.item.name}: {error}")
        run.fail(failures[-1])

    if EXPORT_MARKERS not in target.names():  # the folder must exist for the workers to check that they see it
        target.write(f"{EXPORT_MARKERS}/README.txt", _README)
    items = _joined(items, manifest, target)
    with running("export", sees=[results.url, target.url]) as run:
        work = each("export", partial(attempt, _export_item), target, camera, margin)
        batches = up_to(_TASK_PIXELS, lambda item: math.prod(item.row.item.size) * item.row.item.frames)
        for item, written in run.map("Exporting", work, items, batches=batches, on_error=fail):
            files[posixpath.join(camera, item.row.item.name)] = written
            run.metrics.items_done += 1
    if not files:
        raise SbcError(failures[0])
    return [(name, content, file.url) for name in sorted(files) for content, file in files[name]]


def _joined(items: Sequence[_FlaggedItem], manifest: ResultsManifest, target: Folder) -> list[_FlaggedItem]:
    """Let each event's first part run to its end, and drop the later parts that its clip then shows.

    If one of its files cannot be read, the parts are exported singly, unless an earlier run could join them.
    """
    ends, shown = dict[str, float](), set[tuple[str, str]]()
    for one, first in ((item, first) for item in items for first in item.row.ends):
        during = [item for item, at in one.around if 0 < at < one.row.ends[first]]
        parts = [row.item for row, _ in manifest.parts_after(first) if row.item in during]
        record = target / EXPORT_MARKERS / f"{key_of(first, sorted(item.digest for item in parts))}.joined"
        if parts and (record.exists() or not any(attempt(check_readable, item) for item in (one.row.item, *during))):
            record.create("", b"")
            ends[first] = one.row.ends[first]
            shown.update((item.name, first) for item in parts)
            if (peak := manifest.later_peak(one.row, first)) and peak[0] in parts:
                one.peaks[first] = peak

    def events_of(one: _FlaggedItem) -> Iterator[Event]:
        for event in one.events:  # a later part goes by the id that is listed
            if (one.row.item.name, listed_id := one.row.continues.get(event.id, event.id)) not in shown:
                yield event._replace(id=listed_id, end_seconds=ends.get(event.id, event.end_seconds))

    return [one._replace(events=list(events_of(one))) for one in items]


def _began(row: ResultRow) -> float:
    return row.start_time.timestamp() if row.start_time else math.nan


def _around(row: ResultRow, dated: Sequence[ResultRow], margin: float) -> list[tuple[Item, float]]:
    """The videos within `margin` of this one or its events, if named and sized like it. `dated` is in order of time."""
    if not row.start_time or row.item.frames == 1:
        return []
    reach = min(max([row.item.seconds, *row.ends.values()]), row.item.seconds + _MOST_JOINED_SECONDS)
    first = max(0, bisect_left(dated, _began(row) - margin, key=_began) - 1)
    stop = bisect_left(dated, _began(row) + reach + margin, key=_began)
    series = _TIME_DIGITS.sub("", row.item.name)
    alike = (one for one in dated[first:stop] if _TIME_DIGITS.sub("", one.item.name) == series)
    near = [(one.item, _began(one) - _began(row)) for one in alike if one is not row]
    if any(min(at + one.seconds, row.item.seconds - at) > _CLOCK_SECONDS for one, at in near):
        return []  # files that overlap in time are of several cameras, or have a wrong clock
    return [(one, at) for one, at in near if one.size == row.item.size]


def _export_item(flagged: _FlaggedItem, target: Folder, camera: str, margin: float) -> list[tuple[str, Folder]]:
    """Write an item's missing files, and return all of them by content. Its source is read only if one is missing."""
    row, files, events, rules, *_ = flagged
    reader = cache(partial(FrameReader, row.item))
    if files.settings.temporal:
        return [file for event in events for file in _export_event(flagged, reader, event, target, camera, margin)]
    limits = rules.thresholds(row.threshold or 0, row.item, row.start_time, files.settings)
    cells = defect_mask(files.map("irregularity")[0], limits)
    source = replace(row.item.source, name=original_name(row.item.name))
    stem = _first_stem(target, _item_stem(camera, source), camera, row.item.digest, posixpath.basename(source.name))
    key = key_of(row.item.digest, cells.tolist())
    mask_file, overlay_file = _reserve(target, stem, ["_mask.png", "_overlay.png"], key)
    mask = source_mask(cells, row.item.size, files.settings)
    if not overlay_file.exists():
        (frame,) = reader().source_frames([0])
        overlay_file.write("", picture_bytes(mask_overlay(frame, mask), "PNG"))
    if not mask_file.exists():
        mask_file.write("", picture_bytes(mask * np.uint8(255), "PNG"))
    return [("mask", mask_file), ("overlay", overlay_file)]


def _export_event(
    flagged: _FlaggedItem, reader: Callable[[], FrameReader], event: Event, target: Folder, camera: str, margin: float
) -> list[tuple[str, Folder]]:
    item = flagged.row.item
    # The name is like gate_20260301T221507Z_speed_e2ujb3umnf. Without a camera or a clock time, it has the item's name.
    if camera and event.start_time:
        place = safe_path(camera)
    else:
        place = _first_stem(target, _item_stem(camera, item.source), event.id, event.start_frame)
    time = re.sub(r"\.\d+|[^\dTZ]", "", event.start_time) or f"{event.start_seconds:08.2f}s"
    stem = f"{place}_{time}_{safe_path(event.kind)}_{event.id}"
    # A later file that arrives makes it another clip. An earlier one that is forgotten must not.
    earliest = -math.inf if event.start_time else 0.0
    latest = max([item.seconds, *(at + other.seconds for other, at in flagged.around)])
    span = max(event.start_seconds - margin, earliest), min(event.end_seconds + margin, latest)
    pictured, peak = flagged.peaks.get(event.id, (item, event))
    box = peak.x0, peak.y0, peak.x1, peak.y1
    key = key_of(event.id, span, peak.peak_frame, box)
    clip_file, still_file = _reserve(target, stem, [".mp4", ".png"], key, has_id=event.end_seconds <= item.seconds)
    if not clip_file.exists():
        _write_clip(reader(), flagged.around, event, margin, clip_file)
    if not still_file.exists():
        (frame,) = (reader() if pictured is item else FrameReader(pictured)).source_frames([peak.peak_frame])
        still_file.write("", picture_bytes(box_overlay(frame, *box), "PNG"))
    return [("clip", clip_file), ("still", still_file)]


def _item_stem(camera: str, source: Source) -> str:
    return safe_path(f"{camera}/{name_without_suffix(source)}")


def _first_stem(target: Folder, stem: str, *identity: object) -> str:
    """The `stem` under which an event or a picture was first exported, so that its files are found after a renaming."""
    record = target / EXPORT_MARKERS / f"{key_of(*identity)}.stem"
    record.create("", stem.encode())
    return safe_path(record.read("").decode() or stem)  # it is empty while an overlapping run writes it


def _reserve(target: Folder, stem: str, suffixes: Sequence[str], key: str, has_id: bool = False) -> list[Folder]:
    """The files for the content `key`, one for each suffix: the first of STEM, STEM~2, ... that are free or its own.

    If the name `has_id` of an event, a file without a marker counts as its own: the folder is older than markers, or
    was copied without them.
    """

    def is_own(file: Folder) -> bool:
        marker = file.parent / EXPORT_MARKERS / export_marker(posixpath.basename(file.url))
        if not file.exists() and marker.create("", key.encode()):
            return True
        return marker.read("") == key.encode() if marker.exists() else has_id

    stems = (stem if number == 1 else f"{stem}~{number}" for number in count(1))
    candidates = ([target / (numbered + suffix) for suffix in suffixes] for numbered in stems)
    return next(files for files in candidates if all(map(is_own, files)))


def _write_clip(
    own: FrameReader, around: Sequence[tuple[Item, float]], event: Event, margin: float, file: Folder
) -> None:
    """Encode the frames around an event at their own times, with the pauses in and between recordings left out."""
    first, last = own.timeline.seconds(np.array(event.start_frame), np.array(event.end_frame))
    is_continued = event.end_seconds > own.timeline.times[-1]
    start, end, frames, periods = first - margin, (event.end_seconds if is_continued else last) + margin, [], []
    others = ((attempt(FrameReader, item), at) for item, at in around if start < at + item.seconds and at < end)
    for reader, at in sorted([(own, 0.0), *others], key=itemgetter(1)):
        if isinstance(reader, SbcError) and is_continued and 0 < at < event.end_seconds:
            raise reader
        if not isinstance(reader, SbcError):  # a file that has gone only shortens the margin
            starts, ends = reader.timeline.seconds(every := np.arange(len(reader.timeline.times) - 1), every)
            if len(numbers := np.flatnonzero((at + ends > start + 1e-6) & (at + starts < end - 1e-6))):
                frames.append(reader.source_frames(numbers))
                periods.append(np.diff(reader.timeline.footage)[numbers])
    times = np.cumsum(np.concatenate([[0], *periods]))[:-1]
    with file.streaming("") as output, tempfile.TemporaryFile() as scratch:  # MP4 is written with seeks, unlike S3
        write_clip(scratch, chain(*frames), frame_rate(own.timeline.footage), _CRF, times)
        scratch.seek(0)
        shutil.copyfileobj(scratch, output)
