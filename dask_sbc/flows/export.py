"""`export`: masks, overlays, clips and stills of what was flagged, at the source's size."""

import json
import logging
import math
import posixpath
import re
import tempfile
from functools import partial
from itertools import filterfalse
from numbers import Real
from typing import NamedTuple

import msgspec
import numpy as np
import pandas as pd

from dask_sbc.batching import up_to
from dask_sbc.cluster.run import running
from dask_sbc.cluster.tasks import each, map_items
from dask_sbc.errors import SbcError, attempt, blaming, counted, listed
from dask_sbc.flows.cameras import for_each_camera
from dask_sbc.flows.frames import FrameReader
from dask_sbc.media.drawing import box_overlay, mask_overlay, picture_bytes, write_clip
from dask_sbc.media.listing import EXPORT_RECORD
from dask_sbc.media.source import Location, filesystem
from dask_sbc.media.timeline import frame_rate
from dask_sbc.store.contents import settings_by_state
from dask_sbc.store.extents import Event, source_mask
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import casefold_path, name_without_suffix, safe_path
from dask_sbc.store.manifest import key_of, read_manifest
from dask_sbc.store.records import Item, Settings
from dask_sbc.store.results import Results, folder_of, results_in
from dask_sbc.store.results_manifest import ResultRow, ResultsManifest

logger = logging.getLogger(__name__)
_TASK_PIXELS = 1_000_000
_CRF = 14  # visually lossless
_PICTURE_SUFFIXES = {"mask": "_mask.png", "overlay": "_overlay.png"}
_EVENT_SUFFIXES = {"clip": ".mp4", "still": ".png"}


class _Export(NamedTuple):
    """The files of an event, or with None of a flagged picture: their paths by content, and a hash of their inputs."""

    event: Event | None
    files: dict[str, str]
    key: str


class _ItemExports(NamedTuple):
    scored: ResultRow
    settings: Settings
    exports: list[_Export]


class _ExportedFile(msgspec.Struct):
    """A file's `item`, a hash of that item's name and URL, and its export's key, which is None until it is written."""

    item: str
    owner: str
    key: str | None = msgspec.field(default=None, name="made")


class _ExportRecord:
    """Records which files in a folder `export` wrote, and assigns paths that no other export or program uses."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self._claimed = folder, set[str]()
        self._files: dict[str, _ExportedFile] = {}
        if EXPORT_RECORD in folder.names():
            with blaming(folder / EXPORT_RECORD, "be read, it is damaged", ValueError, RecursionError):
                self._files = msgspec.convert(json.loads(folder.read(EXPORT_RECORD)), dict[str, _ExportedFile])
        self._owners = {casefold_path(path): file.owner for path, file in self._files.items()}

    def claim(self, camera: str, item: Item, event: Event | None, key: str) -> _Export:
        """Assign the plain paths if they are free or already this item's, and otherwise numbered ones."""
        stem, owner, number = _file_stem(camera, item, event), key_of(item.name, item.source.url), 1
        suffixes = _PICTURE_SUFFIXES if event is None else _EVENT_SUFFIXES
        files = {content: stem + suffix for content, suffix in suffixes.items()}
        while not all(self._is_free(path, owner) for path in files.values()):
            number += 1
            files = {content: f"{stem}~{number}{suffix}" for content, suffix in suffixes.items()}
        for path in files.values():
            self._files.setdefault(path, _ExportedFile(posixpath.join(camera, item.name), owner))
            self._owners[casefold_path(path)] = owner
            self._claimed.add(path)
        return _Export(event, files, key)

    def is_written(self, export: _Export) -> bool:
        return all(self._files[path].key == export.key and self.folder.exists(path) for path in export.files.values())

    def mark_written(self, export: _Export) -> None:
        for path in export.files.values():
            self._files[path].key = export.key

    def unclaimed(self, items: set[str]) -> list[str]:
        """These items' files from earlier runs that this run has not claimed."""
        earlier = (path for path, file in self._files.items() if file.item in items and path not in self._claimed)
        return sorted(filter(self.folder.exists, earlier))

    def save(self, final: bool) -> None:
        """The `final` record releases the paths at which nothing was written."""
        kept = {path: file for path, file in self._files.items() if not final or file.key or self.folder.exists(path)}
        self.folder.write(EXPORT_RECORD, json.dumps(msgspec.to_builtins(kept), indent=1, sort_keys=True).encode())

    def _is_free(self, path: str, owner: str) -> bool:
        if casefold_path(path) in self._owners:
            return self._owners[casefold_path(path)] == owner and path not in self._claimed
        return not self.folder.exists(path)


def _file_stem(camera: str, item: Item, event: Event | None) -> str:
    """The path of an export's files without their suffix, such as `gate_20260301T221507Z_speed_e2ujb3umnf`.

    Without a camera or a clock time, it has the item's name. Without a clock time, it has the seconds into the item.
    """
    stem = safe_path(
        camera if camera and event and event.start_time else f"{camera}/{name_without_suffix(item.source)}"
    )
    if event is None:
        return stem
    time = re.sub(r"\.\d+|[^\dTZ]", "", event.start_time) or f"{event.start_seconds:08.2f}s"
    return f"{stem}_{time}_{safe_path(event.kind)}_{event.id}"


def export(results: Results | Location, output: Location, *, margin: float = 3.0) -> pd.DataFrame:
    """Write each flagged picture's mask and overlay, and a clip and a still of each event, at the source's size.

    Run again, it writes only what is new, changed or missing. It deletes nothing, and overwrites only its own files.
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
    flagged, record = [row for row in rows if row.flagged or manifest.events_of(row.item.name)], _ExportRecord(target)
    by_state = settings_by_state(results, (row.state for row in flagged))
    items = []
    for row in flagged:
        item, settings = row.item, by_state[row.state]
        if settings.temporal:
            if row.events is None:
                manifest.set_events(item.name, row.find_events(row.files(results, settings), settings))
            events = manifest.events_of(item.name)
            keys = [key_of(item.digest, event._replace(accepted=False), margin) for event in events]
            exports = [record.claim(camera, item, event, key) for event, key in zip(events, keys, strict=True)]
        else:
            exports = [record.claim(camera, item, None, key_of(row.key, row.threshold))] if row.flagged else []
        items.append(_ItemExports(row, settings, exports))

    missing = (one._replace(exports=list(filterfalse(record.is_written, one.exports))) for one in items)
    due = [one for one in missing if one.exports]
    failures = _write_on_workers(due, results, record, margin) if due else []
    files = [
        (posixpath.join(camera, row.item.name), content, target.child(path))
        for row, _, exports in items
        for one in filter(record.is_written, exports)
        for content, path in one.files.items()
    ]
    if failures and not files:
        raise SbcError(failures[0])
    if brief := [row.item.name for row, _, exports in items if row.flagged and not exports]:
        logger.warning("above the threshold too briefly for an event, so not exported: %s", listed(brief))
    if old := record.unclaimed({posixpath.join(camera, row.item.name) for row in rows}):
        logger.warning("%s: keeps %s of what is no longer flagged: %s", target, counted(len(old), "file"), listed(old))
    return files


def _write_on_workers(items: list[_ItemExports], results: Folder, record: _ExportRecord, margin: float) -> list[str]:
    """Write the items' files, and return a message for each item that failed."""
    failures: list[str] = []

    def pixels(item: _ItemExports) -> int:
        return math.prod(item.scored.item.size) * item.scored.item.frames

    def fail(item: _ItemExports, error: SbcError) -> None:
        failures.append(f"cannot export {item.scored.item.name}: {error}")
        run.fail(failures[-1])
        run.advance()

    record.save(final=False)  # first, or a killed run would leave files that seem to be another program's
    try:
        with running("export", sees=[results.url, record.folder.url]) as run:
            run.begin("Exporting", len(items))
            work = each("export", partial(attempt, _write_item), results, record.folder, margin)
            for item, _ in map_items(run.client, work, items, batches=up_to(_TASK_PIXELS, pixels), on_error=fail):
                for one in item.exports:
                    record.mark_written(one)
                run.metrics.items_done += 1
                run.advance()
    finally:
        record.save(final=True)
    return failures


def _write_item(item: _ItemExports, results: Folder, target: Folder, margin: float) -> None:
    scored, settings, exports = item
    reader = FrameReader(scored.item)
    for event, files, _ in exports:
        (frame,) = reader.source_frames([event.peak_frame if event else 0])
        if event is None:
            cells = scored.files(results, settings).map("irregularity")[0]
            mask = source_mask(cells > np.float64(scored.threshold), reader.size, settings)
            target.write(files["overlay"], picture_bytes(mask_overlay(frame, mask), "PNG"))
            target.write(files["mask"], picture_bytes(mask * np.uint8(255), "PNG"))
        else:
            still = box_overlay(frame, event.x0, event.y0, event.x1, event.y1)
            target.write(files["still"], picture_bytes(still, "PNG"))  # first, since it creates the folder
            _write_clip(reader, event, margin, target / files["clip"])


def _write_clip(reader: FrameReader, event: Event, margin: float, file: Folder) -> None:
    """Encode the frames around an event, with their own timing less pauses. A temporary file bounds the memory."""
    times, every = reader.timeline.footage, np.arange(len(reader.timeline.times) - 1)
    starts, ends = reader.timeline.seconds(every, every)
    start, end = starts[event.start_frame] - margin, ends[event.end_frame] + margin
    numbers = np.flatnonzero((ends > start + 1e-6) & (starts < end - 1e-6))
    frames, (fs, path) = reader.source_frames(numbers), filesystem(file.url)
    with blaming(file, "be written", OSError), tempfile.TemporaryDirectory() as scratch:
        write_clip(f"{scratch}/clip", frames, frame_rate(times), _CRF, times[numbers] - times[numbers[0]])
        fs.put_file(f"{scratch}/clip", path)
