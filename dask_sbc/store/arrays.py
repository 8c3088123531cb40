"""Zarr arrays and groups. A missing or damaged chunk is an error, and many tasks can fill an array at once."""

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import dask.array as da
import google_crc32c
import numpy as np
import zarr
from dask.tokenize import tokenize
from numcodecs import Blosc, VLenUTF8
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import MemoryStore, StorePath, WrapperStore

from dask_sbc.errors import blaming
from dask_sbc.media.source import zarr_store
from dask_sbc.store.folder import METADATA, Folder

_CHUNK_BYTES = 2 * 2**20
_NO_CHUNK = 2**64 - 1
_CRC_RESIDUE = 0x48674BC7  # the CRC-32C of any bytes that end in their own
_GROUP = b'{"zarr_format": 3, "node_type": "group", "attributes": {}}'
_BLOSC: dict[str, dict[str, Any]] = {
    "lz4": {"cname": "lz4", "shuffle": Blosc.SHUFFLE},
    "zstd": {"cname": "zstd", "shuffle": Blosc.SHUFFLE},
    # For whole values that repeat far apart. It halves the size of the PES, which is constant over a region.
    "repeats": {"cname": "zstd", "shuffle": Blosc.NOSHUFFLE, "blocksize": 2**20},
}


class _StrictStore(WrapperStore[Any]):
    """A zarr store that raises for a missing chunk. Every chunk is written, so a fill value would hide a loss."""

    get_sync = None  # newer zarr would otherwise read the wrapped store directly, past `get`

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        value = await self._store.get(key, prototype, byte_range)
        if not value:  # zarr takes an empty shard for a missing one
            raise FileNotFoundError(f"the chunk {key} is missing or empty")
        return value


@dataclass(frozen=True)
class StoredArray:
    """An array that is chunked along its first axis alone. It can be sliced, and sent to workers.

    If `rows_per_shard` is set, the chunks of that many rows are stored in one file. An opened array keeps its
    zarr `metadata`, since building that again takes longer than reading a small array.
    """

    folder: Folder
    shape: tuple[int, ...]
    dtype: np.dtype
    rows_per_chunk: int
    axes: Sequence[str] | None = None
    compressor: Literal["lz4", "zstd", "repeats"] = "lz4"
    rows_per_shard: int | None = None
    fill_value: float | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def open(cls, folder: Folder) -> "StoredArray":
        """Open an array that has no shards."""
        with blaming(folder, "be read, it is damaged", ValueError, KeyError, TypeError, IndexError):
            metadata = json.loads(folder.read(METADATA))
            rows = metadata["chunk_grid"]["configuration"]["chunk_shape"][0]
            array = cls(folder, tuple(metadata["shape"]), np.dtype(metadata["data_type"]), rows, metadata=metadata)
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
        files: dict[str, Any] = {}
        self._in_memory(files)
        self.folder.write(METADATA, files[METADATA].to_bytes())

    def write_rows(self, start: int, rows: np.ndarray) -> None:
        """Write rows that fill whole files, so that no two tasks share one. The metadata need not exist yet."""
        per_file = self.rows_per_shard or self.rows_per_chunk
        if start % per_file or (len(rows) % per_file and start + len(rows) != self.shape[0]):
            raise AssertionError(f"{self.folder}: rows {start} to {start + len(rows)} are not whole files")
        encode = self._shard if self.rows_per_shard else self._chunk
        for first in range(0, len(rows) if rows.size else 0, per_file):
            self.folder.write(self._key((start + first) // per_file), encode(rows[first : first + per_file]))

    def read(self) -> np.ndarray:
        """Read a whole opened array of numbers. Its chunks are decoded directly, which is faster than through zarr."""
        count = -(-self.shape[0] // self.rows_per_chunk) if math.prod(self.shape) else 0
        with blaming(self.folder, "be read", Exception):
            chunks = np.empty((count, *self.chunks), self.dtype.newbyteorder("<"))
            for chunk, data in zip(chunks, self.folder.read_all(map(self._key, range(count))), strict=True):
                if google_crc32c.value(data) != _CRC_RESIDUE:
                    raise ValueError("a chunk does not match its checksum")
                chunk[:] = np.frombuffer(Blosc().decode(memoryview(data)[:-4]), chunk.dtype).reshape(chunk.shape)
        return chunks.reshape(-1)[: math.prod(self.shape)].reshape(self.shape)

    def __getitem__(self, selection: Any) -> np.ndarray:
        with blaming(self.folder, "be read", Exception):
            store = StorePath(_StrictStore(zarr_store(self.folder.url)))
            metadata: Any = self.metadata or self._in_memory({}).metadata
            return np.asarray(zarr.Array(zarr.AsyncArray(metadata, store))[selection])

    def lazy(self) -> da.Array:
        return as_dask_array(self, self.folder.url)

    @property
    def _blosc(self) -> Blosc:
        return Blosc(clevel=1, typesize=self.dtype.itemsize, **_BLOSC[self.compressor])

    def _key(self, number: int) -> str:
        return f"c.{number}{'.0' * (self.ndim - 1)}"

    def _bytes(self, rows: np.ndarray) -> bytes:
        """The uncompressed bytes of a chunk, padded to its full length."""
        if missing := self.rows_per_chunk - len(rows):
            rows = np.concatenate([rows, np.full((missing, *rows.shape[1:]), self.fill_value or 0, rows.dtype)])
        if self.dtype.kind == "T":
            return bytes(VLenUTF8().encode(rows.astype(object)))
        return rows.astype(self.dtype.newbyteorder("<"), copy=False).tobytes()

    def _chunk(self, rows: np.ndarray) -> bytes:
        return _with_crc(self._blosc.encode(self._bytes(rows)))

    def _shard(self, rows: np.ndarray) -> bytes:
        """A chunk that repeats the last is stored once, and indexed twice. Zarr reads that, but would not write it."""
        data, index = bytearray(), np.full(((self.rows_per_shard or 0) // self.rows_per_chunk, 2), _NO_CHUNK, "<u8")
        last = encoded = b""
        for number, first in enumerate(range(0, len(rows), self.rows_per_chunk)):
            if (chunk := self._bytes(rows[first : first + self.rows_per_chunk])) != last:
                last, encoded = chunk, _with_crc(self._blosc.encode(chunk))
                data += encoded
            index[number] = len(data) - len(encoded), len(encoded)
        return bytes(data) + _with_crc(index.tobytes())

    def _checksum(self) -> int:
        """A checksum of shape, type and chunking. Without it, a damaged digit could silently shorten the array."""
        return zlib.crc32(json.dumps([self.shape, self.dtype.name, self.rows_per_chunk]).encode())

    def _in_memory(self, files: dict[str, Any]) -> Any:
        """Create the array in a dict, for its metadata."""
        blosc = self._blosc
        shuffle: Any = "shuffle" if blosc.shuffle else "noshuffle"
        codec = BloscCodec(cname=blosc.cname, clevel=blosc.clevel, shuffle=shuffle, blocksize=blosc.blocksize)
        return zarr.create_array(
            MemoryStore(files),
            shape=self.shape,
            dtype=self.dtype,
            chunks=self.chunks,
            shards=(self.rows_per_shard, *self.chunks[1:]) if self.rows_per_shard else None,
            compressors=[codec, Crc32cCodec()],
            fill_value=self.fill_value,
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=tuple(self.axes) if self.axes else None,
            attributes={**self.attributes, "checksum": self._checksum()},
        )


def _with_crc(data: bytes) -> bytes:
    return data + int(google_crc32c.value(data)).to_bytes(4, "little")


def as_dask_array(array: Any, *identity: object) -> da.Array:
    """Wrap anything that can be sliced and has `shape`, `dtype` and `chunks`. `identity` names it in the graph."""
    meta = np.empty((0,) * len(array.shape), array.dtype)
    lazy: da.Array = da.from_array(array, array.chunks, name=f"sbc-read-{tokenize(*identity)}", meta=meta)
    return lazy


def rows_per_chunk(shape: Sequence[int], dtype: np.dtype) -> int:
    """The number of rows along the first axis that make a chunk of about 2 MB."""
    return max(1, min(shape[0], _CHUNK_BYTES // max(1, int(np.prod(shape[1:])) * dtype.itemsize)))


def save_arrays(folder: Folder, axes: Mapping[str, str], /, **arrays: np.ndarray) -> None:
    """Save arrays by name. `axes` names the axes of some, as "t y x". For xarray, the others are numbered."""
    for name, values in arrays.items():
        names = axes[name].split() if name in axes else [f"{name}_{axis}" for axis in range(values.ndim)]
        rows = rows_per_chunk(values.shape, values.dtype)
        array = StoredArray(folder / name, values.shape, values.dtype, rows, names)
        array.write_rows(0, values)
        array.write_metadata()


def load_arrays(folder: Folder, *names: str) -> list[np.ndarray]:
    return [StoredArray.open(folder / name).read() for name in names]


def write_groups(folder: Folder) -> None:
    """Make a store's folder KIND/KEY and its parent zarr groups, so that zarr and xarray can browse the store."""
    for group in folder.parent, folder:
        if not group.exists(METADATA):
            group.write(METADATA, _GROUP)


def children(group: Folder) -> list[str]:
    """The names in a zarr group or array, without that of its metadata."""
    return [name for name in group.names() if name != METADATA]
