"""Unusual crowd activity, University of Minnesota (https://mha.cs.umn.edu/proj_events.shtml).

Layout: umn/SCENE/{reference,query}/*.mp4, cropped to 320 x 208 to remove a caption, and umn/labels.csv with the
columns clip, normal_until, escape_from and frames. The labels are model-labelled.

Protocol: for each scene fit `reference` and score `query`. Frames before `normal_until` are normal, frames from
`escape_from` on are not, and the rest are left out. The figure is the AUROC of `frame_scores`, pooled by scene.
"""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np

SCENES = ("scene1", "scene2")
NORMAL, UNUSUAL, LEFT_OUT = 0, 1, -1


class Footage(NamedTuple):
    """Normal clips, queries, and each query's frame labels by item name."""

    reference: list[Path]
    queries: list[Path]
    labels: dict[str, np.ndarray]
    mirror: bool = False


def load(data: Path, scene: str) -> Footage:
    labels = {}
    with (data / "umn/labels.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            if row["clip"].startswith(scene):
                frames = np.full(int(row["frames"]), LEFT_OUT)
                frames[: int(row["normal_until"])], frames[int(row["escape_from"]) :] = NORMAL, UNUSUAL
                labels[Path(row["clip"]).name] = frames
    folder = data / "umn" / scene
    return Footage(sorted(folder.glob("reference/*.mp4")), sorted(folder.glob("query/*.mp4")), labels)
