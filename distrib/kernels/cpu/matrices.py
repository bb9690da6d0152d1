"""Products of small matrices, inside a kernel.

SciPy's BLAS has threads of its own beside the team's, and PyTorch's runs at half speed on AMD processors.
`benchmarks/speed/tricks.py` measures the gain.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from distrib.kernels.cpu.cache_hints import aligned
from distrib.kernels.cpu.processor import HAS_AVX512, VECTOR_BYTES

# A block of the product stays in registers: this many rows of two vectors.
_ROWS = 8 if HAS_AVX512 else 6
_BLOCK_BYTES = 2 * VECTOR_BYTES


def padded(*shape: int, dtype: type = np.float32) -> np.ndarray:
    """Zeros for `multiply`: aligned, and with the last axis rounded up to whole blocks."""
    size = np.dtype(dtype).itemsize
    zeros = aligned((*shape[:-1], -(-shape[-1] * size // _BLOCK_BYTES) * _BLOCK_BYTES // size), dtype)
    zeros.fill(0)
    return zeros


@intrinsic
def multiply(_: Any, product: Any, left: Any, right: Any, shape: Any, is_transposed: Any, adds: Any) -> Any:
    """product = left @ right, or left.T @ right if `is_transposed`; or += if `adds`. `shape` is (rows, inner length).

    A matrix is (an array from `padded` with two axes, its first row). All of the product's columns are written.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        long, size = ir.IntType(64), signature.args[0][0].dtype.bitwidth // 8
        vector = ir.VectorType(context.get_value_type(signature.args[0][0].dtype), VECTOR_BYTES // size)
        (product, columns), (left, left_width), (right, right_width) = (
            _matrix(context, builder, kind, value) for kind, value in zip(signature.args[:3], arguments, strict=False)
        )
        (num_rows, length), (is_transposed, adds) = cgutils.unpack_tuple(builder, arguments[3]), arguments[4:]
        down, along = (
            builder.select(is_transposed, long(1), left_width),
            builder.select(is_transposed, left_width, long(1)),
        )
        totals = [[cgutils.alloca_once(builder, vector) for _ in range(2)] for _ in range(_ROWS)]

        def halves(data: Any, row: Any, width: Any, column: Any) -> list[Any]:
            at = builder.bitcast(builder.gep(data, [builder.add(builder.mul(row, width), column)]), vector.as_pointer())
            return [at, builder.gep(at, [long(1)])]

        with (
            cgutils.for_range_slice(builder, long(0), columns, long(2 * vector.count)) as (column, _),
            cgutils.for_range_slice(builder, long(0), num_rows, long(_ROWS)) as (first, _),
        ):
            # Past the end the last row is made again, with the same result.
            last = builder.sub(num_rows, long(1))
            rows = [builder.add(first, long(place)) for place in range(_ROWS)]
            rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
            targets = [halves(product, row, columns, column) for row in rows]
            for total, target in zip(sum(totals, []), sum(targets, []), strict=True):
                builder.store(builder.select(adds, builder.load(target, align=size), vector(None)), total)
            with cgutils.for_range(builder, length) as loop:
                factors = [builder.load(half, align=size) for half in halves(right, loop.index, right_width, column)]
                of_left = builder.gep(left, [builder.mul(loop.index, along)])
                for row, own in zip(rows, totals, strict=True):
                    value = repeated(
                        builder, builder.load(builder.gep(of_left, [builder.mul(row, down)])), vector.count
                    )
                    for factor, total in zip(factors, own, strict=True):
                        term = builder.fmul(value, factor, flags=["contract"])
                        builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
            for total, target in zip(sum(totals, []), sum(targets, []), strict=True):
                builder.store(builder.load(total), target, align=size)

    matrices = (types.Tuple([each[0], types.int64]) for each in (product, left, right))
    return types.void(*matrices, types.UniTuple(types.int64, 2), types.boolean, types.boolean), generate


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    """Between two addresses."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(each, cgutils.voidptr_t) for each in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


def repeated(builder: Any, value: Any, count: int) -> Any:
    index = ir.IntType(32)
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, count), None), value, index(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(index, count), None))


def _matrix(context: Any, builder: Any, kind: Any, value: Any) -> tuple[Any, Any]:
    """Where its first row is, and its width."""
    array = context.make_array(kind[0])(context, builder, builder.extract_value(value, 0))
    width = builder.extract_value(array.shape, 1)
    return builder.gep(array.data, [builder.mul(builder.extract_value(value, 1), width)]), width
