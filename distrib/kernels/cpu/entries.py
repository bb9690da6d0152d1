"""A sparse table's entries: how an id and its value share 32 bits, and the values at a few ids for each user.

The id takes the bits of a mask. Those above it are the leading bits of the value, with no sign and an exponent of six.
"""

from typing import Any

import numpy as np

from distrib.kernels.cpu.jit import inline_kernel, kernel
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


@kernel
def add_entries(
    ids: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    mask: int,
    offsets: np.ndarray,
    asked: np.ndarray,
    places: np.ndarray,
    found: np.ndarray,
) -> None:
    """User u's rows [offsets[u], offsets[u + 1]) are ranges of the entries. Each adds its values at `asked[u]` to
    `found[row]`, and all its others to the last column. `places` has that column's number for every id and for −1."""
    for user in range(len(asked)):
        for place in range(asked.shape[1]):
            places[asked[user, place]] = place
        for row in range(offsets[user], offsets[user + 1]):
            rest = 0.0
            for entry in range(starts[row], stops[row]):
                place, value = places[ids[entry] & mask], value_at(ids, values, mask, entry)
                if place < asked.shape[1]:
                    found[row, place] += value
                else:
                    rest += value
            found[row, -1] += rest
        for place in range(asked.shape[1]):
            places[asked[user, place]] = asked.shape[1]
