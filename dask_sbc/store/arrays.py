"""Zarr arrays in which a lost or damaged chunk is an error, and which many tasks can fill at once."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import google_crc32c
import numpy as np
import zarr
from dask.tokenize import tokenize
from numcodecs import Blosc
from zarr.storage import FsspecStore, LocalStore, StorePath, WrapperStore

from dask_sbc.errors import blaming
from dask_sbc.media.source import is_local, zarr_options
from dask_sbc.store.folder import Folder

_CHUNK_BYTES = 2 * 2**20


class _Complete(WrapperStore[Any]):
    """A zarr store that raises for a missing chunk. Every chunk is written, so a fill value would hide a loss."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        value = await self._store.get(key, prototype, byte_range)
        if value is None:
            raise FileNotFoundError(f"the chunk {key} is missing")
        return value


def _zarr_store(folder: Folder) -> Any:
    if is_local(folder.url):
        return LocalStore(folder.url, read_only=True)
    return FsspecStore.from_url(folder.url, zarr_options(folder.url), read_only=True)


@dataclass(frozen=True)
class StoredArray:
    """An array that is chunked along its first axis alone. It can be sliced, and sent to workers."""

    folder: Folder
    shape: tuple[int, ...]
    dtype: np.dtype
    rows_per_chunk: int
    axes: Sequence[str] | None = None
    compressor: str = "lz4"

    @classmethod
    def open(cls, folder: Folder) -> "StoredArray":
        with blaming(folder, "be read, it is damaged", ValueError, KeyError, TypeError, IndexError):
            metadata = json.loads(folder.read("zarr.json"))
            rows = metadata["chunk_grid"]["configuration"]["chunk_shape"][0]
            array = cls(folder, tuple(metadata["shape"]), np.dtype(metadata["data_type"]), rows)
            if dict(metadata["attributes"]).get("checksum", array._checksum()) != array._checksum():
                raise ValueError("its shape or type does not match its checksum")
            return array

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.rows_per_chunk, *(max(1, length) for length in self.shape[1:])

    def write_metadata(self) -> None:
        self.folder.write("zarr.json", json.dumps(self._metadata()).encode())

    def write_rows(self, start: int, rows: np.ndarray) -> None:
        """Write whole chunks, which no other task may share. The metadata need not exist yet."""
        # Zarr's own writing costs milliseconds a call, which would be a fifth of the time for an image.
        blosc = Blosc(self.compressor, clevel=1, shuffle=Blosc.SHUFFLE)
        if start % self.rows_per_chunk or (len(rows) % self.rows_per_chunk and start + len(rows) != self.shape[0]):
            raise AssertionError(f"{self.folder}: rows {start} to {start + len(rows)} are not whole chunks")
        for first in range(0, len(rows), self.rows_per_chunk):
            part, chunk = rows[first : first + self.rows_per_chunk], np.zeros(self.chunks, self.dtype.newbyteorder("<"))
            chunk[: len(part)] = part
            packed = blosc.encode(chunk)
            key = f"c.{(start + first) // self.rows_per_chunk}" + ".0" * (self.ndim - 1)
            self.folder.write(key, packed + google_crc32c.value(packed).to_bytes(4, "little"))

    def __getitem__(self, selection: Any) -> np.ndarray:
        with blaming(self.folder, "be read", Exception):
            array = zarr.Array.from_dict(StorePath(_Complete(_zarr_store(self.folder))), self._metadata())
            return np.asarray(array[selection])

    def lazy(self) -> da.Array:
        meta = np.empty((0,) * self.ndim, self.dtype)
        lazy: da.Array = da.from_array(self, self.chunks, name=f"sbc-read-{tokenize(self.folder.url)}", meta=meta)
        return lazy

    def _checksum(self) -> int:
        """A checksum of shape, type and chunking. Without it, a damaged digit could silently shorten the array."""
        return zlib.crc32(json.dumps([self.shape, self.dtype.name, self.rows_per_chunk]).encode())

    def _metadata(self) -> dict[str, Any]:
        # Spelled out because zarr's own creation takes several round trips, and erases what others have written.
        blosc = {"cname": self.compressor, "clevel": 1, "shuffle": "shuffle", "typesize": self.dtype.itemsize}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self.chunks)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": False if self.dtype == np.bool_ else 0,
            "codecs": [
                {"name": "bytes", "configuration": {"endian": "little"}},
                {"name": "blosc", "configuration": {**blosc, "blocksize": 0}},
                {"name": "crc32c"},
            ],
            "attributes": {"checksum": self._checksum()},
            **({"dimension_names": list(self.axes)} if self.axes else {}),
        }


def rows_per_chunk(shape: Sequence[int], dtype: np.dtype) -> int:
    """The number of rows along the first axis that make a chunk of about 2 MB."""
    return max(1, min(shape[0], _CHUNK_BYTES // max(1, int(np.prod(shape[1:])) * dtype.itemsize)))


def save_arrays(folder: Folder, **arrays: np.ndarray) -> None:
    for name, values in arrays.items():
        array = StoredArray(folder / name, values.shape, values.dtype, rows_per_chunk(values.shape, values.dtype))
        array.write_rows(0, values)
        array.write_metadata()


def load_arrays(folder: Folder, *names: str) -> list[np.ndarray]:
    return [np.ascontiguousarray(StoredArray.open(folder / name)[...]) for name in names]
