"""Hints that start loading memory before a kernel reads it, so that the misses of scattered reads overlap."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from distrib.kernels.jit import inline_kernel

CACHE_LINE = 64
ROWS_AHEAD = 12
_MOST_BYTES = 8 * CACHE_LINE  # the processor follows a longer run by itself
_READ, _KEEP_CLOSE, _DATA = 0, 3, 1


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        builder.call(hint, [pointer, *map(cgutils.int32_t, (_READ, _KEEP_CLOSE, _DATA))])

    return types.void(types.intp), generate


@inline_kernel
def will_read(array: np.ndarray, start: int, count: int) -> None:
    """`count` entries along the first axis. A hint never faults, whatever its address."""
    first = np.intp(array.ctypes.data) + start * array.strides[0]
    for line in range(first & -CACHE_LINE, first + min(count * array.strides[0], _MOST_BYTES), CACHE_LINE):
        _prefetch(line)  # type: ignore[call-arg]
