"""Where the cells of a reference's items lie. Segments follow each other item by item, and shards cut up that run."""

import math
from typing import Annotated, NamedTuple

import msgspec

from dask_sbc.store.records import Count, Frames, Item, Key, Positive

Position = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
"""A number of cells from the start of the first shard. Merging shards changes none."""
Grid = tuple[int, int, int]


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


Segments = Annotated[list[SegmentRecord], msgspec.Meta(min_length=1)]


class ShardEntry(NamedTuple):
    """A shard that ends at `stop`, with its first and last item, and the first and last time step of those."""

    key: Key
    stop: Position
    items: tuple[Count, Count]
    steps: tuple[Count, Count]


class ShardRecord(msgspec.Struct, frozen=True):
    key: Key
    segments: Segments

    def entry(self, start: int) -> ShardEntry:
        first, last = self.segments[0], self.segments[-1]
        stop = start + sum(segment.cells for segment in self.segments)
        return ShardEntry(self.key, stop, (first.item, last.item), (first.start, last.stop - 1))


class ObservationRecord(NamedTuple):
    """Where an item's observation is stored, and the item's length in working frames and its cuts."""

    key: Key
    frames: Frames
    cuts: tuple[Count, ...] = ()


class Member(msgspec.Struct, frozen=True, omit_defaults=True):
    """An item as a reference holds it. Its segments lie end to end from `start`."""

    item: Item
    start: Position
    segments: Segments
    observation: ObservationRecord | None = None

    @property
    def grid(self) -> Grid:
        """Its (t, y, x) cells."""
        return self.segments[-1].stop, *self.segments[-1].shape[1:]

    tag = grid


class Placed(NamedTuple):
    """A segment, with its shard's key and its first row there."""

    segment: SegmentRecord
    shard: str
    offset: int

    def rows(self, start: int, stop: int) -> slice:
        """The rows of the shard that hold these time steps of the item."""
        area = math.prod(self.segment.shape[1:])
        return slice(*(self.offset + (step - self.segment.start) * area for step in (start, stop)))
