"""`demo`: fit, score and report on synthetic footage."""

import logging
from contextlib import ExitStack
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from skimage.segmentation import find_boundaries

import dask_sbc as sbc
from dask_sbc.cluster.connect import connect
from dask_sbc.errors import SbcError
from dask_sbc.imaging.resampling import resize
from dask_sbc.media import courtyard
from dask_sbc.media.drawing import HeatScale, clip_bytes, heat_overlay, label_colours, picture_bytes, pixel_labels
from dask_sbc.store.folder import Folder
from dask_sbc.store.results import Result

_MARKER = ".dask-sbc-demo"
_CLIPS: dict[str, tuple[Any, ...]] = {  # the arguments of courtyard.frames
    **{f"normal/day{seed}.mp4": (seed, 8, None) for seed in (1, 2, 3, 4)},
    "new/quiet.mp4": (5, 5, None),
    "new/ball.mp4": (6, 5, (1.0, 4.2)),
    "new/bag.mp4": (7, 12, (3.0, 12.0), "bag"),
    "new/covered.mp4": (8, 6, (2.0, 6.0), "covered"),
}
_CAVEAT = "Half a minute of normal footage is too little to measure a false-alarm rate; the threshold is an estimate."
_TITLE_HEIGHT, _GAP = 40, 8


def run_demo(location: str) -> str:
    """Fill a folder with footage, a reference, results and their report, and return a summary to print."""
    folder = Folder.at(location)
    if folder.names() and not folder.exists(_MARKER):
        raise SbcError(f"{folder}: already holds files that are not the demo's; name a new or empty folder")
    folder.write(_MARKER, b"")
    for name, arguments in _CLIPS.items():
        if not folder.exists(name):
            folder.write(name, clip_bytes(courtyard.frames(*arguments), courtyard.FPS))
    with connect(), ExitStack() as stack:
        for handler in logging.getLogger("dask_sbc").handlers:
            handler.addFilter(_is_not_rate_warning)  # _CAVEAT says it more briefly
            stack.callback(handler.removeFilter, _is_not_rate_warning)
        reference = sbc.fit(folder.child("normal"), folder.child("reference.zarr"), overwrite=True)
        results = sbc.score(folder.child("new"), reference, folder.child("results"))
        page = sbc.write_report(results)
    folder.write("demo.png", picture_bytes(_illustration(results["ball.mp4"]), "PNG"))
    table = results.summary[["item", "score", "threshold", "flagged"]].round(1).to_string(index=False)
    events = results.events[["item", "kind", "fault", "start_seconds", "end_seconds"]].round(1).to_string(index=False)
    return f"{table}\n\n{events}\n\n{_CAVEAT}\n\nPicture: {folder.child('demo.png')}\nReport:  {page}"


def _is_not_rate_warning(record: logging.LogRecord) -> bool:
    return record.levelno != logging.WARNING or "false-alarm rate" not in record.getMessage()


def _illustration(ball: Result) -> np.ndarray:
    """The frame of the ball's peak, its pieces and its irregularity, side by side."""
    number = int(ball.frame_scores.argmax())
    step = int(ball.frame_steps[number])
    frame = list(courtyard.frames(*_CLIPS["new/ball.mp4"]))[number]
    height, width = 2 * frame.shape[0], 2 * frame.shape[1]
    frame = resize(frame, (height, width))
    pieces, irregularity = (cells[step].compute(scheduler="synchronous") for cells in (ball.pieces, ball.irregularity))
    stride, scale = height // pieces.shape[0], HeatScale.of([ball.score], ball.threshold)
    panels = {
        "New footage": frame,
        "Composed from pieces of normal footage": _piece_overlay(frame, pixel_labels(pieces, frame.shape, stride)),
        "What is left unexplained": heat_overlay(frame, irregularity, scale, stride),
    }
    sheet = Image.new("RGB", (len(panels) * (width + _GAP) + _GAP, height + _TITLE_HEIGHT + _GAP), (24, 26, 30))
    for column, (title, panel) in enumerate(panels.items()):
        left = _GAP + column * (width + _GAP)
        sheet.paste(Image.fromarray(panel), (left, _TITLE_HEIGHT))
        ImageDraw.Draw(sheet).text((left + 2, 8), title, font=ImageFont.load_default(21))
    return np.asarray(sheet)


def _piece_overlay(frame: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The frame with each piece outlined and tinted in its own colour, and darkened where there is none."""
    tinted = np.where(labels[..., None] > 0, 0.68 * frame + 0.32 * label_colours(labels, 0.6), 0.6 * frame)
    return np.where(find_boundaries(labels, mode="inner")[..., None], 0.5 * tinted + 120, tinted).astype(np.uint8)
