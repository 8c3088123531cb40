"""What is stored of a scored item's windows: their maps, their regions and their time steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np

from dask_sbc.composition.reference_index import window_edges
from dask_sbc.errors import SbcError
from dask_sbc.store.arrays import StoredArray, lazily
from dask_sbc.store.folder import Folder

STEP = np.dtype(
    [
        ("start_frame", np.int64),
        ("end_frame", np.int64),
        ("start_seconds", np.float64),
        ("end_seconds", np.float64),
        ("peak", np.float32),
    ]
)
"""A time step of cells: the source frames that it covers, both ends included, and its peak irregularity."""
MAPS = {"pes": np.float32, "irregularity": np.float32, "pieces": np.int32, "causes": np.uint8}


@dataclass(frozen=True)
class ItemFiles(ABC):
    """The item `name` of `grid` (t, y, x) cells, in windows of `depth` steps."""

    name: str
    folder: Folder
    grid: tuple[int, int, int]
    depth: int

    @cached_property
    def edges(self) -> list[int]:
        return window_edges(self.grid[0], self.depth)

    @cached_property
    def steps(self) -> np.ndarray:
        """The STEP table of the whole item."""
        return self.read_steps(range(len(self.edges) - 1))

    @property
    def kept(self) -> list[tuple[int, int]]:
        """The runs of time steps whose maps and regions are stored. Each is whole windows."""
        return [(0, self.grid[0])]

    def is_kept(self, start: int, stop: int) -> bool:
        return any(first <= start and stop <= last for first, last in self.kept)

    def check_kept(self, start: int, stop: int) -> None:
        if not self.is_kept(start, stop):
            which = "were kept only around its events" if self.kept else "were not kept, as it has no event"
            raise SbcError(f"{self.name}: its maps and regions {which}; for all of them, score it with --keep all")

    def map(self, name: str) -> "ItemMap":
        return ItemMap(self, name)

    @abstractmethod
    def read_map(self, name: str, start: int, stop: int) -> np.ndarray:
        """These time steps of one of MAPS."""

    @abstractmethod
    def read_steps(self, windows: range) -> np.ndarray:
        """The STEP table of the windows with these numbers."""

    @abstractmethod
    def read_regions(self, windows: range) -> Iterator[np.ndarray]:
        """The REGION table of each."""


class ItemMap:
    """A map (t, y, x) that is read as it is sliced."""

    def __init__(self, files: ItemFiles, name: str) -> None:
        self._files, self._name = files, name
        self.shape, self.ndim, self.dtype = files.grid, 3, np.dtype(MAPS[name])
        self.chunks = min(files.depth, files.grid[0]), *files.grid[1:]

    def __getitem__(self, selection: Any) -> np.ndarray:
        during, *where = selection if isinstance(selection, tuple) else (selection,)
        steps = np.arange(self.shape[0])[during]
        cells = np.zeros((0, *self.shape[1:]), self.dtype)
        if steps.size:
            start, stop = int(steps.min()), int(steps.max()) + 1
            self._files.check_kept(start, stop)
            cells = self._files.read_map(self._name, start, stop)[steps - start]
        return cells[(*[slice(None)] * steps.ndim, *where)]

    def lazy(self) -> da.Array:
        if not self._files.kept:
            self._files.check_kept(0, 1)
        return lazily(self, self._files.folder.url, self._files.name, self._name)


class WindowFiles(ItemFiles):
    """Format 1: an array for each map, and a file of tables for each window."""

    def read_map(self, name: str, start: int, stop: int) -> np.ndarray:
        array = self.map(name)
        return StoredArray(self.folder / name, self.grid, array.dtype, array.chunks[0])[start:stop]

    def read_steps(self, windows: range) -> np.ndarray:
        return np.concatenate(list(self._tables("steps", windows)))

    def read_regions(self, windows: range) -> Iterator[np.ndarray]:
        return self._tables("regions", windows)

    def _tables(self, name: str, windows: range) -> Iterator[np.ndarray]:
        return (self.folder.read_tables(f"{self.edges[number]}.npz", name)[0] for number in windows)
