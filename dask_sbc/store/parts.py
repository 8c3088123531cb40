"""Parts: the checkpoints of `score`. Each holds the windows that one task composed, until its video is packed."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np
from numcodecs import Zstd

from dask_sbc.composition.gather import REGION, Composition
from dask_sbc.store.folder import Folder
from dask_sbc.store.packs import MAPS, ItemFiles

PARTS = "parts"
_CACHED_PARTS = 16
_ZSTD_LEVEL = -20  # parts are temporary, so speed matters more than size


def part_name(start: int, stop: int) -> str:
    return f"{start}-{stop}.npz"


class ResultPart(NamedTuple):
    """Consecutive windows between the time steps `edges`.

    For each window, `totals` has its lower bound, upper bound, log N and peak irregularity, and `counts` its number of
    regions. `steps` is the STEP table. The regions and the MAPS are compressed bytes. `rows` has each time step's row
    in the maps, which do not hold a repeated window again.
    """

    edges: np.ndarray
    totals: np.ndarray
    counts: np.ndarray
    steps: np.ndarray
    rows: np.ndarray
    regions: np.ndarray
    pes: np.ndarray
    irregularity: np.ndarray
    pieces: np.ndarray
    causes: np.ndarray
    moving: np.ndarray

    @classmethod
    def of(cls, windows: Iterable[tuple[int, Composition, np.ndarray, Any, Any]], steps: np.ndarray) -> "ResultPart":
        """From the fields of each `ComposedWindow`, and their STEP table without peaks."""
        starts, composed, irregularity, causes, moving = zip(*windows, strict=True)
        is_new = [now is not before for before, now in pairwise([None, *irregularity])]
        lengths = np.array([len(cells) for cells in irregularity])
        ends = np.cumsum(lengths * is_new)  # a repeated window ends where the one before it does
        rows = np.concatenate(list(map(np.arange, ends - lengths, ends)))
        steps = steps.copy()
        steps["peak"] = np.concatenate([cells.max(axis=(1, 2)) for cells in compress(irregularity, is_new)])[rows]
        peaks = np.maximum.reduceat(steps["peak"], np.subtract(starts, starts[0]))
        totals = [(c.lower, c.upper, c.log_n, peak) for c, peak in zip(composed, peaks, strict=True)]
        maps = [one.pes for one in composed], irregularity, [one.pieces for one in composed], causes, moving
        return cls(
            np.array([*starts, starts[0] + len(steps)]),
            np.array(totals, np.float64),
            np.array([len(one.regions) for one in composed]),
            steps,
            rows,
            _encoded([one.regions for one in composed], REGION),
            *(_encoded(compress(one, is_new), dtype) for one, dtype in zip(maps, MAPS.values(), strict=True)),
        )

    @classmethod
    def read(cls, file: Folder) -> "ResultPart":
        return cls(*file.read_tables("", *cls._fields))

    def write(self, folder: Folder) -> None:
        folder.write_tables(part_name(self.edges[0], self.edges[-1]), self._asdict())


def _encoded(arrays: Iterable[np.ndarray | None], dtype: Any) -> np.ndarray:
    present = [array for array in arrays if array is not None]
    data = Zstd(_ZSTD_LEVEL).encode(np.concatenate(present, dtype=dtype).view(np.uint8)) if present else b""
    return np.frombuffer(data, np.uint8)


@dataclass(frozen=True)
class PartFiles(ItemFiles):
    """Reads an item from the parts between the time steps `bounds`. `cached` has those in memory, by first step."""

    bounds: Sequence[int]
    cached: dict[int, ResultPart] = field(default_factory=dict)

    def read_map(self, name: str, start: int, stop: int) -> np.ndarray:
        cells = np.empty((stop - start, *self.grid[1:]), MAPS[name])
        for part, first, last in self._parts(start, stop):
            whole = np.frombuffer(Zstd().decode(getattr(part, name)), MAPS[name]).reshape(-1, *self.grid[1:])
            rows = part.rows[first - part.edges[0] : last - part.edges[0]]
            whole.take(rows, axis=0, out=cells[first - start : last - start], mode="clip")  # "raise" would buffer
        return cells

    def read_steps(self, windows: range) -> np.ndarray:
        parts = self._parts(self.edges[windows.start], self.edges[windows.stop])
        return np.concatenate([part.steps[first - part.edges[0] : last - part.edges[0]] for part, first, last in parts])

    def read_regions(self, windows: range) -> Iterator[np.ndarray]:
        for part, first, last in self._parts(self.edges[windows.start], self.edges[windows.stop]):
            regions = np.frombuffer(Zstd().decode(part.regions), REGION) if part.counts.any() else np.zeros(0, REGION)
            yield from np.split(regions, part.counts.cumsum()[:-1])[slice(*part.edges.searchsorted([first, last]))]

    def _parts(self, start: int, stop: int) -> Iterator[tuple[ResultPart, int, int]]:
        """Each part that overlaps the time steps [start, stop), with the start and stop of the overlap."""
        while start < stop:
            number = bisect_right(self.bounds, start)
            first, last = self.bounds[number - 1 : number + 1]
            if first not in self.cached:
                if len(self.cached) >= _CACHED_PARTS:
                    del self.cached[next(iter(self.cached))]
                self.cached[first] = ResultPart.read(self.folder / part_name(first, last))
            yield self.cached[first], start, min(last, stop)
            start = last
