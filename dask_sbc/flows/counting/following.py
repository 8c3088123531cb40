"""Following an item's placed figures through all its spans, and writing its part of each table."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from dask_sbc.counting.census import FRAME, Census, Line, boxes_of, directions_of, is_in_view
from dask_sbc.counting.digest import Digest
from dask_sbc.counting.tracking import Tracker
from dask_sbc.engine.ignoring import ignored_pixels
from dask_sbc.store.counts import ITEM_TABLES, MOT, Counted, Marks, Placed, Totals, work_folder
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.tables import csv_bytes

DIGEST = "digest.npz"


class Following(NamedTuple):
    """An item to follow, and the path of its MOTChallenge file in that folder."""

    placed: Placed
    mot: str


def counted_key(placed: Placed, marks: Marks) -> str:
    return key_of("counted", placed.key, marks)


def working_marks(marks: Marks, placed: Placed) -> tuple[list[np.ndarray], list[Line]]:
    """The zones and lines in an item's working pixels."""
    down, across = np.divide(placed.size, placed.item.size).tolist()
    lines = [(x0 * across, y0 * down, x1 * across, y1 * down) for x0, y0, x1, y1 in marks.lines]
    return [ignored_pixels(mask, placed.size) for _, mask in marks.zones], lines


def follow(job: Following, folder: Folder, marks: Marks, sides: np.ndarray) -> Counted:
    """This is one task for a whole item, so tracks know nothing of spans. It holds one span at a time."""
    placed, item, key = job.placed, job.placed.item, counted_key(job.placed, marks)
    zones, lines = working_marks(marks, placed)
    census, digest, work = Census(zones, lines), Digest.empty(item.frames, placed.size), work_folder(folder, key)
    visitors, seconds = np.zeros(1 + len(zones), int), np.zeros(1 + len(zones))
    crossed = [dict.fromkeys(directions_of(line), 0) for line in lines]
    with ExitStack() as stack:
        files = {table: stack.enter_context(work.streaming(f"{table}.csv")) for table in ITEM_TABLES}
        mot = stack.enter_context((folder / MOT).streaming(job.mot))
        for frames, positions in _settled(work_folder(folder, placed.key), placed, sides):
            counts, crossings = census.take(frames, positions)
            last = int(frames["frame"][-1])
            visits = census.ended(last + (last + 1 == item.frames))
            positions = positions[frames["is_usable"][positions["frame"] - frames["frame"][0]]]
            digest = digest.including(frames, counts[:, 0], positions, item.frames)
            found = np.c_[
                positions["frame"], positions["track"], positions["component"], _boxes(positions, sides, placed)
            ]
            rows = {
                "counts": (
                    (frame, round(start, 3), *(row if is_usable else [""] * len(row)))
                    for (frame, start, _, is_usable), row in zip(frames.tolist(), counts.tolist(), strict=True)
                ),
                "detections": found.tolist(),
                "tracks": (
                    (one.track, one.first_frame, one.last_frame, *np.round([one.start, one.end, *one.seconds], 3))
                    for one in visits
                ),
                "crossings": (one._replace(line=one.line + 1, seconds=round(one.seconds, 3)) for one in crossings),
            }
            for table, file in files.items():
                file.write(csv_bytes((item.name, *row) for row in rows[table]))
            mot.write(_mot_lines(found))
            for visit in visits:
                visitors, seconds = visitors + (visit.seconds > 0), seconds + visit.seconds
            for crossing in crossings:
                crossed[crossing.line][crossing.direction] += 1
    work.write_tables(DIGEST, digest._asdict())
    (usable, total), highest = digest.curve[:, 1:3].sum(axis=0).tolist(), int(digest.curve[:, 3].max())
    means = item.frames - int(usable), total / max(usable, 1)
    return Counted(placed, key, job.mot, Totals(*means, highest, visitors.tolist(), seconds.tolist(), crossed))


def _settled(spans: Folder, placed: Placed, sides: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Consecutive runs of FRAMEs with their POSITIONs, each as soon as no later frame can change it."""
    tracker, pending = Tracker(), np.zeros(0, FRAME)
    for number in range(placed.spans):
        frames, detections = spans.read_tables(f"{number}.npz", "frames", "detections")
        detections = detections[is_in_view(detections, sides, placed.size[1])]
        looked_at = frames[:: placed.stride]
        tracker.follow(detections, looked_at["frame"], looked_at["start"])
        stop = placed.item.frames if number + 1 == placed.spans else tracker.settled()
        pending = np.concatenate([pending, frames])
        ready, pending = np.split(pending, [np.searchsorted(pending["frame"], stop)])
        if len(ready):
            yield ready, tracker.positions(int(ready["frame"][0]), stop, placed.stride)


def _boxes(positions: np.ndarray, sides: np.ndarray, placed: Placed) -> np.ndarray:
    """In the source's pixels, and within its frame."""
    limits = np.tile(placed.item.size[::-1], 2)
    boxes = np.rint(boxes_of(positions, sides) * limits / np.tile(placed.size[::-1], 2)).astype(int)
    return np.asarray(boxes.clip([0, 0, 1, 1], limits - [1, 1, 0, 0]))


def _mot_lines(found: np.ndarray) -> bytes:
    """MOTChallenge counts frames and pixels from 1."""
    lines = (
        f"{frame + 1},{track},{x0 + 1},{y0 + 1},{x1 - x0},{y1 - y0},1,-1,-1,-1\n"
        for frame, track, _, x0, y0, x1, y1 in found.tolist()
    )
    return "".join(lines).encode()
