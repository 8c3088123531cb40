"""A table of rows by name, in which reading or changing one costs about the same at any size.

The latest changes, the *tail*, are part of the manifest. When they are many they become a segment, and segments of one
size are merged. A newer row hides an older one of its name. Format 1 is a table that is all tail.
"""

import heapq
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from copy import copy
from itertools import groupby
from operator import itemgetter
from typing import Any, Generic, TypeVar

import msgspec

from dask_sbc.errors import blaming
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Positive
from dask_sbc.store.segments import RawRow, Segment, SegmentEntry, write_segment

V = TypeVar("V")
Tag = tuple[str | bool | int | float | None, ...]
TAIL_ROWS, _MERGED_AT_ONCE = 256, 4
_REMOVED = "null"


class _Stored(msgspec.Struct, Generic[V], array_like=True):
    tail: dict[str, V | None]
    segments: list[SegmentEntry]
    tally: list[tuple[Tag, Positive]]


class Rows(MutableMapping[str, V]):
    """It iterates in the order of names. To change a row, assign it again.

    `tally` counts the rows by their attribute `tag`, if they have one, which answers many questions without a read.
    """

    def __init__(self) -> None:
        self._tail: dict[str, V | None] = {}
        self._segments: list[Segment] = []
        self._row_type: Any = None
        self._store = Folder("")
        self.tally: Counter[Tag] = Counter()

    @classmethod
    def from_stored(cls, store: Folder, row_type: Any, stored: object) -> "Rows[V]":
        rows = cls()
        rows._store, rows._row_type = store, row_type
        if isinstance(stored, list):
            whole = msgspec.convert(stored, _Stored[row_type])
            rows._tail, rows.tally = whole.tail, Counter(dict(whole.tally))
            rows._segments = [Segment(store, entry) for entry in whole.segments]
        else:
            rows._tail = msgspec.convert(stored, dict[str, row_type])
            rows.tally = Counter(map(_tag, rows._tail.values()))
        return rows

    def to_stored(self) -> object:
        if not self._segments:
            return self._tail
        return _Stored(self._tail, [one.entry for one in self._segments], sorted(self.tally.items(), key=repr))

    def copy(self) -> "Rows[V]":
        rows = copy(self)
        rows._tail, rows.tally = self._tail.copy(), self.tally.copy()
        return rows

    def saved_in(self, store: Folder) -> "Rows[V]":
        """A copy that a manifest in this store can name. Segments that the store lacks are written to it."""
        rows = self.copy()
        rows._store, rows._segments = store, [segment.copied_to(store) for segment in self._segments]
        rows.flush()
        return rows

    @property
    def segment_keys(self) -> list[str]:
        return [segment.entry.key for segment in self._segments]

    def __getitem__(self, name: str) -> V:
        row = self._tail[name] if name in self._tail else self._decoded(self._stored_row(name))
        if row is None:
            raise KeyError(name)
        return row

    def __contains__(self, name: object) -> bool:
        if name in self._tail:
            return self._tail[str(name)] is not None
        return isinstance(name, str) and self._stored_row(name) != _REMOVED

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
            self._tail[name] = None
        else:
            del self._tail[name]

    def __len__(self) -> int:
        return self.tally.total()

    def __iter__(self) -> Iterator[str]:
        return self.names_between("", None)

    def items(self) -> Iterator[tuple[str, V]]:  # type: ignore[override]
        """Unlike a dict's, these can be gone through only once."""
        return ((name, self._decoded(row)) for name, row in self._present("", None))

    def values(self) -> Iterator[V]:  # type: ignore[override]
        return (row for _, row in self.items())

    def among(self, names: Iterable[str]) -> dict[str, V]:
        """The rows of those of these names that there are. Each chunk is read once."""
        return {name: row for name in sorted(set(names)) if (row := self.get(name)) is not None}

    def names_between(self, low: str, high: str | None) -> Iterator[str]:
        """From `low` on, and before `high`."""
        return (name for name, _ in self._present(low, high))

    def having(self, wanted: Callable[[Tag], bool]) -> Iterator[V]:
        """The rows whose tags are wanted. The newest are read first, and no more once all are found."""
        left, seen = sum(count for tag, count in self.tally.items() if wanted(tag)), set()
        for layer in [list(self._tail.items()), *(segment.between("", None) for segment in reversed(self._segments))]:
            for name, row in layer if left else ():
                if name not in seen and (row := self._decoded(row)) is not None and wanted(_tag(row)):
                    yield row
                    if not (left := left - 1):
                        return
                seen.add(name)

    def signature(self, low: str, high: str | None) -> list[object]:
        """Values that change whenever a row from `low` to before `high` does. No segment is read for them."""
        return [[one.entry.key for one in self._segments if one.overlaps(low, high)], self._tail_between(low, high)]

    def flush(self) -> None:
        """Write a long tail as a segment. It takes effect with the next manifest, so a kill loses nothing."""
        if len(self._tail) <= TAIL_ROWS:
            return
        kept, count = len(self._segments), len(self._tail)
        while True:
            first = kept
            while first and _tier(self._segments[first - 1].entry.rows) <= _tier(count):
                first -= 1
            if kept - first < _MERGED_AT_ONCE - 1:
                break
            kept, count = first, count + sum(segment.entry.rows for segment in self._segments[first:kept])
        tail = [(name, json.dumps(msgspec.to_builtins(row))) for name, row in self._tail_between("", None)]
        merged: Iterable[RawRow] = _newest([tail, *(one.between("", None) for one in reversed(self._segments[kept:]))])
        if not kept:  # nothing older is left for a removal to hide
            merged = (row for row in merged if row[1] != _REMOVED)
        entry = write_segment(self._store, key_of(self.segment_keys, tail), merged)
        self._segments, self._tail = self._segments[:kept] + ([Segment(self._store, entry)] if entry else []), {}

    def _tail_between(self, low: str, high: str | None) -> list[tuple[str, V | None]]:
        return sorted(row for row in self._tail.items() if low <= row[0] and (high is None or row[0] < high))

    def _present(self, low: str, high: str | None) -> Iterator[tuple[str, Any]]:
        """Each name with its row, which is still JSON if it comes from a segment."""
        tail = [(name, _REMOVED if row is None else row) for name, row in self._tail_between(low, high)]
        layers = [tail, *(segment.between(low, high) for segment in reversed(self._segments))]
        return (row for row in _newest(layers) if row[1] != _REMOVED)

    def _stored_row(self, name: str) -> str:
        return next(filter(None, (segment.get(name) for segment in reversed(self._segments))), _REMOVED)

    def _decoded(self, row: Any) -> Any:
        """No row is plain text, so text is JSON from a segment."""
        if not isinstance(row, str):
            return row
        with blaming(self._store, "be read, a row is damaged", ValueError):
            return None if row == _REMOVED else msgspec.convert(json.loads(row), self._row_type)


def tables_of(manifest: object) -> list[Rows[Any]]:
    return [value for value in msgspec.structs.astuple(manifest) if isinstance(value, Rows)]  # type: ignore[arg-type]


def _newest(layers: Iterable[Iterable[tuple[str, Any]]]) -> Iterator[tuple[str, Any]]:
    """Merge sorted layers. Of the rows of one name, the first layer's wins."""
    return (next(alike) for _, alike in groupby(heapq.merge(*layers, key=itemgetter(0)), itemgetter(0)))


def _tier(rows: int) -> int:
    return int(math.log(max(1, rows / TAIL_ROWS), _MERGED_AT_ONCE))


def _tag(row: object) -> Tag:
    return getattr(row, "tag", ())
