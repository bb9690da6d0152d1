"""The processor's cache: aligned arrays, and hints that load memory ahead, so that scattered reads' misses overlap."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from distrib.kernels.cpu.jit import inline_kernel

CACHE_LINE = 64
ROWS_AHEAD = 32
_MOST_BYTES = 8 * CACHE_LINE  # the processor follows a longer run by itself
_READ, _KEEP_CLOSE, _DATA = 0, 3, 1


def aligned(shape: Sequence[int], dtype: type) -> np.ndarray:
    """An empty array that begins on a cache line. A load that straddles two costs double."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


@intrinsic
def prefetch(typing_context: Any, base: Any, offset: Any) -> Any:
    """The line at `array.ctypes.data` plus so many bytes. A hint never faults, whatever its address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        hint = builder.module.declare_intrinsic(
            "llvm.prefetch", [pointer], ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        )
        address = builder.inttoptr(builder.add(*arguments), pointer)
        builder.call(hint, [address, *map(flag, (_READ, _KEEP_CLOSE, _DATA))])

    return types.void(types.uintp, types.intp), generate


@inline_kernel
def will_read(base: int, offset: int, size: int) -> None:
    """That many bytes from there."""
    stop = offset + (size if size < _MOST_BYTES else _MOST_BYTES)
    while offset < stop:
        prefetch(base, offset)  # type: ignore[call-arg]
        offset += CACHE_LINE
