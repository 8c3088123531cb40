"""One state of a reference: its settings, its items, and where their cells lie. Results hold a copy of it.

The cells of all segments form one sequence, item after item, and each shard holds a consecutive range of it.
"""

import dataclasses
import math
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Annotated, Any, ClassVar, NamedTuple, cast

import msgspec
import numpy as np
from msgspec.structs import replace

from dask_sbc.errors import SbcError, attempt
from dask_sbc.media.source import Source, revision_of
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import name_without_suffix
from dask_sbc.store.manifest import key_of, read_manifest, write_manifest
from dask_sbc.store.records import Count, Frames, Item, Key, Positive, Settings
from dask_sbc.store.rows import Rows

Position = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
"""A number of cells from the start of the first shard. Merging shards changes none."""
Grid = tuple[int, int, int]
_DIGEST = re.compile(r" \([0-9a-f]{8}\)\Z")
_LATEST = 16
"""A video may have grown from so many last items of its name, or of any name, since closing may rename a file."""


class SegmentRecord(NamedTuple):
    """A segment: cells of the given shape from time step `start` of item number `item`.

    The item is turned counter-clockwise by `turn` degrees, and then perhaps mirrored.
    """

    item: Count
    mirrored: bool
    start: Count
    shape: tuple[Frames, Positive, Positive]
    turn: int = 0

    @property
    def is_plain(self) -> bool:
        return not (self.mirrored or self.turn)

    @property
    def stop(self) -> int:
        return self.start + self.shape[0]

    @property
    def cells(self) -> int:
        return math.prod(self.shape)


class ShardEntry(NamedTuple):
    """A shard that ends at `stop`, with its first and last item, and the first and last time step of those."""

    key: Key
    stop: Position
    items: tuple[Count, Count]
    steps: tuple[Count, Count]


class ShardRecord(msgspec.Struct, frozen=True):
    key: Key
    segments: Annotated[list[SegmentRecord], msgspec.Meta(min_length=1)]

    def entry(self, start: int) -> ShardEntry:
        first, last = self.segments[0], self.segments[-1]
        stop = start + sum(segment.cells for segment in self.segments)
        return ShardEntry(self.key, stop, (first.item, last.item), (first.start, last.stop - 1))


class ObservationRecord(NamedTuple):
    """Where a reference of format 2 holds an item's observation, its length in working frames, and its cuts."""

    key: Key
    frames: Frames
    cuts: tuple[Count, ...] = ()


class IndexedItem(msgspec.Struct, frozen=True, omit_defaults=True):
    """An item of a reference. Its segments are consecutive, from the position `start`.

    `shape` is stored only if the segments stop before the item ends, so that they do not give its `grid`.
    `day` is that of its fold, if it came from --learn.
    """

    item: Item
    start: Position
    segments: list[SegmentRecord]
    observation: ObservationRecord | None = None
    shape: tuple[Frames, Positive, Positive] | None = None
    day: Count = 0

    def __post_init__(self) -> None:
        if not (self.segments or self.shape):
            raise ValueError("an item has no cells")

    @property
    def grid(self) -> Grid:
        """Its (t, y, x) cells."""
        return self.shape or (self.segments[-1].stop, *self.segments[-1].shape[1:])

    tag = grid


class PlacedSegment(NamedTuple):
    """A segment, with its shard's key and its first row there."""

    segment: SegmentRecord
    shard: str
    offset: int

    def rows(self, start: int, stop: int) -> slice:
        """The rows of the shard that hold these time steps of the item."""
        area = math.prod(self.segment.shape[1:])
        return slice(*(self.offset + (step - self.segment.start) * area for step in (start, stop)))


class Contents(msgspec.Struct, frozen=True, dict=True):
    """One state of a reference. It is stored under its own key, where only its items' places ever change.

    Items are numbered as they were added, and are read as they are asked for. `numbers` gives the number of each name,
    and `digests` the first number and the count of the items of each content. `pretrained` is the key of the state
    that holds the same items as a pretrained network describes them. `channels` is the key of a camera's channels.
    Unless it `is_whole`, the shards hold only part of the footage.
    """

    KIND: ClassVar[str] = "reference state"
    FORMAT_VERSION: ClassVar[int] = 4

    settings: Settings
    model: Key
    shards: list[ShardEntry] = []
    members: Rows[IndexedItem] = msgspec.field(default_factory=Rows)
    numbers: Rows[int] = msgspec.field(default_factory=Rows)
    digests: Rows[tuple[int, int]] = msgspec.field(default_factory=Rows)
    pretrained: Key | None = None
    channels: Key | None = None
    is_whole: bool = True

    def extended(
        self, shaped: Sequence[tuple[Item, Grid | None]], shards: Sequence[ShardRecord], days: Sequence[int] = ()
    ) -> "Contents":
        """A state with further items and their grids. The first new shard replaces those that were merged into it."""
        first, end, items = len(self.members), self.cells, [item for item, _ in shaped]
        segments = defaultdict(list)
        for segment in (segment for shard in shards for segment in shard.segments):
            segments[segment.item].append(segment)
        start = end - sum(segment.cells for shard in shards[:1] for segment in shard.segments if segment.item < first)
        entries = [entry for entry in self.shards if entry.stop <= start]
        for shard in shards:
            entries.append(shard.entry(entries[-1].stop if entries else 0))

        members, numbers, digests = self.members.copy(), self.numbers.copy(), self.digests.copy()
        for number, (item, grid) in enumerate(shaped, first):
            own = segments[number]
            reaches_end = own and grid and own[-1].stop == grid[0]
            day = days[number - first] if days else 0
            members[_row_name(number)] = IndexedItem(item, end, own, shape=None if reaches_end else grid, day=day)
            end += sum(segment.cells for segment in own)
        # Sorted by key, so that each chunk of a table is read once.
        numbers.update(sorted((item.name, number) for number, item in enumerate(items, first)))
        for digest, number in sorted((item.digest, number) for number, item in enumerate(items, first)):
            earliest, count = digests.get(digest, (number, 0))
            digests[digest] = earliest, count + 1
        return replace(self, shards=entries, members=members, numbers=numbers, digests=digests)

    def relocated(self, sources: Iterable[Source]) -> "Contents":
        """The same state, where the items of these names lie at these sources. They keep their hints."""
        members = self.members.copy()
        for source in sources:
            member = members[row := _row_name(self.numbers[source.name])]
            item = replace(member.item, source=dataclasses.replace(source, hints=member.item.source.hints))
            members[row] = replace(member, item=item)
        return replace(self, members=members)

    def number_of(self, item: Item) -> int | None:
        """That of an item with this content. The name is tried first, since each digest lies in another chunk."""
        if (number := self.numbers.get(item.name)) is not None and self.items[number].digest == item.digest:
            return number
        return next((number for number, _ in self.digests.among(item.digests).values()), None)

    def starts_of(self, source: Source) -> list[int]:
        """The numbers of the items that are this video as it was before it grew."""
        name = _DIGEST.sub("", source.name)
        named = sorted(number for _, number in self.numbers.between(name, f"{name} )"))[-_LATEST:]
        return [number for number in sorted({*named, *self._changed}) if self.items[number].is_start_of(source)]

    def with_free_name(self, source: Source, digest: str) -> Source:
        """If its name is taken, the digest is added to it. Recorders reuse their names, and files grow."""
        name = f"{source.name} ({digest[:8]})"
        return dataclasses.replace(source, name=name) if source.name in self.numbers else source

    @cached_property
    def _changed(self) -> list[int]:
        """The last videos whose files have gone or changed."""
        latest = ((number, self.items[number]) for number in range(len(self.items))[-_LATEST:])
        return [n for n, item in latest if item.tail and attempt(revision_of, item.source.url) != item.source.revision]

    def twins(self, number: int) -> tuple[int, ...]:
        """The other items with this one's content, or with a name that differs only in its suffix."""
        item = self.member(number).item
        stem = name_without_suffix(item.source)
        found = {other for _, other in self.numbers.between(f"{stem}.", f"{stem}/")} if stem != item.name else set()
        found = {other for other in found if name_without_suffix(self.items[other].source) == stem}
        if self.digests[item.digest][1] > 1:
            found.update(self._by_digest[item.digest])
        return tuple(sorted(found - {number}))

    @cached_property
    def _by_digest(self) -> dict[str, list[int]]:
        numbers = defaultdict(list)
        for number, item in enumerate(self.items):
            numbers[item.digest].append(number)
        return numbers

    def indexed_on(self, days: Iterable[int]) -> tuple[int, ...]:
        """The items that were learned for these days, and have cells in the shards."""
        return tuple(number for day in days for number in self._indexed_by_day.get(day, ()))

    @cached_property
    def _indexed_by_day(self) -> dict[int, list[int]]:
        numbers = defaultdict[int, list[int]](list)
        for number, member in enumerate(self.members.values()):
            if member.segments:
                numbers[member.day].append(number)
        return numbers

    def new_key(self) -> str:
        """The key for a new state. A stored state is known by the key that it has, and is never hashed again."""
        return key_of(self.settings, self.model, [shard.key for shard in self.shards], *filter(None, [self.channels]))

    @property
    def cells(self) -> int:
        """The number of cells in all shards."""
        return self.shards[-1].stop if self.shards else 0

    @property
    def items(self) -> Sequence[Item]:
        return _Items(self)

    def member(self, number: int) -> IndexedItem:
        return self.members[_row_name(number)]

    def names(self) -> list[str]:
        """The items' names in order. It is much faster than reading the items."""
        return [name for name, _ in sorted(self.numbers.items(), key=lambda row: row[1])]

    def named(self, names: Iterable[str]) -> dict[str, Item]:
        """Look items up by name. Unknown names are left out."""
        items = (self.items[number] for number in sorted(self.numbers.among(names).values()))
        return {item.name: item for item in items}

    def placed(self, numbers: Iterable[int] | None = None) -> Iterator[PlacedSegment]:
        """The segments of these items, or of all."""
        for member in self.members.values() if numbers is None else map(self.member, numbers):
            position = member.start
            for segment in member.segments:
                shard = bisect_right(self.shards, position, key=attrgetter("stop"))
                shard_start = self.shards[shard - 1].stop if shard else 0
                yield PlacedSegment(segment, self.shards[shard].key, position - shard_start)
                position += segment.cells

    def record_of(self, shard: ShardEntry) -> ShardRecord:
        placed = self.placed(range(shard.items[0], shard.items[1] + 1))
        return ShardRecord(shard.key, [one.segment for one in placed if one.shard == shard.key])

    @property
    def grids(self) -> Counter[Grid]:
        """How many items have each shape (t, y, x) in cells."""
        return cast(Counter[Grid], self.members.tally)

    @property
    def steps(self) -> int:
        """The time steps of all items."""
        return sum(grid[0] * count for grid, count in self.grids.items())

    def volumes(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct grids (n, 3), and how many items have each. An item counts once in each of its poses."""
        return np.array(list(self.grids)), np.array(list(self.grids.values())) * len(self.settings.poses)

    def shard_extents(self) -> np.ndarray:
        return np.array([(shard.items, shard.steps) for shard in self.shards])


class _Items(Sequence[Item]):
    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    def __len__(self) -> int:
        return len(self._contents.members)

    def __iter__(self) -> Iterator[Item]:
        return (member.item for member in self._contents.members.values())

    def __getitem__(self, number: Any) -> Any:
        chosen = range(len(self))[number]
        return [self[one] for one in chosen] if isinstance(chosen, range) else self._contents.member(chosen).item


def _row_name(number: int) -> str:
    return f"{number:010}"


class ReferenceState(NamedTuple):
    """All that a task needs to find one state of a reference."""

    folder: Folder
    key: str

    @property
    def _file(self) -> str:
        return f"states/{self.key}.json"

    def read(self) -> Contents:
        contents = read_manifest(self.folder, Contents, self._file)
        if not _adds_up(contents):
            raise SbcError(f"{self.folder}: is damaged: the shards of state {self.key} do not hold its items")
        return contents

    def write(self, contents: Contents) -> None:
        """Write the tables and then the state, so that a kill leaves no state without its tables."""
        tables = {name: getattr(contents, name).saved_in(self.folder) for name in ("members", "numbers", "digests")}
        write_manifest(self.folder, replace(contents, **tables), self._file)


def _adds_up(contents: Contents) -> bool:
    """Whether the counts agree, and the last item is where the shards end."""
    count, shards = len(contents.members), contents.shards
    if not (count and shards and len(contents.numbers) == count > shards[-1].items[1]):
        return False
    if (last := contents.members.get(_row_name(count - 1))) is None:
        return False
    is_placed = last.start + sum(segment.cells for segment in last.segments) == shards[-1].stop
    return is_placed and bool(contents.channels or last.observation) == contents.settings.is_observed
