"""`export`: files of what was flagged, at the source's own size, for other people and programs."""

import logging
import math
import posixpath
import tempfile
from collections.abc import Mapping
from numbers import Real

import numpy as np
import pandas as pd

from dask_sbc.batching import up_to
from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.cluster.run import running
from dask_sbc.engine.sources import FrameSelection, ProbedSource, check_unchanged, probe
from dask_sbc.errors import SbcError, attempt, blaming, counted, listed
from dask_sbc.flows.cameras import for_each_camera
from dask_sbc.media.encoding import picture_bytes, write_clip
from dask_sbc.media.pixels import to_bytes
from dask_sbc.media.source import Location, filesystem
from dask_sbc.media.timeline import Timeline, frame_rate
from dask_sbc.report.exported import Export, Record
from dask_sbc.report.painting import box_overlay, mask_overlay
from dask_sbc.store.extents import Event, source_mask
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, read_manifest
from dask_sbc.store.records import Settings
from dask_sbc.store.result import Scored
from dask_sbc.store.results import Results, folder_of, results_in
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.state import settings_by_state

logger = logging.getLogger(__name__)
_TASK_PIXELS = 1_000_000
_CRF = 14  # the loss is not visible

Job = tuple[Scored, list[Export]]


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


def _export(folder: Folder, target: Folder, margin: float) -> list[tuple[str, str, str]]:
    manifest = read_manifest(folder, ResultsManifest)
    rows = list(manifest.scored.values())
    if rows and all(row.threshold is None for row in rows):
        raise SbcError(f"{folder}: has no threshold, so nothing is flagged; score it with --threshold")
    flagged, record = [row for row in rows if row.flagged or manifest.events_of(row.item.name)], Record(target)
    settings = settings_by_state(folder, (row.state for row in flagged))
    jobs = [(row, _plan(row, manifest, folder, settings[row.state], record, margin)) for row in flagged]
    due = [(row, missing) for row, exports in jobs if (missing := [e for e in exports if not record.is_made(e)])]
    failures = _run(due, record, folder, target, settings, margin) if due else []
    files = [
        (posixpath.join(manifest.camera, row.item.name), content, target.child(path))
        for row, exports in jobs
        for one in filter(record.is_made, exports)
        for content, path in one.files.items()
    ]
    if failures and not files:
        raise SbcError(failures[0])
    if brief := [row.item.name for row, exports in jobs if row.flagged and not exports]:
        logger.warning("above the threshold too briefly for an event, so not exported: %s", listed(brief))
    if old := record.left_over({posixpath.join(manifest.camera, row.item.name) for row in rows}):
        logger.warning("%s: keeps %s of what is no longer flagged: %s", target, counted(len(old), "file"), listed(old))
    return files


def _plan(
    scored: Scored, manifest: ResultsManifest, results: Folder, settings: Settings, record: Record, margin: float
) -> list[Export]:
    item, camera = scored.item, manifest.camera
    if not settings.temporal:
        return [record.claim(camera, item, None, key_of(scored.key, scored.threshold))] if scored.flagged else []
    if scored.events is None:
        manifest.set_events(item.name, scored.find_events(scored.files(results, settings), settings))
    return [
        record.claim(camera, item, event, key_of(item.digest, event._replace(accepted=False), margin))
        for event in manifest.events_of(item.name)
    ]


def _run(
    jobs: list[Job], record: Record, results: Folder, target: Folder, settings: Mapping[str, Settings], margin: float
) -> list[str]:
    """Write the files on the workers, and return a message for each item that failed."""
    failures: list[str] = []
    record.write(final=False)  # first, so that a run that is killed leaves no file that seems to be another's
    try:
        with running("export", sees=[results.url, target.url]) as run:
            run.begin("Exporting", len(jobs))

            def fail(job: Job, error: SbcError) -> None:
                failures.append(f"cannot export {job[0].item.name}: {error}")
                run.fail(failures[-1])
                run.advance()

            for (_, exports), _ in map_items(
                run.client,
                each("export", _try_to_write, results, target, settings, margin),
                jobs,
                batches=up_to(_TASK_PIXELS, lambda job: math.prod(job[0].item.size) * job[0].item.frames),
                on_error=fail,
            ):
                for one in exports:
                    record.mark_made(one)
                run.metrics.items_done += 1
                run.advance()
    finally:
        record.write(final=True)
    return failures


def _try_to_write(job: Job, results: Folder, target: Folder, settings: Mapping[str, Settings], margin: float) -> object:
    return attempt(_write, *job, results, target, settings[job[0].state], margin)


def _write(
    scored: Scored, exports: list[Export], results: Folder, target: Folder, settings: Settings, margin: float
) -> None:
    item = scored.item
    check_unchanged(item)
    probed = probe(item.source)
    for event, files, _ in exports:
        if event is None:
            cells = scored.files(results, settings).map("irregularity")[0]
            mask = source_mask(cells > np.float64(scored.threshold), item.size, settings)
            pictures = {"overlay": mask_overlay(_frame(probed, 0), mask), "mask": mask * np.uint8(255)}
        else:
            pictures = {"still": box_overlay(_frame(probed, event.peak_frame), event.x0, event.y0, event.x1, event.y1)}
        for content, pixels in pictures.items():
            target.write(files[content], picture_bytes(pixels, "PNG"))
        if event is not None:  # after the still, which makes its folder
            timeline = probed._replace(pauses=item.pauses).timeline(item.frames / item.seconds)
            _write_clip(probed, timeline, event, margin, target / files["clip"])


def _frame(probed: ProbedSource, number: int) -> np.ndarray:
    (frame,) = FrameSelection.of(probed, np.array([number]), probed.probe.size).read()
    return to_bytes(frame)


def _write_clip(probed: ProbedSource, timeline: Timeline, event: Event, margin: float, file: Folder) -> None:
    """Every frame around the event, at its own time but for pauses. It goes through a file, being of any length."""
    times, every = timeline.footage, np.arange(len(timeline.times) - 1)
    starts, ends = timeline.seconds(every, every)
    start, end = starts[event.start_frame] - margin, ends[event.end_frame] + margin
    numbers = np.flatnonzero((ends > start + 1e-6) & (starts < end - 1e-6))
    frames = map(to_bytes, FrameSelection.of(probed, numbers, probed.probe.size).read())
    fs, path = filesystem(file.url)
    with blaming(file, "be written", OSError), tempfile.TemporaryDirectory() as scratch:
        write_clip(f"{scratch}/clip", frames, frame_rate(times), _CRF, times[numbers] - times[numbers[0]])
        fs.put_file(f"{scratch}/clip", path)
