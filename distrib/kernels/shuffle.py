"""A shuffle in which a row's place follows from its own hash, so that one row more leaves the others' order alone."""

import numpy as np

from distrib.kernels.jit import kernel
from distrib.kernels.randomness import scramble

_BIN_BITS = 14


def row_keys(key: int, pairs: np.ndarray) -> np.ndarray:
    """A random int64, not negative, for each of the uint64 `pairs`. Equal neighbours get different ones."""
    keys = np.empty(len(pairs), np.int64)
    _hash(np.uint64(key), pairs, keys)
    return keys


def order_of(keys: np.ndarray) -> np.ndarray:
    """By the keys' highest bits, and then as given."""
    order = np.empty(len(keys), np.int64)
    _count_and_place(keys, np.zeros((1 << _BIN_BITS) + 1, np.int32), order)
    return order


@kernel
def _hash(key: np.uint64, pairs: np.ndarray, keys: np.ndarray) -> None:
    state = key
    for row in range(len(pairs)):
        state = scramble(state if row and pairs[row] == pairs[row - 1] else key, pairs[row])
        keys[row] = state >> np.uint64(1)


@kernel
def _count_and_place(keys: np.ndarray, starts: np.ndarray, order: np.ndarray) -> None:
    for row in range(len(keys)):
        starts[(keys[row] >> (63 - _BIN_BITS)) + 1] += 1
    for place in range(1, len(starts)):
        starts[place] += starts[place - 1]
    for row in range(len(keys)):
        place = keys[row] >> (63 - _BIN_BITS)
        order[starts[place]] = row
        starts[place] += 1
