"""A sparse table's entries: how an id and its value share 32 bits.

The id takes the bits of a mask. Those above it are the leading bits of the value, with no sign and an exponent of six.
"""

from typing import Any

import numpy as np

from distrib.kernels.cpu.jit import inline_kernel
from distrib.kernels.cpu.vector_math import float_from_bits

# The mask where the values are in an array of their own.
UNPACKED = -1
# This leaves a value within 6%, and with half a million ids it is within 0.4%.
_MOST_ID_BITS = 23
_LEAST, _MOST, _UNUSED_BITS = np.float32(2**-40), np.float32(2**23), 3
_BITS_OF_LEAST = int(_LEAST.view(np.int32))


def mask_for(num_ids: int) -> int:
    return (1 << num_ids.bit_length()) - 1 if num_ids.bit_length() <= _MOST_ID_BITS else UNPACKED


def packed(ids: np.ndarray, values: np.ndarray, mask: int) -> np.ndarray:
    bits = (values.clip(_LEAST, _MOST).view(np.int32) - _BITS_OF_LEAST) << _UNUSED_BITS
    return (bits + mask // 2) & ~mask | ids


@inline_kernel
def value_bits(entries: Any, mask: int) -> Any:
    """Those of a float32, for int32 numbers, arrays or tensors."""
    return ((entries & ~mask) >> _UNUSED_BITS & (1 << 32 - _UNUSED_BITS) - 1) + _BITS_OF_LEAST


@inline_kernel
def value_at(ids: np.ndarray, values: np.ndarray, mask: int, entry: int) -> Any:
    return values[entry] if mask == UNPACKED else float_from_bits(np.int32(value_bits(ids[entry], mask)))  # type: ignore[call-arg]
