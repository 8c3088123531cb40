"""What one state of a reference holds: its settings, its items, and where their cells lie."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, ClassVar, cast

import msgspec
import numpy as np

from dask_sbc.store.layout import Grid, Member, ObservationRecord, Placed, ShardEntry, ShardRecord
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Item, Key, Settings
from dask_sbc.store.rows import Rows


class Contents(msgspec.Struct, frozen=True):
    """One state of a reference. It is stored under its own key as well, so that a reader never sees it change.

    Items are numbered as they were added, and are read as they are asked for. `numbers` gives the number of each name,
    and `digests` the first number and the count of the items of each content. `pretrained` is the key of the state
    that holds the same items as a pretrained network describes them.
    """

    KIND: ClassVar[str] = "reference state"
    FORMAT_VERSION: ClassVar[int] = 3

    settings: Settings
    model: Key
    shards: list[ShardEntry] = []
    members: Rows[Member] = msgspec.field(default_factory=Rows)
    numbers: Rows[int] = msgspec.field(default_factory=Rows)
    digests: Rows[tuple[int, int]] = msgspec.field(default_factory=Rows)
    pretrained: Key | None = None

    def extended(
        self, items: Sequence[Item], shards: Sequence[ShardRecord], observations: Sequence[ObservationRecord] = ()
    ) -> "Contents":
        """With further items, whose segments `shards` hold. The first of those may have taken in our last ones."""
        first, end, segments = len(self.members), self.shards[-1].stop if self.shards else 0, defaultdict(list)
        for segment in (segment for shard in shards for segment in shard.segments):
            segments[segment.item].append(segment)
        start = end - sum(segment.cells for segment in shards[0].segments if segment.item < first)
        entries = [entry for entry in self.shards if entry.stop <= start]
        for shard in shards:
            entries.append(shard.entry(entries[-1].stop if entries else 0))

        members, numbers, digests = self.members.copy(), self.numbers.copy(), self.digests.copy()
        for number, item in enumerate(items, first):
            observation = observations[number - first] if observations else None
            members[_row_name(number)] = Member(item, end, segments[number], observation)
            end += sum(segment.cells for segment in segments[number])
        # In a table's own order, so that each of its chunks is read once.
        numbers.update(sorted((item.name, number) for number, item in enumerate(items, first)))
        for digest, number in sorted((item.digest, number) for number, item in enumerate(items, first)):
            earliest, count = digests.get(digest, (number, 0))
            digests[digest] = earliest, count + 1
        return msgspec.structs.replace(self, shards=entries, members=members, numbers=numbers, digests=digests)

    def new_key(self) -> str:
        """The key under which to store a new state. One that is stored keeps its key, whatever this would give."""
        return key_of(self.settings, self.model, [shard.key for shard in self.shards])

    @property
    def items(self) -> Sequence[Item]:
        return _Items(self)

    def member(self, number: int) -> Member:
        return self.members[_row_name(number)]

    def names(self) -> list[str]:
        """Those of the items in their order, for far less than reading the items costs."""
        return [name for name, _ in sorted(self.numbers.items(), key=lambda row: row[1])]

    def named(self, names: Iterable[str]) -> dict[str, Item]:
        """The items of those of these names that are held."""
        items = (self.items[number] for number in sorted(self.numbers.among(names).values()))
        return {item.name: item for item in items}

    def placed(self, numbers: Iterable[int] | None = None) -> Iterator[Placed]:
        """The segments of these items, or of all."""
        for member in self.members.values() if numbers is None else map(self.member, numbers):
            position = member.start
            for segment in member.segments:
                shard = bisect_right(self.shards, position, key=attrgetter("stop"))
                yield Placed(segment, self.shards[shard].key, position - (self.shards[shard - 1].stop if shard else 0))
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
