"""A table of rows by name, in which reading or changing one row costs about the same at any size.

It is a log-structured merge tree. The latest changes, the *tail*, are part of the manifest. A long tail is written as
a *segment*, an immutable array of rows sorted by name, and segments of similar size are merged. A newer row hides an
older one of the same name.
"""

import heapq
import json
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from copy import copy
from functools import cached_property
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.source import MAX_NAME_LENGTH
from dask_sbc.store.arrays import StoredArray, children, write_groups
from dask_sbc.store.folder import METADATA, PARTIAL, Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Key, Positive

V = TypeVar("V")
Tag = tuple[str | bool | int | float | None, ...]
ROWS = "rows"
END = "\U0010ffff" * (MAX_NAME_LENGTH + 1)
"""Sorts after every name."""
TAIL_ROWS, _MERGED_AT_ONCE = 256, 4
CHUNK_ROWS, _CHUNKS_PER_SHARD, _CACHED_CHUNKS = 256, 32, 16
_MOST_READS = 4
"""A chunk that was read so often stays in memory. A few passes in order then keep little, and any order is fast."""
_DELETED = "null"


class _SegmentEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A manifest's record of a segment, whose names run from `first` to `last`. `index` is the checksum of its index.

    `schema` is set by `migrate` if the rows are of an earlier format.
    """

    key: Key
    rows: Positive
    first: str
    last: str
    index: Key
    schema: str = ""


class _StoredRows(msgspec.Struct, Generic[V], array_like=True):
    """A table in a manifest. One that has no segments is stored as its tail alone."""

    tail: dict[str, V | None]
    segments: list[_SegmentEntry]
    tally: list[tuple[Tag, Positive]]


class Rows(MutableMapping[str, V]):
    """A mapping that iterates in the order of its names. To change a row, assign it again.

    `tally` counts the rows by their attribute `tag`, if they have one. It answers many queries without reading a row.
    """

    def __init__(self) -> None:
        self._tail: dict[str, V | None] = {}
        self._segments: list[_RowSegment] = []
        self._row_type: Any = None
        self._store = Folder("")
        self.tally: Counter[Tag] = Counter()

    @classmethod
    def from_stored(cls, store: Folder, row_type: Any, stored: object) -> "Rows[V]":
        rows = cls()
        rows._store, rows._row_type = store, row_type
        if isinstance(stored, list):
            whole = msgspec.convert(stored, _StoredRows[row_type])
            rows._tail, rows.tally = whole.tail, Counter(dict(whole.tally))
            rows._segments = [_RowSegment(store, entry) for entry in whole.segments]
        else:
            rows._tail = msgspec.convert(stored, dict[str, row_type])
            rows.tally = Counter(map(_tag, rows._tail.values()))
        return rows

    def to_stored(self) -> object:
        if not self._segments:
            return self._tail
        return _StoredRows(self._tail, [one.entry for one in self._segments], sorted(self.tally.items(), key=repr))

    def copy(self) -> "Rows[V]":
        rows = copy(self)
        rows._tail, rows.tally = self._tail.copy(), self.tally.copy()
        return rows

    def saved_in(self, store: Folder) -> "Rows[V]":
        """Return a copy for a manifest in this store, after writing the segments that the store lacks."""
        rows = self.copy()
        rows._store, rows._segments = store, [segment.copy_to(store) for segment in self._segments]
        rows.flush()
        return rows

    @property
    def segment_keys(self) -> list[str]:
        return [segment.entry.key for segment in self._segments]

    def __getitem__(self, name: str) -> V:
        row: V | None = self._decode(self._find(name))
        if row is None:
            raise KeyError(name)
        return row

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._find(name) not in (None, _DELETED)

    def __setitem__(self, name: str, row: V) -> None:
        self.pop(name, None)
        self._tail[name] = row
        self.tally[_tag(row)] += 1

    def __delitem__(self, name: str) -> None:
        tag = _tag(self[name])
        self.tally[tag] -= 1
        if not self.tally[tag]:
            del self.tally[tag]
        if self._segments:
            self._tail[name] = None  # hides the row in the segments
        else:
            del self._tail[name]

    def __len__(self) -> int:
        return self.tally.total()

    def __iter__(self) -> Iterator[str]:
        return self.names_between("", END)

    def items(self) -> Iterator[tuple[str, V]]:  # type: ignore[override]
        """An iterator, where a dict gives a view."""
        return self.between("", END)

    def values(self) -> Iterator[V]:  # type: ignore[override]
        return (row for _, row in self.items())

    def among(self, names: Iterable[str]) -> dict[str, V]:
        """Look up many names, reading each chunk once. Those that are absent are left out."""
        return {name: row for name in sorted(set(names)) if (row := self.get(name)) is not None}

    def between(self, low: str, high: str) -> Iterator[tuple[str, V]]:
        """The names in [low, high) with their rows."""
        return ((name, self._decode(row)) for name, row in self._scan(low, high))

    def names_between(self, low: str, high: str) -> Iterator[str]:
        """Like `between`, without decoding the rows."""
        return (name for name, _ in self._scan(low, high))

    def having(self, wanted: Callable[[Tag], bool]) -> Iterator[V]:
        """The rows whose tags are wanted. The newest are read first, and reading stops once all are found."""
        left, seen = sum(count for tag, count in self.tally.items() if wanted(tag)), set()
        newest_first = chain(list(self._tail.items()), *(one.between("", END) for one in reversed(self._segments)))
        while left and (entry := next(newest_first, None)):
            name, stored = entry
            if name not in seen and (row := self._decode(stored)) is not None and wanted(_tag(row)):
                left -= 1
                yield row
            seen.add(name)

    def signature(self, low: str, high: str) -> list[object]:
        """Values that change whenever a row in [low, high) does. No segment is read for them."""
        return [[one.entry.key for one in self._segments if one.overlaps(low, high)], self._tail_between(low, high)]

    def flush(self) -> None:
        """Write a long tail as a segment. It takes effect with the next manifest, so a kill loses nothing."""
        if len(self._tail) <= TAIL_ROWS:
            return
        kept, count = len(self._segments), len(self._tail)
        while True:  # merge with the newest segments for as long as enough of them are in the same size tier
            first = kept
            while first and _tier(self._segments[first - 1].entry.rows) <= _tier(count):
                first -= 1
            if kept - first < _MERGED_AT_ONCE - 1:
                break
            kept, count = first, count + sum(segment.entry.rows for segment in self._segments[first:kept])
        tail = [(name, json.dumps(msgspec.to_builtins(row))) for name, row in self._tail_between("", END)]
        merged = _merge([tail, *(one.between("", END) for one in reversed(self._segments[kept:]))])
        if not kept:  # no older segment is left in which a deleted row would have to be hidden
            merged = (row for row in merged if row[1] != _DELETED)
        segment = _RowSegment.write(self._store, key_of(self.segment_keys, tail), merged)
        self._segments, self._tail = self._segments[:kept] + ([segment] if segment else []), {}

    def _tail_between(self, low: str, high: str) -> list[tuple[str, V | None]]:
        return sorted(row for row in self._tail.items() if low <= row[0] < high)

    def _scan(self, low: str, high: str) -> Iterator[tuple[str, Any]]:
        """Each name in [low, high) with its row, not yet decoded."""
        layers = [self._tail_between(low, high), *(one.between(low, high) for one in reversed(self._segments))]
        return (row for row in _merge(layers) if row[1] not in (None, _DELETED))

    def _find(self, name: str) -> V | str | None:
        if name in self._tail:
            return self._tail[name]
        return next(filter(None, (segment.get(name) for segment in reversed(self._segments))), None)

    def _decode(self, row: Any) -> Any:
        """A string is JSON from a segment, since no table has strings for rows."""
        if not isinstance(row, str):
            return row
        with blaming(self._store, "be read, a row is damaged", ValueError):
            return None if row == _DELETED else msgspec.convert(json.loads(row), self._row_type)


class _RowSegment:
    """A zarr array of (name, row) pairs as JSON. Its index has the first name of each chunk, so a look-up reads one."""

    def __init__(self, store: Folder, entry: _SegmentEntry) -> None:
        self.entry, self._array = entry, _segment_array(store, entry.key, entry.rows)
        self._recent, self._kept = dict[int, dict[str, str]](), dict[int, dict[str, str]]()
        self._reads = Counter[int]()

    @classmethod
    def write(cls, store: Folder, key: str, rows: Iterator[tuple[str, str]]) -> "_RowSegment | None":
        """Write sorted rows, a shard at a time. Return None if there are none."""
        index, count, last = list[str](), 0, ""
        while shard := list(islice(rows, CHUNK_ROWS * _CHUNKS_PER_SHARD)):
            # Names are JSON too, since a file's name need not be UTF-8.
            text = np.array([(json.dumps(name), row) for name, row in shard], np.dtypes.StringDType())
            _segment_array(store, key, count + len(shard)).write_rows(count, text)
            index += [name for name, _ in shard[::CHUNK_ROWS]]
            count, last = count + len(shard), shard[-1][0]
        if not count:
            return None
        write_groups(store / ROWS / key)
        _segment_array(store, key, count, first_names=index).write_metadata()
        return cls(store, _SegmentEntry(key, count, index[0], last, key_of(index)))

    def overlaps(self, low: str, high: str) -> bool:
        return low <= self.entry.last and self.entry.first < high

    def get(self, name: str) -> str | None:
        if not self.entry.first <= name <= self.entry.last:
            return None
        return self._chunk(bisect_right(self._index, name) - 1).get(name)

    def between(self, low: str, high: str) -> Iterator[tuple[str, str]]:
        if self.overlaps(low, high):
            for number in range(max(0, bisect_right(self._index, low) - 1), bisect_left(self._index, high)):
                yield from (row for row in self._chunk(number).items() if low <= row[0] < high)

    def copy_to(self, store: Folder) -> "_RowSegment":
        copied = _RowSegment(store, self.entry)
        source, target = self._array.folder, copied._array.folder
        if not target.exists(METADATA):
            write_groups(target.parent)
            chunks = [name for name in children(source) if not name.endswith(PARTIAL)]
            for name in [*chunks, METADATA]:  # the metadata marks the copy as complete
                target.write(name, source.read(name))
        return copied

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
        if (chunk := self._recent.get(number) or self._kept.get(number)) is None:
            names, rows = self._array[number * CHUNK_ROWS : (number + 1) * CHUNK_ROWS].T.tolist()
            if self.entry.schema:
                from dask_sbc.store import migrate  # it imports the schemas, which import this module

                rows = migrate.upgrade_rows(self.entry.schema, rows, self._array.folder)
            chunk = dict(zip(json.loads(f"[{','.join(names)}]"), rows, strict=True))
            self._recent = dict([*self._recent.items(), (number, chunk)][-_CACHED_CHUNKS:])
            self._reads[number] += 1
            if self._reads[number] >= _MOST_READS:
                self._kept[number] = chunk
        return chunk


def tables_of(manifest: object) -> list[Rows[Any]]:
    """The fields of a manifest that are `Rows`."""
    return [value for value in msgspec.structs.astuple(manifest) if isinstance(value, Rows)]  # type: ignore[arg-type]


def _segment_array(store: Folder, key: str, rows: int, **attributes: object) -> StoredArray:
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


def _merge(layers: Iterable[Iterable[tuple[str, Any]]]) -> Iterator[tuple[str, Any]]:
    """Merge sorted layers. Of the rows of one name, the first layer's wins."""
    return (next(alike) for _, alike in groupby(heapq.merge(*layers, key=itemgetter(0)), itemgetter(0)))


def _tier(rows: int) -> int:
    return int(math.log(max(1, rows / TAIL_ROWS), _MERGED_AT_ONCE))


def _tag(row: object) -> Tag:
    return getattr(row, "tag", ())
