"""The excerpts that a reference keeps of accepted events."""

from typing import NamedTuple

import numpy as np

from dask_sbc.store.arrays import load_arrays, save_group
from dask_sbc.store.folder import Folder


class Excerpt(NamedTuple):
    """An event's `features` (t, y, x, n) in its box, and which of those cells are `shown`.

    `place` (y, x) marks where in the whole picture it was, and `peaks` how high it rose there. `stills` (n, 3, y, x)
    holds a snapshot if it stayed, and else none. `causes` has a bit for each channel that it surprised beyond `level`.
    """

    features: np.ndarray
    shown: np.ndarray
    place: np.ndarray
    peaks: np.ndarray
    stills: np.ndarray
    causes: int
    level: float


def save_excerpt(reference: Folder, key: str, excerpt: Excerpt) -> None:
    arrays = {name: np.atleast_1d(value) for name, value in excerpt._asdict().items()}
    save_group(reference / "accepted" / key, {"features": "t y x feature", "shown": "t y x"}, **arrays)


def load_excerpt(reference: Folder, key: str) -> Excerpt:
    features, shown, place, peaks, stills, causes, level = load_arrays(reference / "accepted" / key, *Excerpt._fields)
    return Excerpt(features, shown, place, peaks, stills, int(causes[0]), float(level[0]))
