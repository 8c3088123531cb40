"""Packs: the zarr groups that hold the maps, regions and time steps of one scored video, or of many pictures."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import dask.array as da
import msgspec
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured

from dask_sbc.composition.gather import REGION
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.detection.events import MOVEMENT
from dask_sbc.errors import SbcError
from dask_sbc.store.arrays import StoredArray, as_dask_array, write_groups
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Count, Frames, Item, Key, Positive, Settings

ITEMS = "items"
MAPS = {"pes": np.float32, "irregularity": np.float32, "pieces": np.int32, "causes": np.uint8, "moving": np.uint8}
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
SHARD_CELLS, _CHUNK_CELLS = 12_000_000, 2**16
_REGION_COLUMNS = ["item", "mirrored", "shift_t", "shift_y", "shift_x", "t0", "t1", "y0", "y1", "x0", "x1"]
_REGION_COLUMNS += ["cells", "les", "length", "turn"]
Cells = Annotated[int, msgspec.Meta(gt=0, lt=2**16)]


@dataclass(frozen=True)
class ItemFiles(ABC):
    """Reads the stored arrays of a scored item, which has `grid` (t, y, x) cells under its reference's `settings`.

    `causes` has the name of each number in the item's map of causes. It is empty if there is no such map.
    """

    item: Item
    settings: Settings
    folder: Folder
    grid: tuple[int, int, int]
    causes: tuple[str, ...]

    @cached_property
    def edges(self) -> list[int]:
        """The first time step of each window, and then the item's end."""
        return window_edges(self.grid[0], self.settings.block[0])

    @cached_property
    def steps(self) -> np.ndarray:
        """The STEP table of the whole item."""
        return self.read_steps(range(len(self.edges) - 1))

    @property
    def kept(self) -> list[tuple[int, int]]:
        """The (start, stop) ranges of time steps whose maps and regions are stored. Each consists of whole windows."""
        return [(0, self.grid[0])]

    def is_kept(self, start: int, stop: int) -> bool:
        return any(first <= start and stop <= last for first, last in self.kept)

    def check_kept(self, start: int, stop: int) -> None:
        if not self.is_kept(start, stop):
            which = "were kept only around its events" if self.kept else "were not kept, as it has no event"
            raise SbcError(
                f"{self.item.name}: its maps and regions {which}; for all of them, score it with --keep all --again"
            )

    def map(self, name: str) -> "ItemMap":
        return ItemMap(self, name)

    @abstractmethod
    def read_map(self, name: str, start: int, stop: int) -> np.ndarray:
        """Read the time steps [start, stop) of one of MAPS."""

    @abstractmethod
    def read_steps(self, windows: range) -> np.ndarray:
        """Read the STEP table of the windows with these numbers."""

    @abstractmethod
    def read_regions(self, windows: range) -> Iterator[np.ndarray]:
        """Read the REGION table of each of the windows with these numbers."""


class ItemMap:
    """One of an item's maps (t, y, x), which is read when it is sliced."""

    def __init__(self, files: ItemFiles, name: str) -> None:
        self._files, self._name = files, name
        self.shape, self.ndim, self.dtype = files.grid, 3, np.dtype(MAPS[name])
        self.chunks = min(files.settings.block[0], files.grid[0]), *files.grid[1:]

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
        return as_dask_array(self, self._files.folder.url, self._files.item.name, self._name)


class Pack(msgspec.Struct, frozen=True, array_like=True):
    """The layout of a pack. Its maps have this `shape` (t, y, x), in windows of `depth` steps.

    `regions` is the most regions in any window, and `chunk` and `shard` are sizes in windows. A picture is a window of
    one step. `causes` is the legend of the map of causes. Only `migrate` reads a `layout` other than the default.
    """

    key: Key
    shape: tuple[Frames, Cells, Cells]
    depth: Positive
    regions: Positive
    chunk: Positive
    shard: Positive
    causes: tuple[str, ...]
    layout: Literal[1, 2] = 2

    @classmethod
    def of_video(cls, key: str, files: ItemFiles, regions: int) -> "Pack":
        depth = min(files.settings.block[0], files.grid[0])
        windows, cells = -(-files.grid[0] // depth), depth * math.prod(files.grid[1:])
        chunk = max(1, min(windows, _CHUNK_CELLS // cells))
        shard = chunk * min(-(-windows // chunk), max(1, SHARD_CELLS // (chunk * cells)))
        return cls(key, files.grid, depth, max(1, regions), chunk, shard, files.causes)

    @classmethod
    def of_pictures(cls, key: str, pictures: Sequence[ItemFiles], regions: int) -> "Pack":
        count, height, width = len(pictures), *(max(one.grid[axis] for one in pictures) for axis in (1, 2))
        chunk = min(count, max(1, _CHUNK_CELLS // (height * width)))
        shard = -(-count // chunk) * chunk
        return cls(key, (count, height, width), 1, max(1, regions), chunk, shard, pictures[0].causes)

    @property
    def windows(self) -> int:
        return len(window_edges(self.shape[0], self.depth)) - 1

    @property
    def maps(self) -> list[str]:
        is_stored = {"causes": bool(self.causes), "moving": MOVEMENT.name in self.causes}
        return [name for name in MAPS if is_stored.get(name, True)]

    def shards(self) -> list[range]:
        """The numbers of the windows in each shard. One task writes a whole shard."""
        return [range(first, min(first + self.shard, self.windows)) for first in range(0, self.windows, self.shard)]

    def folder(self, results: Folder) -> Folder:
        return results / ITEMS / self.key

    def array(self, folder: Folder, name: str) -> StoredArray:
        """One of `maps`, or "regions" or "steps". What was not kept is NaN, or 0 in maps of integers."""
        dtype, chunk, shard = np.dtype(MAPS.get(name, np.float64)), self.chunk * self.depth, self.shard * self.depth
        array = partial(StoredArray, folder / name, fill_value=np.nan if dtype.kind == "f" else 0)
        if name == "steps":
            shape, axes = (self.shape[0], len(STEP.descr)), ("t", "step_column")
            return array(shape, dtype, shard, axes, "zstd", attributes={"columns": STEP.names})
        if name == "regions":
            table, names = (self.windows, len(_REGION_COLUMNS), self.regions), ("window", "region_column", "region")
            return array(table, dtype, self.chunk, names, "zstd", self.shard, attributes={"columns": _REGION_COLUMNS})
        legend = {"names": self.causes} if name == "causes" else {}
        return array(self.shape, dtype, chunk, "tyx", "repeats" if name == "pes" else "zstd", shard, attributes=legend)


class PackSlot(msgspec.Struct, frozen=True, omit_defaults=True):
    """An item's position in a pack, where it starts at the time step `first`.

    If `kept_above` is set, only the ranges of time steps `kept` have maps and regions: those around the events at that
    threshold.
    """

    pack: Pack
    first: Count = 0
    kept_above: float | None = None
    kept: tuple[tuple[Count, Count], ...] = ()


@dataclass(frozen=True)
class PackedFiles(ItemFiles):
    """Reads an item from its slot in a pack."""

    slot: PackSlot

    @property
    def kept(self) -> list[tuple[int, int]]:
        return super().kept if self.slot.kept_above is None else list(self.slot.kept)

    def read_map(self, name: str, start: int, stop: int) -> np.ndarray:
        return self._read(name, start, stop)[:, : self.grid[1], : self.grid[2]]

    def read_steps(self, windows: range) -> np.ndarray:
        table = self._read("steps", self.edges[windows.start], self.edges[windows.stop])
        return unstructured_to_structured(table, STEP)

    def read_regions(self, windows: range) -> Iterator[np.ndarray]:
        if windows:
            self.check_kept(self.edges[windows.start], self.edges[windows.stop])
        for first in windows[:: (shard := self.slot.pack.shard)]:
            for table in self._read("regions", first, min(first + shard, windows.stop)):
                yield unstructured_to_structured(table.T[~np.isnan(table[0])], REGION)

    def _read(self, name: str, start: int, stop: int) -> np.ndarray:
        rows = self.slot.pack.array(self.folder, name)[self.slot.first + start : self.slot.first + stop]
        if len(rows) != stop - start or (name != "regions" and np.isnan(rows.flat[0])):
            raise SbcError(f"{self.folder}: no longer holds {self.item.name}; it is damaged, or the item was forgotten")
        return rows


def write_shard(results: Folder, pack: Pack, windows: range, items: Sequence[tuple[ItemFiles, PackSlot]]) -> None:
    """Write one shard of each of a pack's arrays, one array at a time, from the items that lie in these windows."""
    folder, edges = pack.folder(results), window_edges(pack.shape[0], pack.depth)
    start, stop = edges[windows.start], edges[windows.stop]
    steps, runs = [], []
    for files, slot in items:
        own = range(max(0, windows.start - slot.first), min(len(files.edges) - 1, windows.stop - slot.first))
        steps.append(files.read_steps(own))
        for first, last in files.kept if slot.kept_above is None else slot.kept:
            if (since := max(first, files.edges[own.start])) < (until := min(last, files.edges[own.stop])):
                runs.append((files, slot.first, since, until))
    if runs:
        at_once = max(1, SHARD_CELLS // 4 // math.prod(pack.shape[1:]))  # bounds the memory of a read
        for name in pack.maps:
            array = pack.array(folder, name)
            cells = np.full((stop - start, *pack.shape[1:]), array.fill_value, array.dtype)
            for files, offset, since, until in runs:
                for first in range(since, until, at_once):
                    rows = files.read_map(name, first, min(until, first + at_once))
                    cells[offset + first - start :][: len(rows), : rows.shape[1], : rows.shape[2]] = rows
            array.write_rows(start, cells)
        tables = np.full((len(windows), len(_REGION_COLUMNS), pack.regions), np.nan)
        for files, offset, since, until in runs:
            own = range(files.edges.index(since), files.edges.index(until))
            for number, regions in zip(own, files.read_regions(own), strict=True):
                tables[offset + number - windows.start, :, : len(regions)] = _as_floats(regions).T
        pack.array(folder, "regions").write_rows(windows.start, tables)
    pack.array(folder, "steps").write_rows(start, _as_floats(np.concatenate(steps)))
    if not windows.start:
        write_groups(folder)
        for name in *pack.maps, "regions", "steps":
            pack.array(folder, name).write_metadata()


def erase_pictures(results: Folder, pack: Pack, used: Collection[int]) -> None:
    """Blank all pictures of a pack but those at the positions `used`. These do not move, so open readers find them."""
    folder, unused = pack.folder(results), np.setdiff1d(np.arange(pack.shape[0]), list(used))
    if np.isnan(pack.array(folder, "steps")[:][unused]).all():
        return
    for name in *pack.maps, "regions", "steps":  # the steps go last, so that a rerun after a kill finishes the job
        array = pack.array(folder, name)
        if len(array.folder.names()) > 1:  # an array of which nothing was kept has only its metadata
            rows = array[:]
            rows[unused] = array.fill_value
            array.write_rows(0, rows)


def _as_floats(table: np.ndarray) -> np.ndarray:
    """Convert a REGION or STEP table to a matrix. Every integer in them is exact as a float64."""
    return structured_to_unstructured(table, np.float64) if len(table) else np.zeros((0, len(_REGION_COLUMNS)))
