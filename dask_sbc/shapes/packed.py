"""Masks packed 64 pixels to a word, and exact sums over them.

`words` is always (words of a mask, masks), so that one word of every mask is read in one sweep. All sums are of
integers: they do not depend on their order, nor on how the masks are split.
"""

import numpy as np

from dask_sbc.jit import kernel
from dask_sbc.shapes.vectors import LANES, add_looked_up, add_set_bits

WHOLE = 2**24
"""A responsibility of 1 in fixed point. A "share" is a responsibility in these units."""
_RUN = 127  # whole shares that an int32 holds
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


class Projection:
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
            for start in range(edges[k], edges[k + 1], _RUN):
                add_set_bits(totals, sweep, members, amounts, start, min(start + _RUN, edges[k + 1]))
    return sums.reshape(components, 64 * len(words))


@kernel
def hashes(words: np.ndarray) -> np.ndarray:
    """A well-mixed 64-bit number for each mask."""
    mixed = np.zeros(words.shape[1], np.uint64)
    for position in range(len(words)):
        for row in range(len(mixed)):
            value = (mixed[row] ^ words[position, row]) + np.uint64(0x9E3779B97F4A7C15)
            value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            mixed[row] = value ^ (value >> np.uint64(31))
    return mixed
