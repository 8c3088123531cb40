"""Segments: files of rows that are sorted by name and never changed, in which one name is found with one read."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice

import msgspec
import numpy as np

from dask_sbc.errors import SbcError, blaming
from dask_sbc.store.arrays import StoredArray
from dask_sbc.store.folder import PARTIAL, Folder
from dask_sbc.store.hierarchy import METADATA, children, write_groups
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Key, Positive

ROWS = "rows"
CHUNK_ROWS, _CHUNKS_PER_SHARD = 256, 32
_CACHED_CHUNKS = 16
RawRow = tuple[str, str]
"""A name, and its row as JSON."""


class SegmentEntry(msgspec.Struct, frozen=True):
    """What a manifest says of a segment: its names run from `first` to `last`, and `index` is its index's checksum."""

    key: Key
    rows: Positive
    first: str
    last: str
    index: Key


class Segment:
    """A zarr array of text, (row, (name, content)). Its index is the first name of each chunk."""

    def __init__(self, store: Folder, entry: SegmentEntry) -> None:
        self.entry, self._array = entry, _array(store, entry.key, entry.rows)
        self._chunks: dict[int, dict[str, str]] = {}

    def overlaps(self, low: str, high: str | None) -> bool:
        return low <= self.entry.last and (high is None or self.entry.first < high)

    def get(self, name: str) -> str | None:
        if not self.entry.first <= name <= self.entry.last:
            return None
        return self._chunk(bisect_right(self._index, name) - 1).get(name)

    def between(self, low: str, high: str | None) -> Iterator[RawRow]:
        if self.overlaps(low, high):
            for number in range(max(0, bisect_right(self._index, low) - 1), len(self._index)):
                if high is not None and self._index[number] >= high:
                    return
                rows = self._chunk(number).items()
                yield from (row for row in rows if low <= row[0] and (high is None or row[0] < high))

    def copied_to(self, store: Folder) -> "Segment":
        there = Segment(store, self.entry)
        ours, theirs = self._array.folder, there._array.folder
        if not theirs.exists(METADATA):
            write_groups(theirs.parent)
            chunks = [name for name in children(ours) if not name.endswith(PARTIAL)]
            for name in [*chunks, METADATA]:  # which marks it as whole
                theirs.write(name, ours.read(name))
        return there

    @cached_property
    def _index(self) -> list[str]:
        folder = self._array.folder
        if not folder.exists(METADATA):
            raise SbcError(f"{folder}: has gone; open the store again if it has been reclaimed since")
        with blaming(folder, "be read, it is damaged", ValueError, KeyError, TypeError):
            index: list[str] = json.loads(folder.read(METADATA))["attributes"]["first_names"]
            if key_of(index) != self.entry.index:
                raise ValueError("its index does not match its checksum")
        return index

    def _chunk(self, number: int) -> dict[str, str]:
        if (chunk := self._chunks.get(number)) is None:
            names, rows = self._array[number * CHUNK_ROWS : (number + 1) * CHUNK_ROWS].T.tolist()
            chunk = dict(zip(json.loads(f"[{','.join(names)}]"), rows, strict=True))
            self._chunks = dict([*self._chunks.items(), (number, chunk)][-_CACHED_CHUNKS:])
        return chunk


def write_segment(store: Folder, key: str, rows: Iterable[RawRow]) -> SegmentEntry | None:
    """Write rows that come in order, a shard at a time. Without any, there is no segment."""
    rows, index, count, last = iter(rows), list[str](), 0, ""
    while shard := list(islice(rows, CHUNK_ROWS * _CHUNKS_PER_SHARD)):
        # As JSON, since a file's name need not be UTF-8.
        text = np.array([(json.dumps(name), row) for name, row in shard], np.dtypes.StringDType())
        _array(store, key, count + len(shard)).write_rows(count, text)
        index += [name for name, _ in shard[::CHUNK_ROWS]]
        count, last = count + len(shard), shard[-1][0]
    if not count:
        return None
    write_groups(store / ROWS / key)
    _array(store, key, count, first_names=index).write_metadata()
    return SegmentEntry(key, count, index[0], last, key_of(index))


def _array(store: Folder, key: str, rows: int, **attributes: object) -> StoredArray:
    return StoredArray(
        store / ROWS / key / "table",
        (rows, 2),
        np.dtype(np.dtypes.StringDType()),
        CHUNK_ROWS,
        ("row", "column"),
        "repeats",
        CHUNK_ROWS * _CHUNKS_PER_SHARD,
        attributes={"columns": ["name", "content"], **attributes},
    )
