"""Packs: the zarr groups that hold the maps, regions and time steps of one video, or of many pictures."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured

from dask_sbc.composition.gather import REGION
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.errors import SbcError
from dask_sbc.store.arrays import StoredArray
from dask_sbc.store.folder import Folder
from dask_sbc.store.hierarchy import write_groups
from dask_sbc.store.records import Count, Frames, Key, Positive
from dask_sbc.store.windows import MAPS, STEP, ItemFiles

ITEMS = "items"
SHARD_CELLS, _VIDEO_CHUNK_CELLS, _PICTURE_CHUNK_CELLS = 12_000_000, 800_000, 2**16
_WINDOWS_AT_ONCE = 64
_COLUMNS = ["item", "mirrored", "shift_t", "shift_y", "shift_x", "t0", "t1", "y0", "y1", "x0", "x1"]
_COLUMNS += ["cells", "les", "length", "turn"]
Cells = Annotated[int, msgspec.Meta(gt=0, lt=2**16)]


class Pack(msgspec.Struct, frozen=True, array_like=True):
    """Maps of this `shape`, in windows of `depth` steps, none of which has more than so many `regions`.

    So many windows make a `chunk`, and so many a `shard`. A picture is a window of one step.
    """

    key: Key
    shape: tuple[Frames, Cells, Cells]
    depth: Positive
    regions: Positive
    chunk: Positive
    shard: Positive
    has_causes: bool

    @classmethod
    def of_video(cls, key: str, files: ItemFiles, regions: int, has_causes: bool) -> "Pack":
        depth = min(files.depth, files.grid[0])
        windows, cells = -(-files.grid[0] // depth), depth * math.prod(files.grid[1:])
        chunk = max(1, min(windows, min(_VIDEO_CHUNK_CELLS, SHARD_CELLS) // cells))
        shard = chunk * min(-(-windows // chunk), max(1, SHARD_CELLS // (chunk * cells)))
        return cls(key, files.grid, depth, max(1, regions), chunk, shard, has_causes)

    @classmethod
    def of_pictures(cls, key: str, pictures: Sequence[ItemFiles], regions: int, has_causes: bool) -> "Pack":
        count, height, width = len(pictures), *(max(one.grid[axis] for one in pictures) for axis in (1, 2))
        chunk = min(count, max(1, _PICTURE_CHUNK_CELLS // (height * width)))
        return cls(key, (count, height, width), 1, max(1, regions), chunk, -(-count // chunk) * chunk, has_causes)

    @property
    def windows(self) -> int:
        return len(window_edges(self.shape[0], self.depth)) - 1

    @property
    def maps(self) -> list[str]:
        return [name for name in MAPS if name != "causes" or self.has_causes]

    def shards(self) -> list[range]:
        """The numbers of the windows that are written together."""
        return [range(first, min(first + self.shard, self.windows)) for first in range(0, self.windows, self.shard)]

    def folder(self, results: Folder) -> Folder:
        return results / ITEMS / self.key

    def array(self, folder: Folder, name: str) -> StoredArray:
        """One of `maps`, or "regions" or "steps". What was not kept is NaN, or 0 in maps of whole numbers."""
        real, chunk, shard = np.dtype(np.float64), self.chunk * self.depth, self.shard * self.depth
        if name == "steps":
            shape, columns = (self.shape[0], len(STEP.descr)), {"columns": STEP.names}
            return StoredArray(folder / name, shape, real, shard, ("t", "step_column"), "zstd", None, np.nan, columns)
        if name == "regions":
            table, axes = (self.windows, len(_COLUMNS), self.regions), ("window", "region_column", "region")
            return StoredArray(
                folder / name, table, real, self.chunk, axes, "zstd", self.shard, np.nan, {"columns": _COLUMNS}
            )
        dtype = np.dtype(MAPS[name])
        packing, fill = "repeats" if name == "pes" else "zstd", np.nan if dtype.kind == "f" else 0
        return StoredArray(folder / name, self.shape, dtype, chunk, tuple("tyx"), packing, shard, fill)  # type: ignore[arg-type]

    def write_metadata(self, folder: Folder) -> None:
        write_groups(folder)
        for name in *self.maps, "regions", "steps":
            self.array(folder, name).write_metadata()


class Packed(msgspec.Struct, frozen=True, omit_defaults=True):
    """An item's place in a pack, from the time step `first` on.

    With `kept_above`, only the runs of time steps `kept` have maps and regions: those of events at that threshold.
    """

    pack: Pack
    first: Count = 0
    kept_above: float | None = None
    kept: tuple[tuple[Count, Count], ...] = ()


@dataclass(frozen=True)
class PackedFiles(ItemFiles):
    packed: Packed

    @property
    def kept(self) -> list[tuple[int, int]]:
        return super().kept if self.packed.kept_above is None else list(self.packed.kept)

    def read_map(self, name: str, start: int, stop: int) -> np.ndarray:
        return self._read(name, start, stop)[:, : self.grid[1], : self.grid[2]]

    def read_steps(self, windows: range) -> np.ndarray:
        return unstructured_to_structured(
            self._read("steps", self.edges[windows.start], self.edges[windows.stop]), STEP
        )

    def read_regions(self, windows: range) -> Iterator[np.ndarray]:
        if windows:
            self.check_kept(self.edges[windows.start], self.edges[windows.stop])
        for first in windows[::_WINDOWS_AT_ONCE]:
            for table in self._read("regions", first, min(first + _WINDOWS_AT_ONCE, windows.stop)):
                yield unstructured_to_structured(table.T[~np.isnan(table[0])], REGION)

    def _read(self, name: str, start: int, stop: int) -> np.ndarray:
        rows = self.packed.pack.array(self.folder, name)[self.packed.first + start : self.packed.first + stop]
        if len(rows) != stop - start or (name != "regions" and np.isnan(rows.flat[0])):
            raise SbcError(f"{self.folder}: no longer holds {self.name}; it is damaged, or the item was forgotten")
        return rows


def write_shard(results: Folder, pack: Pack, windows: range, items: Sequence[tuple[ItemFiles, Packed]]) -> None:
    """Copy these windows of a pack from the `items` that have a place in them, an array at a time."""
    folder, edges = pack.folder(results), window_edges(pack.shape[0], pack.depth)
    start, stop = edges[windows.start], edges[windows.stop]
    steps, runs = [], []
    for files, packed in items:
        own = range(max(0, windows.start - packed.first), min(len(files.edges) - 1, windows.stop - packed.first))
        steps.append(files.read_steps(own))
        for first, last in files.kept if packed.kept_above is None else packed.kept:
            if (since := max(first, files.edges[own.start])) < (until := min(last, files.edges[own.stop])):
                runs.append((files, packed.first, since, until))
    for name in pack.maps if runs else ():
        array = pack.array(folder, name)
        cells = np.full((stop - start, *pack.shape[1:]), array.fill_value, array.dtype)
        for files, offset, since, until in runs:
            for first in range(since, until, at_once := max(1, SHARD_CELLS // 4 // math.prod(files.grid[1:]))):
                rows = files.read_map(name, first, min(until, first + at_once))
                cells[offset + first - start :][: len(rows), : rows.shape[1], : rows.shape[2]] = rows
        array.write_rows(start, cells)
    if runs:
        tables = np.full((len(windows), len(_COLUMNS), pack.regions), np.nan)
        for files, offset, since, until in runs:
            own = range(files.edges.index(since), files.edges.index(until))
            for number, regions in zip(own, files.read_regions(own), strict=True):
                tables[offset + number - windows.start, :, : len(regions)] = _columns(regions).T
        pack.array(folder, "regions").write_rows(windows.start, tables)
    pack.array(folder, "steps").write_rows(start, _columns(np.concatenate(steps)))
    if not windows.start:
        pack.write_metadata(folder)


def erase_pictures(results: Folder, pack: Pack, held: Collection[int]) -> None:
    """Blank the pictures of a pack but those at the places `held`. These do not move, so readers still find them."""
    folder, unused = pack.folder(results), np.setdiff1d(np.arange(pack.shape[0]), list(held))
    if np.isnan(pack.array(folder, "steps")[:][unused]).all():
        return
    for name in *pack.maps, "regions", "steps":  # the last says that it is done
        array = pack.array(folder, name)
        if len(array.folder.names()) > 1:  # or nothing was kept
            rows = array[:]
            rows[unused] = array.fill_value
            array.write_rows(0, rows)


def _columns(table: np.ndarray) -> np.ndarray:
    """Every whole number in these tables is exact as a float64."""
    return structured_to_unstructured(table, np.float64) if len(table) else np.zeros((0, len(_COLUMNS)))
