"""A shard: some segments of the reference, with the k-d tree over their cells."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_sbc.composition.index import KEY_BYTES, KeyIndex, KeyModel, build_index, squared_distance
from dask_sbc.composition.model import NullModel
from dask_sbc.jit import kernel

SEGMENT = np.dtype(
    [(name, np.int64) for name in ("item", "pose", "start", "depth", "height", "width", "offset", "slot")]
)
"""A row for each `Segment` of a shard: its first time step in its item, its shape, and its first row in the shard.

`pose` is twice its rotation in degrees, plus 1 if it is mirrored. `slot` is the shard's position among those of one
search.
"""
_UNCHANGED_DISTANCE = 12.0
"""The mean squared difference per dimension up to which a cell is not indexed again."""
_MAX_CHANGES = 600_000
"""Where the whole picture moves, a large shard indexes only every nth cell. Neighbours share most of their keys."""


class Segment(NamedTuple):
    """Cells (t, y, x, dimensions) of one reference item from time step `start` on, rotated by `turn` degrees."""

    item: int
    mirrored: bool
    start: int
    cells: np.ndarray
    turn: int = 0


def split_pose(pose: Any) -> tuple[Any, Any]:
    """Split a SEGMENT's pose, or an array of them, into (is mirrored, rotation in degrees)."""
    return pose % 2 == 1, pose // 2


class Shard(NamedTuple):
    """A SEGMENT table, its cells' descriptors (n, dimensions) and null-model components (n,), and their index."""

    segments: np.ndarray
    cells: np.ndarray
    components: np.ndarray
    tree: KeyIndex

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.segments, self.cells, self.components, *self.tree))

    def volumes(self) -> list[Segment]:
        """The segments, as views of the shard's cells."""
        volumes = []
        for item, pose, start, *shape, offset, _ in self.segments.tolist():
            (mirrored, turn), cells = split_pose(pose), self.cells[offset : offset + math.prod(shape)]
            volumes.append(Segment(item, mirrored, start, cells.reshape(*shape, -1), turn))
        return volumes

    def rows_of(self, entries: np.ndarray) -> np.ndarray:
        """The row in `cells` of each index entry (segment, t, y, x)."""
        segments, (t, y, x) = self.segments[entries[:, 0]], entries[:, 1:].T
        return segments["offset"] + (t * segments["height"] + y) * segments["width"] + x


def cell_bytes(dimensions: int) -> int:
    """The most bytes that a cell adds to a shard: its descriptor, component, key and entry."""
    return dimensions + 1 + KEY_BYTES + 8


def build_shard(segments: Sequence[Segment], null: NullModel | None, key_model: KeyModel) -> Shard:
    """Concatenate segments and index their `changed_cells`. Without a null model, every cell has component 0."""
    changed = [changed_cells(segment.cells) for segment in segments]
    step = max(1, math.ceil(sum(chosen[1:].sum() for chosen in changed) / _MAX_CHANGES))
    components = [
        np.zeros(one.cells.shape[:3], np.uint8) if null is None else null.evaluate(one.cells)[1] for one in segments
    ]
    return index_segments(segments, components, [np.argwhere(chosen)[::step] for chosen in changed], key_model)


def index_segments(
    segments: Sequence[Segment], components: Sequence[np.ndarray], keyed: Sequence[np.ndarray], key_model: KeyModel
) -> Shard:
    """Make a shard. Each segment has its cells' null-model `components`, and the places (n, 3) that are `keyed`."""
    table = np.zeros(len(segments), SEGMENT)
    keys, entries, offset = [], [], 0
    for number, (item, mirrored, start, cells, turn) in enumerate(segments):
        table[number] = (item, 2 * turn + mirrored, start, *cells.shape[:3], offset, 0)
        offset += cells[..., 0].size
        places = keyed[number].astype(np.int32)
        keys.append(key_model.keys(cells, places))
        entries.append(np.insert(places, 0, number, axis=1))
    rows = np.concatenate([segment.cells.reshape(-1, segment.cells.shape[-1]) for segment in segments])
    tree = build_index(np.concatenate(keys), np.concatenate(entries))
    return Shard(table, rows, np.concatenate(components, axis=None), tree)


def changed_cells(cells: np.ndarray) -> np.ndarray:
    """A mask (t, y, x) of the cells that get a key: those that differ from the last such cell at their (y, x)."""
    chosen = np.ones(cells.shape[:3], np.bool_)
    rows = np.ascontiguousarray(cells).reshape(-1, cells.shape[-1])
    _drop_unchanged(rows, int(_UNCHANGED_DISTANCE * rows.shape[1]), chosen.reshape(len(cells), -1))
    return chosen


@kernel
def _drop_unchanged(rows: np.ndarray, tolerance: int, chosen: np.ndarray) -> None:
    depth, area = chosen.shape
    last_indexed = np.arange(area)
    for t in range(1, depth):
        for place in range(area):
            if squared_distance(rows, t * area + place, rows, last_indexed[place]) > tolerance:
                last_indexed[place] = t * area + place
            else:
                chosen[t, place] = False
