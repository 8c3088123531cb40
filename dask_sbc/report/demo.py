"""The whole job, on made-up footage."""

import numpy as np

import dask_sbc as sbc
from dask_sbc.cluster.connect import connect
from dask_sbc.errors import SbcError
from dask_sbc.media.encoding import clip_bytes, picture_bytes
from dask_sbc.report import courtyard
from dask_sbc.report.painting import heat_overlay, piece_overlay, side_by_side
from dask_sbc.store.folder import Folder

_MARKER = ".dask-sbc-demo"
_CLIPS = {
    **{f"normal/day{seed}.mp4": (seed, 8, None) for seed in (1, 2, 3, 4)},
    "new/quiet.mp4": (5, 5, None),
    "new/ball.mp4": (6, 5, (1.5, 3.5)),
}


def run_demo(location: str) -> str:
    """Fill a folder with footage, a reference, results and a picture, and say where to look."""
    folder = Folder.at(location)
    if folder.names() and not folder.exists(_MARKER):
        raise SbcError(f"{folder}: already holds files that are not the demo's; name a new or empty folder")
    folder.write(_MARKER, b"")
    for name, recipe in _CLIPS.items():
        if not folder.exists(name):
            folder.write(name, clip_bytes(courtyard.frames(*recipe), courtyard.FPS))
    with connect():
        reference = sbc.fit(folder.child("normal"), folder.child("reference.zarr"), overwrite=True)
        results = sbc.score(folder.child("new"), reference, folder.child("results"))
    ball = results["ball.mp4"]
    peak = int(ball.frame_scores.argmax())
    frame = list(courtyard.frames(*_CLIPS["new/ball.mp4"]))[peak]
    panels = {
        "New footage": frame,
        "Pieces of normal footage": piece_overlay(frame, np.asarray(ball.pieces[peak // 2])),
        "What is left unexplained": heat_overlay(frame, np.asarray(ball.irregularity[peak // 2]), ball.score),
    }
    folder.write("demo.png", picture_bytes(side_by_side(panels), "PNG"))
    table = results.summary[["item", "ges_lower", "ges_upper", "score"]].round(1).to_string(index=False)
    return f"{table}\n\nPicture: {folder.child('demo.png')}"
