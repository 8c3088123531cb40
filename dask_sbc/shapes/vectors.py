"""The two inner loops of EM over 64-pixel words, as generic LLVM vectors, which are right on any processor.

Left to itself, numba widens every integer to 64 bits and keeps neither loop in vector registers.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from dask_sbc.jit import intrinsic

LANES = 16
"""The components that one look-up serves."""
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _pointers(context: Any, builder: Any, signature: Any, arguments: Any, count: int) -> list[Any]:
    return [context.make_array(signature.args[i])(context, builder, arguments[i]).data for i in range(count)]


def _are(arrays: tuple[Any, ...], dtypes: tuple[Any, ...]) -> bool:
    return all(array.dtype == dtype and array.layout == "C" for array, dtype in zip(arrays, dtypes, strict=True))


def _add_wide(builder: Any, total: Any, row: Any, vector: Any) -> None:
    wide = ir.VectorType(_I64, vector.type.count)
    place = builder.gep(builder.bitcast(total, wide.as_pointer()), [row])
    builder.store(builder.add(builder.load(place, align=8), builder.sext(vector, wide)), place, align=8)


def _repeat(builder: Any, value: Any, count: int) -> Any:
    vector = ir.VectorType(_I32, count)
    first = builder.insert_element(ir.Constant(vector, None), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(vector, None))


@intrinsic
def add_looked_up(_: Any, totals: Any, table: Any, row: Any, word: Any) -> Any:
    """totals[row] += Σ table[b, byte b of word], for totals (n, LANES) and a table (8, 256, LANES)."""
    if not _are((totals, table), (types.int64, types.int32)):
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
    if not _are((totals, words, members, shares), (types.int64, types.uint64, types.int32, types.int32)):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        total, word_at, member_at, share_at = _pointers(context, builder, signature, arguments, 4)
        vector = ir.VectorType(_I32, 32)
        to_sign = ir.Constant(vector, list(range(31, -1, -1)))
        halves = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in range(2)]
        with cgutils.for_range(builder, arguments[5], start=arguments[4]) as loop:
            member = builder.zext(builder.load(builder.gep(member_at, [loop.index])), _I64)
            word = builder.load(builder.gep(word_at, [member]))
            share = _repeat(builder, builder.load(builder.gep(share_at, [loop.index])), 32)
            for number, half in enumerate(halves):
                bits = _repeat(builder, builder.trunc(builder.lshr(word, _I64(32 * number)), _I32), 32)
                is_set = builder.ashr(builder.shl(bits, to_sign), ir.Constant(vector, [31] * 32))
                builder.store(builder.add(builder.load(half), builder.and_(is_set, share)), half)
        for number, half in enumerate(halves):
            _add_wide(builder, total, _I64(number), builder.load(half))

    return types.void(totals, words, members, shares, types.int64, types.int64), generate
