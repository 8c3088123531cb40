"""A store of masks: one boolean array (n, ...), and where each mask came from."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np

from dask_sbc.errors import SbcError
from dask_sbc.store.arrays import StoredArray, rows_per_chunk
from dask_sbc.store.failures import WithFailures
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of, read_manifest
from dask_sbc.store.records import Positive

_MOST_ROWS = 16384


class MaskOrigin(NamedTuple):
    """A mask's name, and its place in its source's frames and pixels. `x1` and `y1` are not included."""

    name: str
    source: str
    frame: int
    x0: int
    y0: int
    x1: int
    y1: int


class MaskCollection(msgspec.Struct, frozen=True):
    """The number and shape of a store's masks. `key` is a hash of the sources and settings that made them."""

    key: str
    count: Positive
    shape: tuple[Positive, ...]

    def array_in(self, store: Folder) -> StoredArray:
        shape, dtype, axes = (self.count, *self.shape), np.dtype(np.bool_), ("mask", *"tyx"[-len(self.shape) :])
        return StoredArray(store / "masks", shape, dtype, min(_MOST_ROWS, rows_per_chunk(shape, dtype)), axes, "zstd")


class MasksManifest(WithFailures):
    KIND: ClassVar[str] = "masks"
    FORMAT_VERSION: ClassVar[int] = 1

    collection: MaskCollection | None = None


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def origin_tables(origins: Sequence[MaskOrigin]) -> dict[str, np.ndarray]:
    texts = np.array([[text.encode(errors="backslashreplace") for text in origin[:2]] for origin in origins])
    return {"texts": texts, "places": np.array([origin[2:] for origin in origins], np.int32)}


def read_origins(folder: Folder, key: str, rows: list[int] | slice = slice(None)) -> list[MaskOrigin]:
    texts, places = (table[rows].tolist() for table in folder.read_tables(key, "texts", "places"))
    return [
        MaskOrigin(name.decode(), source.decode(), *place) for (name, source), place in zip(texts, places, strict=True)
    ]


class Masks:
    """A store of masks. It slices like an array (n, ...), and `failed` gives the cause for each unusable source."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._folder = Folder.at(location)
        if self._folder.exists() and kind_of(self._folder) is None:
            raise SbcError(f"{self._folder}: is not a masks store; make one of it with `dask-sbc masks ingest`")
        manifest = read_manifest(self._folder, MasksManifest)
        if manifest.collection is None:
            raise SbcError(f"{self._folder}: is unfinished; run the command that makes it again")
        self.url, self.key, self.failed = self._folder.url, manifest.collection.key, dict(manifest.failed)
        self.array = manifest.collection.array_in(self._folder)
        self.shape, self.dtype = self.array.shape, self.array.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, selection: Any) -> np.ndarray:
        return self.array[selection]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.array[...], dtype)

    def __repr__(self) -> str:
        return f"<Masks: {len(self)} of {shape_text(self.shape[1:])} at {self.url}>"

    def chunk_origins(self, start: int) -> list[MaskOrigin]:
        """The origins of the chunk whose first mask is `start`."""
        return read_origins(self._folder, f"origins/{start}.npz")


def masks_facts(_: Folder, manifest: MasksManifest) -> dict[str, object]:
    """What `dask-sbc info` shows of a masks store."""
    found = manifest.collection
    if found is None:
        return {"state": "unfinished; run the command again"}
    return {"masks": found.count, "shape": shape_text(found.shape), "failed": len(manifest.failed)}
