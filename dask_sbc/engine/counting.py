"""The tasks of `count`: a period's background, the blobs to learn from, a span's detections, and an item's tracks.

One source frame in each `stride` is sampled. A *period* is a few minutes of an item that share one background, and a
*span* the part of a period that one task detects figures in.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from dask_sbc.counting.detection import DETECTION, TemplateBank, detect
from dask_sbc.counting.figures import BODY, MARGIN, WIDEST, FigureModel, solid_blobs
from dask_sbc.counting.tracking import FigureTracker
from dask_sbc.counting.zones import FRAME, ActivitySummary, Line, ZoneCounter, boxes_of, directions_of, is_in_view
from dask_sbc.engine.ignoring import ignored_pixels
from dask_sbc.engine.sources import FrameSelection
from dask_sbc.errors import SbcError, attempt
from dask_sbc.imaging.background import Background, is_other_view
from dask_sbc.media.pixels import to_bytes
from dask_sbc.store.counts import (
    ITEM_TABLES,
    MOT,
    SUMMARY_FILE,
    CountedItem,
    CountTotals,
    DetectedItem,
    ZonesAndLines,
    work_folder,
)
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import csv_bytes

BLOB = np.dtype([("measures", "f8", 4), ("mask", "u1", (BODY + 2 * MARGIN, WIDEST // 8))])
"""What `solid_blobs` yields, with the mask packed along x."""
_BLOBS_PER_TASK = 400


class PeriodFrames(NamedTuple):
    """Some frames of one period, and the file of that period's background."""

    background_file: Folder
    selections: list[FrameSelection]

    def read(self) -> Iterator[np.ndarray]:
        return (to_bytes(frame) for selection in self.selections for frame in selection.read())


class DetectionSpan(NamedTuple):
    """Consecutive FRAMEs, their `sampled` pixels, and the `file` for their detections."""

    file: Folder
    frames: np.ndarray
    stride: int
    sampled: PeriodFrames


def spread_evenly(count: int, most: int) -> np.ndarray:
    """Up to `most` indexes that are spread evenly over `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(most, count)).round().astype(int)


def read_background(file: Folder) -> Background | None:
    """A period's background, or None if the camera moved."""
    picture, tolerance, shakes, moved = file.read_tables("", *Background._fields, "moved")
    return None if moved else Background(picture, tolerance, bool(shakes))


def write_background(sample: PeriodFrames) -> bool | SbcError:
    """Estimate and store a period's background, and return whether the camera moved."""
    if isinstance(frames := attempt(list[np.ndarray], sample.read()), SbcError):
        return frames
    background = Background.estimate(frames)
    moved = background.moves_in(frames)
    sample.background_file.write_tables("", background._asdict() | {"moved": np.array(moved)})
    return moved


def sample_blobs(sample: PeriodFrames, view: np.ndarray) -> np.ndarray:
    """A sample of the BLOBs in these frames. It is empty unless their background shows this `view`."""
    background = read_background(sample.background_file)
    if background is None or is_other_view(background.picture, view):
        return np.zeros(0, BLOB)
    found = (blob for frame in sample.read() for blob in solid_blobs(background.aligned(frame), background))
    blobs = np.array([(measures, np.packbits(mask, axis=-1)) for measures, mask in found], BLOB)
    return blobs[spread_evenly(len(blobs), _BLOBS_PER_TASK)]


def write_detections(span: DetectionSpan, model: FigureModel | None) -> SbcError | None:
    """Store a span's FRAMEs and DETECTIONs. Without a model nothing is detected."""
    frames, background, found = span.frames.copy(), read_background(span.sampled.background_file), []
    frames["is_usable"] = background is not None
    if background and model:
        bank = TemplateBank.of(model)
        results = attempt(list[np.ndarray | None], (detect(frame, background, bank) for frame in span.sampled.read()))
        if isinstance(results, SbcError):
            return results
        for row, detections in zip(range(0, len(frames), span.stride), results, strict=False):
            if detections is None:
                frames["is_usable"][row : row + span.stride] = False
            else:
                detections["frame"] = frames["frame"][row]
                found.append(detections)
    span.file.write_tables("", {"frames": frames, "detections": np.concatenate([np.zeros(0, DETECTION), *found])})
    return None


def in_working_pixels(areas: ZonesAndLines, detected: DetectedItem) -> tuple[list[np.ndarray], list[Line]]:
    """The zones' masks and the lines at an item's working size."""
    down, across = np.divide(detected.size, detected.item.size).tolist()
    drawn = areas.lines_in(detected.item.size)
    lines = [(x0 * across, y0 * down, x1 * across, y1 * down) for x0, y0, x1, y1 in drawn]
    return [ignored_pixels(mask, detected.size) for _, mask in areas.zones], lines


def write_tracks(
    target: tuple[DetectedItem, str], folder: Folder, areas: ZonesAndLines, model: FigureModel | None
) -> CountedItem:
    """Track an item, and write its part of each table and the MOTChallenge file that `target` names.

    This is one task for the whole item, so that tracks do not depend on spans. It holds one span at a time.
    """
    detected, mot_path = target
    extents = model.extents() if model else np.zeros((1, 2))
    item, key, (zones, lines) = detected.item, detected.counted_key(areas), in_working_pixels(areas, detected)
    counter, summary = ZoneCounter(zones, lines, detected.size[1]), ActivitySummary.empty(item.frames, detected.size)
    visitors, seconds = np.zeros(1 + len(zones), int), np.zeros(1 + len(zones))
    crossed, work = [dict.fromkeys(directions_of(line), 0) for line in lines], work_folder(folder, key)
    with ExitStack() as stack:
        files = {table: stack.enter_context(work.streaming(f"{table}.csv")) for table in ITEM_TABLES}
        mot = stack.enter_context((folder / MOT).streaming(mot_path))
        for frames, positions in _track(work_folder(folder, detected.key), detected, extents):
            counts, crossings = counter.update(frames, positions)
            last = int(frames["frame"][-1])
            visits, leaving = counter.pop_ended(last + (last + 1 == item.frames), item.frames - detected.stride)
            crossings = sorted(crossings + leaving, key=lambda crossing: crossing.frame)
            positions = positions[frames["is_usable"][positions["frame"] - frames["frame"][0]]]
            summary = summary.including(frames, counts[:, 0], positions, item.frames)
            boxes = _detection_rows(positions, extents, detected)
            rows = {
                "counts": (
                    (frame, round(start, 3), *(row if is_usable else [""] * len(row)))
                    for (frame, start, _, is_usable), row in zip(frames.tolist(), counts.tolist(), strict=True)
                ),
                "detections": boxes,
                "tracks": (
                    (one.track, one.first_frame, one.last_frame, *np.round([one.start, one.end, *one.seconds], 3))
                    for one in visits
                ),
                "crossings": (one._replace(seconds=round(one.seconds, 3)) for one in crossings),
            }
            for table, file in files.items():
                file.write(csv_bytes((item.name, *row) for row in rows[table]))
            for frame, track, _, x0, y0, x1, y1 in boxes:  # MOTChallenge counts frames and pixels from 1
                mot.write(f"{frame + 1},{track},{x0 + 1},{y0 + 1},{x1 - x0},{y1 - y0},1,-1,-1,-1\n".encode())
            for visit in visits:
                visitors, seconds = visitors + (visit.seconds > 0), seconds + visit.seconds
            for crossing in crossings:
                crossed[crossing.line - 1][crossing.direction] += 1
    work.write_tables(SUMMARY_FILE, summary._asdict())
    (usable, total), highest = summary.curve[:, 1:3].sum(axis=0).tolist(), int(summary.curve[:, 3].max())
    uncounted, mean = item.frames - int(usable), total / max(usable, 1)
    totals = CountTotals(uncounted, mean, highest, visitors.tolist(), seconds.tolist(), crossed)
    return CountedItem(detected, key, mot_path, totals)


def _track(spans: Folder, detected: DetectedItem, extents: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Consecutive runs of FRAMEs with their POSITIONs, each as soon as no later frame can change it."""
    tracker, pending = FigureTracker(detected.size[0]), np.zeros(0, FRAME)
    for number in range(detected.spans):
        frames, detections = spans.read_tables(f"{number}.npz", "frames", "detections")
        detections, sampled = detections[is_in_view(detections, extents, detected.size[1])], frames[:: detected.stride]
        tracker.update(detections, sampled["frame"], sampled["start"])
        stop = detected.item.frames if number + 1 == detected.spans else tracker.final_before()
        pending = np.concatenate([pending, frames])
        ready, pending = np.split(pending, [np.searchsorted(pending["frame"], stop)])
        if len(ready):
            yield ready, tracker.positions(int(ready["frame"][0]), stop, detected.stride)


def _detection_rows(positions: np.ndarray, extents: np.ndarray, detected: DetectedItem) -> Sequence[list[int]]:
    """The frame, track, component and box of each position. Boxes are in source pixels, and clipped to the frame."""
    limits = np.tile(detected.item.size[::-1], 2)
    boxes = np.rint(boxes_of(positions, extents) * limits / np.tile(detected.size[::-1], 2)).astype(int)
    boxes = boxes.clip([0, 0, 1, 1], limits - [1, 1, 0, 0])
    return list(np.c_[positions["frame"], positions["track"], positions["component"], boxes].tolist())
