"""What one state of a reference holds: its settings, its items, and where their cells lie."""

import math
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Annotated, ClassVar, NamedTuple

import msgspec
import numpy as np

from dask_sbc.errors import SbcError
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, read_manifest, write_manifest
from dask_sbc.store.records import Count, Frames, Item, Key, Positive, Settings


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


class ShardRecord(msgspec.Struct, frozen=True):
    key: Key
    segments: Annotated[list[SegmentRecord], msgspec.Meta(min_length=1)]

    @property
    def extent(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Its first and last item, and the first and last time step of those."""
        first, last = self.segments[0], self.segments[-1]
        return (first.item, last.item), (first.start, last.stop - 1)


class ObservationRecord(NamedTuple):
    """Where an item's observation is stored, and the item's length in working frames and its cuts."""

    key: Key
    frames: Frames
    cuts: tuple[Count, ...] = ()


class Placed(NamedTuple):
    """A segment, with its shard's key and its first row there."""

    segment: SegmentRecord
    shard: str
    offset: int

    def rows(self, start: int, stop: int) -> slice:
        """The rows of the shard that hold these time steps of the item."""
        area = math.prod(self.segment.shape[1:])
        return slice(*(self.offset + (step - self.segment.start) * area for step in (start, stop)))


class Contents(msgspec.Struct, frozen=True):
    """One state of a reference. It is stored under its own key as well, so that a reader never sees it change.

    `pretrained` is the key of the state that holds the same items as a pretrained network describes them.
    """

    KIND: ClassVar[str] = "reference state"
    FORMAT_VERSION: ClassVar[int] = 2

    settings: Settings
    model: Key
    items: list[Item]
    shards: list[ShardRecord]
    observations: list[ObservationRecord] = []
    pretrained: Key | None = None

    def new_key(self) -> str:
        """The key under which to store a new state. One that is stored keeps its key, whatever this would give."""
        return key_of(self.settings, self.model, [shard.key for shard in self.shards])

    def placed(self) -> Iterator[Placed]:
        for shard in self.shards:
            offsets = accumulate((math.prod(segment.shape) for segment in shard.segments), initial=0)
            yield from (Placed(s, shard.key, offset) for s, offset in zip(shard.segments, offsets, strict=False))

    def grids(self) -> dict[int, tuple[int, int, int]]:
        """The (t, y, x) cells of each item, by its number."""
        return {one.item: (one.stop, *one.shape[1:]) for shard in self.shards for one in shard.segments}

    def volume_shapes(self) -> np.ndarray:
        """The grid of every item, in each of its poses."""
        return np.repeat(list(self.grids().values()), len(self.settings.poses), axis=0)


class State(NamedTuple):
    """All that a task needs to find one state of a reference."""

    folder: Folder
    key: str

    def read(self) -> Contents:
        contents = read_manifest(self.folder, Contents, f"states/{self.key}.json")
        if not contents.items or contents.grids().keys() != set(range(len(contents.items))):
            raise SbcError(f"{self.folder}: is damaged: the shards of state {self.key} do not hold its items")
        if len(contents.observations) != len(contents.items) * contents.settings.is_observed:
            raise SbcError(f"{self.folder}: is damaged: state {self.key} lacks the observations of its items")
        return contents

    def write(self, contents: Contents) -> None:
        write_manifest(self.folder, contents, f"states/{self.key}.json")


def settings_by_state(folder: Folder, keys: Iterable[str]) -> dict[str, Settings]:
    return {key: State(folder, key).read().settings for key in set(keys)}
