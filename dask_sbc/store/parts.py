"""Parts: the windows that one task has composed, until they are packed. An interrupted run resumes from them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numcodecs import Zstd

from dask_sbc.composition.gather import REGION, Composition
from dask_sbc.errors import SbcError
from dask_sbc.store.folder import Folder
from dask_sbc.store.windows import MAPS, ItemFiles

PARTS = "parts"
_CACHED = 16
_LEVEL = -20  # parts do not last, so speed matters more than size


class Totals(NamedTuple):
    """What windows add up to."""

    lower: float
    upper: float
    log_n: float
    peak: float


class Written(NamedTuple):
    """A window's totals, its number of regions, and the name of the part that holds it."""

    totals: Totals
    regions: int
    part: str


class Part(NamedTuple):
    """Consecutive windows between the time steps `edges`. The regions and MAPS are compressed bytes."""

    edges: np.ndarray
    totals: np.ndarray
    counts: np.ndarray
    steps: np.ndarray
    regions: np.ndarray
    pes: np.ndarray
    irregularity: np.ndarray
    pieces: np.ndarray
    causes: np.ndarray

    @classmethod
    def of(cls, windows: Iterable[tuple[int, Composition, np.ndarray, np.ndarray | None]], steps: np.ndarray) -> "Part":
        """From each window's start, composition, irregularity and causes, and their STEP table without peaks."""
        starts, composed, irregularity, causes = zip(*windows, strict=True)
        steps = steps.copy()
        steps["peak"] = np.concatenate([cells.max(axis=(1, 2)) for cells in irregularity])
        totals = [(c.lower, c.upper, c.log_n, cells.max()) for c, cells in zip(composed, irregularity, strict=True)]
        maps = [one.pes for one in composed], irregularity, [one.pieces for one in composed], causes
        return cls(
            np.array([*starts, starts[0] + len(steps)]),
            np.array(totals, np.float64),
            np.array([len(one.regions) for one in composed]),
            steps,
            _compressed([one.regions for one in composed], REGION),
            *map(_compressed, maps, MAPS.values()),
        )

    @classmethod
    def read(cls, folder: Folder, name: str) -> "Part":
        return cls(*folder.read_tables(name, *cls._fields))

    @property
    def name(self) -> str:
        return f"{self.edges[0]}-{self.edges[-1]}.npz"

    def write(self, folder: Folder) -> None:
        folder.write_tables(self.name, self._asdict())

    def windows(self) -> dict[int, Written]:
        """By their first steps."""
        rows = zip(self.edges.tolist(), self.totals.tolist(), self.counts.tolist(), strict=False)
        return {start: Written(Totals(*totals), count, self.name) for start, totals, count in rows}


def _compressed(arrays: Iterable[np.ndarray | None], dtype: object) -> np.ndarray:
    whole = [array for array in arrays if array is not None]
    data = Zstd(_LEVEL).encode(np.concatenate(whole, dtype=dtype).view(np.uint8)) if whole else b""  # type: ignore[call-overload]
    return np.frombuffer(data, np.uint8)


def written_windows(folder: Folder) -> dict[int, Written]:
    """The windows in an item's folder of parts."""
    written: dict[int, Written] = {}
    for name in folder.names():
        if name.endswith(".npz"):
            with suppress(SbcError):  # a part that cannot be read is made again
                written |= Part.read(folder, name).windows()
    return written


@dataclass(frozen=True)
class PartFiles(ItemFiles):
    """An item whose windows, by their first steps, lie in the parts that `names` gives. Some are `held` in memory."""

    names: Mapping[int, str]
    held: dict[str, Part] = field(default_factory=dict)

    def read_map(self, name: str, start: int, stop: int) -> np.ndarray:
        cells, done = np.empty((stop - start, *self.grid[1:]), MAPS[name]), start
        while done < stop:
            part = self._part(self.edges[min(done // self.depth, len(self.edges) - 2)])
            whole = np.frombuffer(Zstd().decode(getattr(part, name)), MAPS[name]).reshape(-1, *self.grid[1:])
            rows = whole[done - part.edges[0] : stop - part.edges[0]]
            cells[done - start :][: len(rows)], done = rows, done + len(rows)
        return cells

    def read_steps(self, windows: range) -> np.ndarray:
        spans = pairwise(self.edges[windows.start : windows.stop + 1])
        return np.concatenate([(p := self._part(a)).steps[a - p.edges[0] : b - p.edges[0]] for a, b in spans])

    def read_regions(self, windows: range) -> Iterator[np.ndarray]:
        for _, run in groupby(self.edges[windows.start : windows.stop], self.names.get):
            part = self._part((starts := list(run))[0])
            regions = np.frombuffer(Zstd().decode(part.regions), REGION) if part.counts.any() else np.zeros(0, REGION)
            for number in map(part.edges.tolist().index, starts):
                yield regions[part.counts[:number].sum() :][: part.counts[number]]

    def _part(self, start: int) -> Part:
        if (name := self.names[start]) not in self.held:
            if len(self.held) >= _CACHED:
                del self.held[next(iter(self.held))]
            self.held[name] = Part.read(self.folder, name)
        return self.held[name]
