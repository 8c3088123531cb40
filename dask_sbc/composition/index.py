"""Approximate nearest neighbours among *keys*, the PCA projections of cells' neighbourhoods, by a k-d tree.

The tree splits at the median, so flat footage cannot unbalance it.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dask_sbc.jit import inner, intrinsic, kernel

LANES = 16
"""Rows must be a multiple of this many bytes."""
_CACHE_LINE = 64


@intrinsic
def squared_distance(_: Any, left: Any, left_row: Any, right: Any, right_row: Any) -> Any:
    """Σ (left[left_row] − right[right_row])² for two C-ordered uint8 matrices of one width. For kernels only.

    Numba widens integer sums to 64 bits, which keeps LLVM from using its multiply-add instructions. These vectors name
    no instruction set, so the code is right on any processor.
    """
    if not all(m.dtype == types.uint8 and m.ndim == 2 and m.layout == "C" for m in (left, right)):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        packed, wide = ir.VectorType(ir.IntType(8), LANES), ir.VectorType(word, LANES)
        matrices = [context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 2)]
        width = builder.extract_value(matrices[0].shape, 1)
        rows = [
            builder.bitcast(builder.gep(matrix.data, [builder.mul(row, width)]), packed.as_pointer())
            for matrix, row in zip(matrices, arguments[1::2], strict=True)
        ]

        def add_pairs(vector: Any) -> Any:
            half = vector.type.count // 2
            even, odd = (ir.Constant(ir.VectorType(word, half), list(range(i, 2 * half, 2))) for i in (0, 1))
            return builder.add(
                builder.shuffle_vector(vector, vector, even), builder.shuffle_vector(vector, vector, odd)
            )

        def squares(group: Any) -> Any:
            a, b = (builder.zext(builder.load(builder.gep(row, [group]), align=1), wide) for row in rows)
            difference = builder.sub(a, b)
            return add_pairs(builder.mul(difference, difference))

        total = cgutils.alloca_once_value(builder, squares(width.type(0)))
        with cgutils.for_range(builder, builder.udiv(width, width.type(LANES)), start=width.type(1)) as loop:
            builder.store(builder.add(builder.load(total), squares(loop.index)), total)
        lanes = builder.load(total)
        reduce = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(word, [lanes.type]), f"llvm.vector.reduce.add.v{LANES // 2}i32"
        )
        return builder.call(reduce, [lanes])

    return types.int32(left, types.intp, right, types.intp), generate


@intrinsic
def prefetch_rows(_: Any, matrix: Any, first: Any, end: Any) -> Any:
    """Prefetch matrix[first:end], which is C-ordered, into the processor's cache. For kernels only."""
    if matrix.ndim != 2 or matrix.layout != "C":
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, word = context.make_array(matrix)(context, builder, arguments[0]), ir.IntType(32)
        start, stride = builder.bitcast(array.data, cgutils.voidptr_t), builder.extract_value(array.strides, 0)
        prefetch = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.VoidType(), [start.type, word, word, word]), "llvm.prefetch.p0"
        )
        low, high = (builder.mul(row, stride) for row in arguments[1:])
        with cgutils.for_range_slice(builder, low, high, stride.type(_CACHE_LINE)) as (offset, _):
            builder.call(prefetch, [builder.gep(start, [offset]), word(0), word(3), word(1)])  # read, keep, data

    return types.void(matrix, types.intp, types.intp), generate


KEY_BYTES = 32
_UNIT = 128  # the projection holds whole multiples of 1 / _UNIT
_KEY_BATCH = 2048


class KeyModel(NamedTuple):
    """Maps a cell to its key: the offsets `taps` (n, 3) of its neighbourhood, and a PCA of the descriptors there.

    The projection holds small whole numbers, so its float32 sums are exact in any order and on any BLAS.
    """

    taps: np.ndarray
    projection: np.ndarray
    centre: np.ndarray

    def keys(self, cells: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Keys (n, KEY_BYTES) of the cells at places (n, 3) in a volume (t, y, x, dimensions)."""
        keys = np.empty((len(places), KEY_BYTES), np.uint8)
        step = np.float32(1 / (_UNIT * np.sqrt(len(self.taps))))
        for start in range(0, len(places), _KEY_BATCH):
            projected = neighbourhoods(cells, places[start : start + _KEY_BATCH], self.taps) @ self.projection
            projected -= self.centre
            projected *= 2 * step
            projected += 128.5
            keys[start : start + _KEY_BATCH] = np.clip(projected, 0, 255, out=projected)
        return keys


def fit_key_model(sample: np.ndarray, taps: np.ndarray) -> KeyModel:
    """Fit the principal axes to `sample`, which is what `neighbourhoods` returns for these `taps`."""
    mean = sample.mean(axis=0, dtype=np.float64)
    centred = sample - mean
    _, axes = np.linalg.eigh(centred.T @ centred)
    projection = np.rint(axes[:, ::-1][:, :KEY_BYTES] * _UNIT)
    return KeyModel(taps, np.ascontiguousarray(projection, np.float32), np.rint(mean @ projection).astype(np.float32))


def neighbourhoods(cells: np.ndarray, places: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """The descriptors at the offsets `taps` from each place, as (n, taps · dimensions) float32. Edges repeat."""
    rows = np.empty((len(places), len(taps)), np.int64)
    _neighbour_rows(cells.shape[:3], np.ascontiguousarray(places, np.int32), taps, rows)
    return cells.reshape(-1, cells.shape[-1]).take(rows, axis=0).reshape(len(places), -1).astype(np.float32)


@kernel
def _neighbour_rows(shape: tuple[int, int, int], places: np.ndarray, taps: np.ndarray, rows: np.ndarray) -> None:
    for i in range(len(places)):
        for tap in range(len(taps)):
            row = 0
            for axis in range(3):
                row = row * shape[axis] + min(max(places[i, axis] + taps[tap, axis], 0), shape[axis] - 1)
            rows[i, tap] = row


LEAF_SIZE = 48
NOT_FOUND = np.iinfo(np.int32).max
_SPLIT_SAMPLE = 64
_FAR = 1 << 30
_FETCHED_AHEAD = 2


class KeyIndex(NamedTuple):
    """Keys (n, bytes) and their entries (n, 4) in tree order, and (axis, value) of each inner node.

    Node 1 is the root, node i has the children 2i and 2i + 1, and each node halves its range of rows.
    An entry is (segment, t, y, x).
    """

    keys: np.ndarray
    entries: np.ndarray
    splits: np.ndarray


class Neighbours(NamedTuple):
    """Each key's k nearest entries so far, nearest first: squared distances (n, k) and entries (n, k, 4)."""

    distances: np.ndarray
    entries: np.ndarray

    @classmethod
    def none(cls, count: int, k: int) -> "Neighbours":
        return cls(np.full((count, k), NOT_FOUND, np.int32), np.zeros((count, k, 4), np.int32))


def build_index(keys: np.ndarray, entries: np.ndarray, dtype: type = np.uint16) -> KeyIndex:
    """Build the tree over keys (n, bytes), each with its entry (n, 4), which is kept as `dtype`."""
    leaves = 1
    while leaves * LEAF_SIZE < len(keys):
        leaves *= 2
    order, splits = np.arange(len(keys), dtype=np.int32), np.zeros((leaves, 2), np.uint8)
    _partition(np.ascontiguousarray(keys), order, splits)
    return KeyIndex(keys.take(order, axis=0), entries.take(order, axis=0).astype(dtype), splits)


def nothing_forbidden(segments: int) -> np.ndarray:
    """The `forbidden` table of `look_up` that allows every shift."""
    return np.zeros((segments, 3, 2), np.int32)


@inner
def in_box(boxes: np.ndarray, number: int, t: int, y: int, x: int) -> bool:
    """Whether a cell or a shift lies in one of the `boxes`, which are (n, axis, (start, stop))."""
    return (
        boxes[number, 0, 0] <= t < boxes[number, 0, 1]
        and boxes[number, 1, 0] <= y < boxes[number, 1, 1]
        and boxes[number, 2, 0] <= x < boxes[number, 2, 1]
    )


@kernel
def look_up(
    index: KeyIndex,
    first_segment: int,
    keys: np.ndarray,
    places: np.ndarray,
    forbidden: np.ndarray,
    leaves: int,
    found: Neighbours,
) -> None:
    """Update the nearest neighbours in `found` by searching the `leaves` closest leaves for each key.

    `first_segment` is added to the entries' segments, so that several indexes can fill one result.
    An entry is skipped if the shift to it from the key's cell in `places` lies in its segment's box of `forbidden`.
    """
    # The leaves are all chosen first, so that each can be fetched from memory while those before it are compared.
    leaves = min(leaves, len(index.splits))
    rows = _promising_leaves(index, keys, leaves)
    distances, entries, last = found.distances, found.entries, found.distances.shape[1] - 1
    for visit in range(len(rows)):
        ahead = min(visit + _FETCHED_AHEAD, len(rows) - 1)
        prefetch_rows(index.keys, rows[ahead, 0], rows[ahead, 1])
        prefetch_rows(index.entries, rows[ahead, 0], rows[ahead, 1])
        i = visit // leaves
        worst = distances[i, last]
        for row in range(np.uint64(rows[visit, 0]), np.uint64(rows[visit, 1])):
            distance = squared_distance(keys, i, index.keys, row)
            if distance >= worst:
                continue
            segment = index.entries[row, 0] + first_segment
            t, y, x = np.int32(index.entries[row, 1]), np.int32(index.entries[row, 2]), np.int32(index.entries[row, 3])
            if in_box(forbidden, segment, t - places[i, 0], y - places[i, 1], x - places[i, 2]):
                continue
            rank = last
            while rank > 0 and distances[i, rank - 1] > distance:
                distances[i, rank] = distances[i, rank - 1]
                for column in range(4):
                    entries[i, rank, column] = entries[i, rank - 1, column]
                rank -= 1
            distances[i, rank] = distance
            worst = distances[i, last]
            entries[i, rank, 0], entries[i, rank, 1], entries[i, rank, 2], entries[i, rank, 3] = segment, t, y, x


@kernel
def _promising_leaves(index: KeyIndex, keys: np.ndarray, leaves: int) -> np.ndarray:
    """The (start, stop) rows of `leaves` leaves for each key in turn, in best-bin-first order."""
    splits, rows = index.splits, np.empty((len(keys) * leaves, 2), np.int32)
    bounds = np.empty(32 * leaves, np.int32)  # of the branches not yet taken
    branches = np.empty((len(bounds), 3), np.int32)  # node, first row, end row
    for i in range(len(keys)):
        waiting, bound, node, low, high = 0, 0, 1, 0, len(index.keys)
        for visit in range(i * leaves, (i + 1) * leaves):
            while node < len(splits):
                middle = (low + high) // 2
                margin = np.int64(keys[i, splits[node, 0]]) - np.int64(splits[node, 1])
                right = np.int64(margin > 0)
                bounds[waiting] = bound + margin * margin
                branches[waiting, 0] = 2 * node + 1 - right
                branches[waiting, 1] = low if right else middle
                branches[waiting, 2] = middle if right else high
                waiting += 1
                node, low, high = 2 * node + right, middle if right else low, high if right else middle
            rows[visit, 0], rows[visit, 1] = low, high
            if waiting == 0:
                break
            # With the bound and the index in one word, argmin is one vectorised minimum.
            least = np.int64(_FAR) << 32
            for branch in range(waiting):
                least = min(least, (np.int64(bounds[branch]) << 32) | branch)
            bound, best = least >> 32, least & 0xFFFFFFFF
            node, low, high = branches[best, 0], branches[best, 1], branches[best, 2]
            waiting -= 1
            bounds[best] = bounds[waiting]
            for column in range(3):
                branches[best, column] = branches[waiting, column]
    return rows


@kernel
def _partition(keys: np.ndarray, order: np.ndarray, splits: np.ndarray) -> None:
    """Fill `splits`, and permute `order` into tree order, by splitting each node at the median of its widest axis."""
    ranges = np.zeros((2 * len(splits), 2), np.int64)
    ranges[1, 1] = len(keys)
    values, moved = np.empty(len(keys), np.uint8), np.empty(len(keys), np.int32)
    starts = np.empty(257, np.int64)
    for node in range(1, len(splits)):
        low, high = ranges[node, 0], ranges[node, 1]
        middle = (low + high) // 2
        ranges[2 * node, 0], ranges[2 * node, 1] = low, middle
        ranges[2 * node + 1, 0], ranges[2 * node + 1, 1] = middle, high
        axis = _widest_axis(keys, order, low, high)
        # A counting sort: stable, and linear however many keys are equal.
        starts[:] = 0
        for row in range(low, high):
            values[row] = keys[order[row], axis]
            starts[np.int64(values[row]) + 1] += 1
        for value in range(256):
            starts[value + 1] += starts[value]
        for row in range(low, high):
            moved[low + starts[values[row]]] = order[row]
            starts[values[row]] += 1
        for row in range(low, high):
            order[row] = moved[row]
        splits[node, 0], splits[node, 1] = axis, keys[order[middle - 1], axis]


@inner
def _widest_axis(keys: np.ndarray, order: np.ndarray, low: int, high: int) -> int:
    widest, widest_spread = 0, -1
    for axis in range(keys.shape[1]):
        count, total, squares = 0, 0, 0
        for row in range(low, high, max(1, (high - low) // _SPLIT_SAMPLE)):
            value = np.int64(keys[order[row], axis])
            count, total, squares = count + 1, total + value, squares + value * value
        if count * squares - total * total > widest_spread:
            widest, widest_spread = axis, count * squares - total * total
    return widest
