"""Squared distances between rows of bytes, and prefetching of those rows, as LLVM intrinsics for the kernels.

Numba widens integer sums to 64 bits, which keeps LLVM from using its multiply-add instructions.
The vectors here name no instruction set, so the code is right on any processor.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from dask_sbc.jit import intrinsic

LANES = 16
"""Rows must be a multiple of this many bytes."""
_CACHE_LINE = 64


@intrinsic
def squared_distance(_: Any, left: Any, left_row: Any, right: Any, right_row: Any) -> Any:
    """Σ (left[left_row] − right[right_row])² for two C-ordered uint8 matrices of one width."""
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
    """Tell the processor that matrix[first:end], which is C-ordered, is soon to be read."""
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
