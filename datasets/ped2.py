"""UCSD Ped2's 12 test clips: cyclists, skaters and a cart among walkers. Mahadevan, Li, Bhalodia and Vasconcelos,
CVPR 2010, whose labels these are. The training clips are not used, so figures do not compare with papers'.

Layout: ped2/clips/NAME.mp4, their normal stretches as ped2/normal/NAME.mp4, and ped2/labels.csv with the columns clip,
fold, start_frame and end_frame.

Protocol: for each fold, fit with `--mirror` the normal stretches whose names are not in the fold, and score the fold's
clips. Frames from start_frame to end_frame are unusual. The figures are the AUROC of `frame_scores`, pooled, and the
shares of unusual and of normal frames inside events.
"""

import csv
from collections import defaultdict
from pathlib import Path

import av
import numpy as np

from datasets.umn import NORMAL, UNUSUAL, Footage


def load(data: Path) -> list[Footage]:
    """The folds."""
    folder = data / "ped2"
    folds: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    with (folder / "labels.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            with av.open(folder / "clips" / row["clip"]) as container:
                frames = np.full(container.streams.video[0].frames, NORMAL)
            frames[int(row["start_frame"]) : int(row["end_frame"]) + 1] = UNUSUAL
            folds[row["fold"]][row["clip"]] = frames
    normal = sorted(folder.glob("normal/*.mp4"))
    return [
        Footage(
            [p for p in normal if p.name not in labels], [folder / "clips" / n for n in labels], labels, mirror=True
        )
        for labels in folds.values()
    ]
