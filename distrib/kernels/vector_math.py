"""Pieces of the CPU kernels, written so that they vectorise; libm's exp and a float maximum do not."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from distrib.kernels.jit import inline_kernel

# Keeps the cosine of a zero vector finite.
TINY = 1e-24
MASKED = np.float32(-1e30)


@intrinsic
def _float_from_bits(context: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda _, builder, __, args: builder.bitcast(args[0], ir.FloatType())


@intrinsic
def _bits_of_float(context: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda _, builder, __, args: builder.bitcast(args[0], ir.IntType(32))


@inline_kernel
def exp_nonpositive(x: np.float32) -> np.float32:
    """To float32 rounding; 0 below −60, before results turn subnormal and slow."""
    vanishes = x < np.float32(-60)
    x = np.float32(-60) if vanishes else x
    twos = np.floor(x * np.float32(1.4426950408889634) + np.float32(0.5))
    r = x - twos * np.float32(0.6931471805599453)
    series = np.float32(1 / 6) + r * (np.float32(1 / 24) + r * (np.float32(1 / 120) + r * np.float32(1 / 720)))
    series = np.float32(1) + r * (np.float32(1) + r * (np.float32(0.5) + r * series))
    power: Any = _float_from_bits(np.int32(np.int32(np.int32(twos) + np.int32(127)) << np.int32(23)))  # type: ignore[call-arg]
    return np.float32(0) if vanishes else series * power


@inline_kernel
def _ordered(bits: np.int32) -> np.int32:
    """Floats order as their bits do, once the negative ones' magnitudes are flipped. It is its own inverse."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@inline_kernel
def softmax_in_place(logits: np.ndarray, positive: np.float32) -> tuple[np.float32, np.float32, np.float32]:
    """Turns the negatives' logits into exponentials.

    Returns the loss, the factor that makes those their softmax shares, and the sum of the shares.
    """
    best = _ordered(_bits_of_float(positive))  # type: ignore[call-arg]
    for column in range(len(logits)):
        best = max(best, _ordered(_bits_of_float(logits[column])))  # type: ignore[call-arg]
    top = _float_from_bits(_ordered(best))  # type: ignore[call-arg]
    rest = np.float32(0)
    for column in range(len(logits)):
        logits[column] = exp_nonpositive(logits[column] - top)
        rest += logits[column]
    total = rest + exp_nonpositive(positive - top)
    return np.log(total) + (top - positive), np.float32(1) / total, rest / total


@inline_kernel
def inner(left: np.ndarray, right: np.ndarray) -> np.float32:
    total = left.dtype.type(0)
    for column in range(len(left)):
        total += left[column] * right[column]
    return total


@inline_kernel
def fill(target: np.ndarray, value: np.float32) -> None:
    for column in range(len(target)):
        target[column] = value


@inline_kernel
def set_scaled(target: np.ndarray, factor: np.float32, source: np.ndarray) -> None:
    for column in range(len(target)):
        target[column] = factor * source[column]


@inline_kernel
def add_scaled(target: np.ndarray, factor: np.float32, source: np.ndarray) -> None:
    for column in range(len(target)):
        target[column] += factor * source[column]
