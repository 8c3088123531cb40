"""Masks packed 64 pixels to a word, and exact sums over them.

`words` is always (words of a mask, masks), so that one word of every mask is read in one sweep. All sums are of
integers: they do not depend on their order, nor on how the masks are split.

The two inner loops are written as generic LLVM vectors, which compile for any processor. Left to itself, numba widens
every integer to 64 bits and keeps neither loop in vector registers.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dask_sbc.jit import intrinsic, kernel

LANES = 16
"""The number of components whose sums one table look-up gives."""
_I32, _I64 = ir.IntType(32), ir.IntType(64)
FIXED_ONE = 2**24
"""A responsibility of 1 in fixed point. A "share" is a responsibility in these units."""
_SHARES_PER_SUM = 127  # so many shares of 1 fit into an int32
_SWEEP = 4096  # masks whose running totals stay in the cache


def pack(masks: np.ndarray) -> np.ndarray:
    """Boolean or integer masks (n, ...) as words. Pixel d is bit d % 64 of word d // 64."""
    packed = np.packbits(masks.reshape(len(masks), int(np.prod(masks.shape[1:]))), axis=1, bitorder="little")
    padded = np.ascontiguousarray(np.pad(packed, ((0, 0), (0, -packed.shape[1] % 8))))
    return np.ascontiguousarray(padded.view("<u8").T, np.uint64)


def unpack(words: np.ndarray, pixels: int) -> np.ndarray:
    """The flat masks (n, pixels)."""
    rows = np.ascontiguousarray(words.T, "<u8").view(np.uint8)
    return np.unpackbits(rows, axis=1, count=pixels, bitorder="little").view(np.bool_)


class LinearMap:
    """Computes masks @ slopes.T + offsets on packed masks. Slopes (K, pixels) are rounded to 2^-24 of the largest."""

    def __init__(self, slopes: np.ndarray, offsets: np.ndarray) -> None:
        self._offsets, self._unit = offsets, float(np.abs(slopes).max()) / (2**25 - 1) or 1.0
        rounded = np.pad(np.rint(slopes / self._unit), ((0, -len(slopes) % LANES), (0, -slopes.shape[1] % 64)))
        by_word = rounded.reshape(len(rounded) // LANES, LANES, -1, 8, 8).transpose(0, 2, 3, 4, 1)
        self._slopes = np.ascontiguousarray(by_word, np.int32)

    def __call__(self, words: np.ndarray) -> np.ndarray:
        return _project(words, self._slopes, self._unit, self._offsets)


@kernel
def _aligned(count: int) -> np.ndarray:
    """`count` zero bytes that start on a cache line, so that no table entry straddles two."""
    spare = np.zeros(count + 64, np.uint8)
    skip = 64 - np.int64(spare.ctypes.data) % 64
    return spare[skip : skip + count]


@kernel
def _project(words: np.ndarray, slopes: np.ndarray, unit: float, offsets: np.ndarray) -> np.ndarray:
    count = words.shape[1]
    projected = np.empty((count, len(offsets)))
    table = _aligned(8 * 256 * LANES * 4).view(np.int32).reshape(8, 256 * LANES)
    totals = _aligned(_SWEEP * LANES * 8).view(np.int64).reshape(_SWEEP, LANES)
    for start in range(0, count, _SWEEP):
        stop = min(count, start + _SWEEP)
        for group in range(len(slopes)):
            totals[:] = 0
            for position in range(len(words)):
                _fill_table(table, slopes[group, position])
                sweep = words[position, start:stop]
                for row in range(len(sweep)):
                    if sweep[row]:
                        add_looked_up(totals, table, row, sweep[row])
            for row in range(stop - start):
                for k in range(group * LANES, min(len(offsets), (group + 1) * LANES)):
                    projected[start + row, k] = totals[row, k - group * LANES] * unit + offsets[k]
    return projected


@kernel
def _fill_table(table: np.ndarray, slopes: np.ndarray) -> None:
    """For each byte of a word and each of its values, the sum of the slopes of the bits that are set."""
    for byte in range(8):
        for bit in range(8):
            length = LANES << bit
            without, within = table[byte, :length], table[byte, length : 2 * length]
            for lane in range(LANES):
                within[lane] = slopes[byte, bit, lane]
            for doubling in range(bit):
                done, copy = within[: LANES << doubling], within[LANES << doubling :]
                for i in range(len(done)):
                    copy[i] = done[i]
            for i in range(length):
                within[i] += without[i]


@kernel
def pixel_sums(words: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """shares.T @ masks, (K, 64 · words), for int32 shares (n, K). A share of 0 costs nothing."""
    count, components = shares.shape
    edges = np.zeros(components + 1, np.int64)
    for row in range(count):
        for k in range(components):
            edges[k + 1] += shares[row, k] > 0
    edges = np.cumsum(edges)
    members, amounts, ends = np.empty(edges[-1], np.int32), np.empty(edges[-1], np.int32), edges[:-1].copy()
    for row in range(count):
        for k in range(components):
            if shares[row, k] > 0:
                members[ends[k]], amounts[ends[k]] = row, shares[row, k]
                ends[k] += 1
    sums = np.zeros((components, len(words), 64), np.int64)
    for position in range(len(words)):
        sweep = words[position]
        for k in range(components):
            totals = sums[k, position]
            for start in range(edges[k], edges[k + 1], _SHARES_PER_SUM):
                add_set_bits(totals, sweep, members, amounts, start, min(start + _SHARES_PER_SUM, edges[k + 1]))
    return sums.reshape(components, 64 * len(words))


@kernel
def mask_hashes(words: np.ndarray) -> np.ndarray:
    """A well-mixed 64-bit number for each mask."""
    mixed = np.zeros(words.shape[1], np.uint64)
    for position in range(len(words)):
        for row in range(len(mixed)):
            value = (mixed[row] ^ words[position, row]) + np.uint64(0x9E3779B97F4A7C15)
            value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            mixed[row] = value ^ (value >> np.uint64(31))
    return mixed


def _pointers(context: Any, builder: Any, signature: Any, arguments: Any, count: int) -> list[Any]:
    return [context.make_array(signature.args[i])(context, builder, arguments[i]).data for i in range(count)]


def _has_dtypes(arrays: tuple[Any, ...], dtypes: tuple[Any, ...]) -> bool:
    return all(array.dtype == dtype and array.layout == "C" for array, dtype in zip(arrays, dtypes, strict=True))


def _add_wide(builder: Any, total: Any, row: Any, vector: Any) -> None:
    wide = ir.VectorType(_I64, vector.type.count)
    place = builder.gep(builder.bitcast(total, wide.as_pointer()), [row])
    builder.store(builder.add(builder.load(place, align=8), builder.sext(vector, wide)), place, align=8)


def _broadcast(builder: Any, value: Any, count: int) -> Any:
    vector = ir.VectorType(_I32, count)
    first = builder.insert_element(ir.Constant(vector, None), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(vector, None))


@intrinsic
def add_looked_up(_: Any, totals: Any, table: Any, row: Any, word: Any) -> Any:
    """totals[row] += Σ table[b, byte b of word], for totals (n, LANES) and a table (8, 256, LANES)."""
    if not _has_dtypes((totals, table), (types.int64, types.int32)):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        total, entries = _pointers(context, builder, signature, arguments, 2)
        vector = ir.VectorType(_I32, LANES)
        entries, found = builder.bitcast(entries, vector.as_pointer()), ir.Constant(vector, None)
        for byte in range(8):
            value = builder.and_(builder.lshr(arguments[3], _I64(8 * byte)), _I64(255))
            entry = builder.gep(entries, [builder.add(value, _I64(256 * byte))])
            found = builder.add(found, builder.load(entry, align=4))
        _add_wide(builder, total, arguments[2], found)

    return types.void(totals, table, types.int64, types.uint64), generate


@intrinsic
def add_set_bits(_: Any, totals: Any, words: Any, members: Any, shares: Any, start: Any, stop: Any) -> Any:
    """totals[d] += Σ shares[i] · (bit d of words[members[i]]) for i from start to stop. The sum must fit an int32."""
    if not _has_dtypes((totals, words, members, shares), (types.int64, types.uint64, types.int32, types.int32)):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        total, word_at, member_at, share_at = _pointers(context, builder, signature, arguments, 4)
        vector = ir.VectorType(_I32, 32)
        to_sign = ir.Constant(vector, list(range(31, -1, -1)))
        halves = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in range(2)]
        with cgutils.for_range(builder, arguments[5], start=arguments[4]) as loop:
            member = builder.zext(builder.load(builder.gep(member_at, [loop.index])), _I64)
            word = builder.load(builder.gep(word_at, [member]))
            share = _broadcast(builder, builder.load(builder.gep(share_at, [loop.index])), 32)
            for number, half in enumerate(halves):
                bits = _broadcast(builder, builder.trunc(builder.lshr(word, _I64(32 * number)), _I32), 32)
                is_set = builder.ashr(builder.shl(bits, to_sign), ir.Constant(vector, [31] * 32))
                builder.store(builder.add(builder.load(half), builder.and_(is_set, share)), half)
        for number, half in enumerate(halves):
            _add_wide(builder, total, _I64(number), builder.load(half))

    return types.void(totals, words, members, shares, types.int64, types.int64), generate
