"""The interface of a descriptor: what the engine needs to know of it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from dask_sbc.composition.model import Encoder

_MIN_CHANGING = 0.001


class Round(NamedTuple):
    """One round of seeds. Each `group` (t, y, x) of cells offers its worst, and the worst `share` of those are taken.

    A seed visits `leaves` leaves of each index and tries its `candidates` nearest keys. These budgets bound the
    cost of footage that matches nothing.
    """

    group: tuple[int, int, int]
    share: float
    leaves: int
    candidates: int


class Descriptor(Protocol):
    """Turns frames into features, and says how their cells are best searched and scored."""

    temporal: bool
    """Whether it describes video. Otherwise it describes single images."""
    stride: int
    """A cell's side in working pixels."""
    dimensions: int
    """The bytes kept of each cell, a multiple of 16. More features are projected onto so many."""
    frames_per_step: int
    halo: int
    """How many frames before and after its own a time step depends on."""
    taps: np.ndarray
    """Offsets (n, 3) of the cells that make a key."""
    rounds: tuple[Round, ...]
    whitening: float
    """The power, from 0 to 1/2, to which the covariance of matches is divided out."""
    overlap: int
    """How many cells repeat one observation: a descriptor pools about three cells along each axis."""
    work: int
    """The cost of searching a cell, relative to a cell of video."""

    def describe(self, frames: Iterable[np.ndarray], lead: int, steps: int) -> Iterator[np.ndarray]:
        """Features (y, x, n) for each of `steps` time steps, the first of which starts after `lead` frames."""

    def changing(self, cells: np.ndarray, encoder: Encoder) -> np.ndarray:
        """Which of the cells (t, y, x, dimensions) show a change in time."""

    def pool(self, surplus: np.ndarray) -> np.ndarray:
        """Average a map (t, y, x) over the few cells that an irregularity spans. Beyond its edges it is 0."""


def informative_cells(descriptor: Descriptor, cells: np.ndarray, encoder: Encoder) -> np.ndarray:
    """The cells that tell what an item shows: those that change, or all of them if hardly any do."""
    changing = descriptor.changing(cells, encoder)
    return changing if changing.mean() >= _MIN_CHANGING else np.ones_like(changing)


def cell_grid(size: tuple[int, int], stride: int) -> tuple[int, int]:
    """How many cells (y, x) cover a working size. The last ones may hang over its edge."""
    return -(-size[0] // stride), -(-size[1] // stride)
