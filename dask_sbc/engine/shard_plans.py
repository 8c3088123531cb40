"""Which time steps of which items go into each shard of a reference."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dask_sbc.batching import batched_by_weight
from dask_sbc.composition.shard import cell_bytes
from dask_sbc.config import setting
from dask_sbc.engine.grid import CellGrid, Chunk
from dask_sbc.store.layout import SegmentRecord, ShardRecord
from dask_sbc.store.manifest import key_of

_SEGMENT_STEPS = 256
_MAX_SEGMENTS = 4096  # index entries are uint16, and every search copies the table
_ABSORBS = 4  # times its own size: few shards are then left part full, and no cell is indexed again often


class ShardPlan(NamedTuple):
    """`absorbed` are the keys of earlier shards, whose cells come before those of the chunks."""

    record: ShardRecord
    chunks: list[Chunk]
    absorbed: Sequence[str] = ()

    @property
    def new_cells(self) -> int:
        return sum(math.prod(chunk.shape) for chunk in self.chunks)


def shard_capacity(grid: CellGrid) -> int:
    """The cells of a full shard."""
    return int(setting("shard-bytes") // cell_bytes(grid.descriptor.dimensions))


def identity(grid: CellGrid) -> tuple[object, ...]:
    """All that decides an item's cells, beside the model."""
    source = grid.probed.source
    return source.name, source.revision, source.hints, grid.probed.digest


def plan_shards(grids: Sequence[CellGrid], first_item: int, model: str, capacity: int) -> Iterator[ShardPlan]:
    def segments() -> Iterator[SegmentRecord]:
        for number, grid in enumerate(grids, first_item):
            steps, *frame = grid.shape
            count = math.ceil(steps / max(1, min(_SEGMENT_STEPS, capacity // math.prod(frame))))
            for part in range(count):
                start, stop = steps * part // count, steps * (part + 1) // count
                for mirrored, turn in grid.settings.poses:
                    yield SegmentRecord(number, mirrored, start, (stop - start, frame[0], frame[1]), turn)

    for batch in batched_by_weight(segments(), lambda segment: _weight([segment], capacity), capacity):
        owners = [grids[segment.item - first_item] for segment in batch]
        record = ShardRecord(key_of(model, batch, [identity(grid) for grid in owners]), batch)
        yield ShardPlan(
            record, [o.chunk(s.start, s.stop, s.mirrored, s.turn) for o, s in zip(owners, batch, strict=True)]
        )


def absorbing(plan: ShardPlan, latest_first: Iterable[ShardRecord], capacity: int) -> ShardPlan:
    """Take in the last shards while they are small. A block uses few shards, so many small ones would go unused."""
    for last in latest_first:
        ours, theirs = _weight(plan.record.segments, capacity), _weight(last.segments, capacity)
        if theirs > _ABSORBS * ours or ours + theirs > capacity:
            break
        record = ShardRecord(key_of(last.key, plan.record.key), last.segments + plan.record.segments)
        plan = ShardPlan(record, plan.chunks, [last.key, *plan.absorbed])
    return plan


def _weight(segments: Sequence[SegmentRecord], capacity: int) -> float:
    return sum(max(segment.cells, capacity / _MAX_SEGMENTS) for segment in segments)
