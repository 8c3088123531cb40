"""Fixed cameras: seven `scenes` with nuisances, incidents and camera faults, and eight with real or acted `incidents`.

Of the scenes, `street` is PETS 2009 (© University of Reading) with nuisances applied and cut-outs pasted in. The others
are real, but for a few nuisances and one clip that is played backwards. Water, road, park, court, tunnel, avenue and
shaky are from CDnet 2014 (Wang, Jodoin, Porikli, Konrad, Benezeth and Ishwar), and lane from ABODA (Lin, Chen, Chen,
Lin and Hung). The lobby is from the EC CAVIAR project IST 2001 37540, the bedroom from GMDCSA-24 (Alam, Sufian, Dutta,
Leo and Hameed), the trees from Wallflower (Toyama, Krumm, Brumitt and Meyers), the kiosk from Intel (CC BY 4.0), and
the wildfire from HPWREN's FIgLib.

Layout: SET/SCENE/{reference,query}/*.mp4, and SET/labels.csv with the columns clip, expect, start_frame, end_frame,
x0, y0, x1 and y1. The lobby's labels and the fire's start are the publishers', and the rest are model-labelled.

Protocol: for each scene fit `reference` and score `query`. A `quiet` clip has no event, or only of the kind `camera`.
An `incident` has an event of another kind that overlaps it in time, with a quarter of its box inside the label's box
grown by 16 pixels. A `camera` clip has an event of that kind. The figures are the clips that are right, of each sort.
"""

import csv
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd

SORTS = QUIET, INCIDENT, CAMERA = "quiet", "incident", "camera"
SETS = "scenes", "incidents"
_MARGIN = 16
_SHARE_INSIDE = 0.25


class Label(NamedTuple):
    """What a clip should raise, and unless it is quiet, when and where. `end_frame` is included."""

    expect: str
    start_frame: int = 0
    end_frame: int = 0
    x0: int = 0
    y0: int = 0
    x1: int = 0
    y1: int = 0


class Scene(NamedTuple):
    """Normal clips, queries, and each query's label by item name."""

    reference: list[Path]
    queries: list[Path]
    labels: dict[str, Label]


def load(data: Path, name: str = "scenes") -> dict[str, Scene]:
    return read(data / name)


def read(folder: Path) -> dict[str, Scene]:
    """The scenes of any folder with this layout, by name."""
    scenes: dict[str, dict[str, Label]] = defaultdict(dict)
    with (folder / "labels.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            scene, _, item = row["clip"].split("/")
            scenes[scene][item] = Label(row["expect"], *(int(row[column] or 0) for column in Label._fields[1:]))
    return {
        name: Scene(
            sorted((folder / name).glob("reference/*.mp4")), [folder / name / "query" / item for item in labels], labels
        )
        for name, labels in scenes.items()
    }


def write_labels(folder: Path, labels: Mapping[str, Label]) -> None:
    """Write labels.csv, from labels by their clips' paths within the folder."""
    with (folder / "labels.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ("clip", *Label._fields), lineterminator="\n")
        writer.writeheader()
        for clip, label in labels.items():
            writer.writerow({"clip": clip, **({"expect": QUIET} if label.expect == QUIET else label._asdict())})


def is_right(events: pd.DataFrame, label: Label) -> bool:
    """Whether a clip's events are what its label expects."""
    if label.expect == CAMERA:
        return bool((events["kind"] == CAMERA).any())
    others = events[events["kind"] != CAMERA]
    if label.expect == QUIET:
        return others.empty
    meets = (others.start_frame <= label.end_frame) & (others.end_frame >= label.start_frame)
    across, down = (label.x0 - _MARGIN, label.x1 + _MARGIN), (label.y0 - _MARGIN, label.y1 + _MARGIN)
    inside = (others.x1.clip(*across) - others.x0.clip(*across)) * (others.y1.clip(*down) - others.y0.clip(*down))
    return bool((meets & (inside >= _SHARE_INSIDE * (others.x1 - others.x0) * (others.y1 - others.y0))).any())
