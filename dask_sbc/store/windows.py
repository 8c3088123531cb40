"""The files of one scored item. Each window is written by one task, and its table last."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.gather import Composition
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.errors import SbcError
from dask_sbc.store.arrays import StoredArray
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Settings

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
_MAPS = {"pes": np.float32, "irregularity": np.float32, "pieces": np.int32, "causes": np.uint8}


class Totals(NamedTuple):
    """What windows add up to."""

    lower: float
    upper: float
    log_n: float
    peak: float


@dataclass(frozen=True)
class ItemFiles:
    """An item of `grid` (t, y, x) cells, in windows of `depth` steps."""

    folder: Folder
    grid: tuple[int, int, int]
    depth: int

    @classmethod
    def at(cls, results: Folder, key: str, grid: tuple[int, int, int], settings: Settings) -> "ItemFiles":
        return cls(results / "items" / key, grid, settings.block[0])

    @property
    def edges(self) -> list[int]:
        return window_edges(self.grid[0], self.depth)

    @cached_property
    def steps(self) -> np.ndarray:
        """The STEP table of the whole item."""
        return np.concatenate([self.read_window(first, "steps")[0] for first in self.edges[:-1]])

    def map(self, name: str) -> StoredArray:
        rows = min(self.depth, self.grid[0])
        return StoredArray(self.folder / name, self.grid, np.dtype(_MAPS[name]), rows, tuple("tyx"), "zstd")

    def write_window(
        self, start: int, composed: Composition, irregularity: np.ndarray, causes: np.ndarray | None, steps: np.ndarray
    ) -> Totals:
        for name, values in zip(_MAPS, (composed.pes, irregularity, composed.pieces, causes), strict=True):
            if values is not None:
                self.map(name).write_rows(start, values)
                if start == 0:
                    self.map(name).write_metadata()
        steps = steps.copy()
        steps["peak"] = irregularity.max(axis=(1, 2))
        totals = Totals(composed.lower, composed.upper, composed.log_n, float(steps["peak"].max()))
        tables = {"regions": composed.regions, "steps": steps, "totals": np.array(totals)}
        self.folder.write_tables(self._table(start), tables)
        return totals

    def written_windows(self) -> dict[int, Totals]:
        """The windows that are complete, by their first steps."""
        written = {}
        for stem in (name.removesuffix(".npz") for name in self.folder.names() if name.endswith(".npz")):
            if stem.isdecimal():
                with suppress(SbcError):  # a table that cannot be read is written again
                    written[int(stem)] = Totals(*self.read_window(int(stem), "totals")[0].tolist())
        return written

    def read_window(self, start: int, *tables: str) -> list[np.ndarray]:
        return self.folder.read_tables(self._table(start), *tables)

    @staticmethod
    def _table(start: int) -> str:
        return f"{start}.npz"
