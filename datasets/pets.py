"""PETS 2009 S2.L1: 795 frames of 768 x 576. Ferryman and Shahrokni, © University of Reading; boxes by Anton Milan.

Layout: pets09/vtest.avi and pets09/PETS2009-S2L1.xml.

Counting protocol: run `count` with its defaults, and pair boxes one to one in each frame, at an intersection over union
of 0.4 or more. The figures are recall, precision, and the mean absolute error of the count.
"""

from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

BOX = ["x0", "y0", "x1", "y1"]
FRAMES, MIN_OVERLAP = 795, 0.4


class Accuracy(NamedTuple):
    recall: float
    precision: float
    error: float

    @property
    def f1(self) -> float:
        return 2 * self.recall * self.precision / (self.recall + self.precision)

    def __str__(self) -> str:
        return f"recall {self.recall:.3f}, precision {self.precision:.3f}, F1 {self.f1:.3f}, error {self.error:.2f}"


def video(data: Path) -> Path:
    return data / "pets09/vtest.avi"


def boxes(data: Path) -> pd.DataFrame:
    """The true frame, track, x0, y0, x1 and y1."""
    rows = []
    for frame in ElementTree.parse(data / "pets09/PETS2009-S2L1.xml").iter("frame"):
        for person in frame.iter("object"):
            x, y, width, height = (float(person[0].attrib[name]) for name in ("xc", "yc", "w", "h"))
            box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            rows.append((int(frame.attrib["number"]), int(person.attrib["id"]), *box))
    return pd.DataFrame(rows, columns=["frame", "track", *BOX])


def overlaps(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The intersection over union (n, m) of boxes (n, 4) and (m, 4)."""
    sides = np.minimum(ours[:, None, 2:], theirs[:, 2:]) - np.maximum(ours[:, None, :2], theirs[:, :2])
    shared, (first, second) = sides.clip(0).prod(axis=2), ((one[:, 2:] - one[:, :2]).prod(1) for one in (ours, theirs))
    return shared / (first[:, None] + second - shared)


def accuracy(found: pd.DataFrame, truth: pd.DataFrame, frames: range = range(FRAMES)) -> Accuracy:
    counts = []
    for frame in frames:
        ours, theirs = (table[BOX].to_numpy(float)[table.frame.to_numpy() == frame] for table in (found, truth))
        is_close = overlaps(ours, theirs) >= MIN_OVERLAP
        counts.append((is_close[linear_sum_assignment(is_close, maximize=True)].sum(), len(theirs), len(ours)))
    paired, true, claimed = np.transpose(counts)
    return Accuracy(paired.sum() / true.sum(), paired.sum() / claimed.sum(), np.abs(true - claimed).mean())
