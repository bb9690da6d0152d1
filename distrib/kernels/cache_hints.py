"""Hints that start loading memory before a kernel reads it, so that the misses of scattered reads overlap."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from distrib.kernels.jit import inline_kernel

CACHE_LINE = 64
ROWS_AHEAD = 32
_MOST_BYTES = 8 * CACHE_LINE  # the processor follows a longer run by itself
_READ, _KEEP_CLOSE, _DATA = 0, 3, 1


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
