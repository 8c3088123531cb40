"""`demo`: fit, score and report on synthetic footage."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import dask_sbc as sbc
from dask_sbc.cluster.connect import connect
from dask_sbc.composition.features.video import VideoDescriptor
from dask_sbc.errors import SbcError
from dask_sbc.media.encoding import clip_bytes, picture_bytes
from dask_sbc.media.pixels import resize
from dask_sbc.report import courtyard
from dask_sbc.report.painting import Scale, heat_overlay, piece_overlay, side_by_side
from dask_sbc.report.results import write_report
from dask_sbc.store.folder import Folder
from dask_sbc.store.reference import Reference
from dask_sbc.store.result import Result

_MARKER = ".dask-sbc-demo"
_CLIPS: dict[str, tuple[Any, ...]] = {
    **{f"normal/day{seed}.mp4": (seed, 8, None) for seed in (1, 2, 3, 4)},
    "new/quiet.mp4": (5, 5, None),
    "new/ball.mp4": (6, 5, (1.0, 4.2)),
    "new/bag.mp4": (7, 12, (3.0, 12.0), "bag"),
    "new/covered.mp4": (8, 6, (2.0, 6.0), "covered"),
}
_CAVEAT = (
    "Half a minute of normal footage is too little to vouch for a false-alarm rate, so the threshold is an estimate."
)


def run_demo(location: str) -> str:
    """Fill a folder with footage, a reference, results and their report, and return a summary to print."""
    folder = Folder.at(location)
    if folder.names() and not folder.exists(_MARKER):
        raise SbcError(f"{folder}: already holds files that are not the demo's; name a new or empty folder")
    folder.write(_MARKER, b"")
    for name, recipe in _CLIPS.items():
        if not folder.exists(name):
            folder.write(name, clip_bytes(courtyard.frames(*recipe), courtyard.FPS))
    with connect(), _without_the_rate_warning():
        reference = sbc.fit(folder.child("normal"), folder.child("reference.zarr"), overwrite=True)
        results = sbc.score(folder.child("new"), reference, folder.child("results"))
        page = write_report(results)
    folder.write("demo.png", picture_bytes(_picture(results["ball.mp4"]), "PNG"))
    table = results.summary[["item", "score", "threshold", "flagged"]].round(1).to_string(index=False)
    events = results.events[["item", "kind", "fault", "start_seconds", "end_seconds"]].round(1).to_string(index=False)
    return f"{table}\n\n{events}\n\n{_CAVEAT}\n\nPicture: {folder.child('demo.png')}\nReport:  {page}"


@contextmanager
def _without_the_rate_warning() -> Iterator[None]:
    """Silence the warning that the reference is too small for its false-alarm rate. The summary says so instead."""

    def is_news(record: logging.LogRecord) -> bool:
        return "false-alarm rate" not in record.getMessage()

    logger = logging.getLogger(Reference.__module__)
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def _picture(ball: Result) -> np.ndarray:
    number = int(ball.frame_scores.argmax())
    step, frame = number // VideoDescriptor.frames_per_step, list(courtyard.frames(*_CLIPS["new/ball.mp4"]))[number]
    frame = resize(frame, (2 * frame.shape[0], 2 * frame.shape[1]))
    pieces, irregularity = (cells[step].compute(scheduler="synchronous") for cells in (ball.pieces, ball.irregularity))
    cell = frame.shape[0] // pieces.shape[0]
    return side_by_side(
        {
            "New footage": frame,
            "Composed from pieces of normal footage": piece_overlay(frame, pieces, cell),
            "What is left unexplained": heat_overlay(frame, irregularity, Scale.of([ball.score], ball.threshold), cell),
        }
    )
