"""The interface that a descriptor offers to the engine."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from dask_sbc.composition.model import Encoder

_MIN_CHANGING = 0.001


class SearchRound(NamedTuple):
    """One round of the search. The worst-explained cell of each `group` (t, y, x) is a possible seed.

    The worst `share` of those are used. Each visits `leaves` leaves of each k-d tree, and grows a region from each of
    its `candidates` nearest keys. These budgets bound the cost of footage that matches nothing.
    """

    group: tuple[int, int, int]
    share: float
    leaves: int
    candidates: int


class Descriptor(Protocol):
    """Turns frames into features for each cell, and holds the parameters for searching and pooling those cells."""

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
    """Offsets (n, 3) of the neighbouring cells whose descriptors form a cell's search key."""
    rounds: tuple[SearchRound, ...]
    whitening: float
    """Features are multiplied by the covariance of match residuals to the power −whitening, from 0 to 1/2."""
    overlap: int
    """How many cells share the same pixels: a descriptor pools about three cells along each axis."""
    work: int
    """The cost of searching a cell, relative to a cell of video."""

    def describe(
        self, frames: Iterable[np.ndarray], lead: int, steps: int, area: tuple[slice, ...] = np.s_[:, :]
    ) -> Iterator[np.ndarray]:
        """Features (y, x, n) of the cells in `area`, for each of `steps` time steps after the first `lead` frames."""

    def changing(self, cells: np.ndarray, encoder: Encoder) -> np.ndarray:
        """A mask (t, y, x) of the cells (t, y, x, dimensions) whose brightness changes over time."""

    def pool(self, surplus: np.ndarray) -> np.ndarray:
        """Smooth unexplained bits (t, y, x) over the few cells that an anomaly spans, with zeros beyond the edges."""


def informative_cells(descriptor: Descriptor, cells: np.ndarray, encoder: Encoder) -> np.ndarray:
    """A mask of the cells by which to compare items: those that change, or all if hardly any do."""
    changing = descriptor.changing(cells, encoder)
    return changing if changing.mean() >= _MIN_CHANGING else np.ones_like(changing)


def cell_grid(size: tuple[int, int], stride: int) -> tuple[int, int]:
    """How many cells (y, x) cover a working size. The last ones may extend past its edge."""
    return -(-size[0] // stride), -(-size[1] // stride)
