"""Random orders and choices that follow from each thing's own hash, so that one more leaves the others alone."""

import numpy as np

from distrib.kernels.cpu.jit import kernel
from distrib.kernels.cpu.randomness import scramble

_BIN_BITS = 14
_FEWEST_SLOTS, _SLOTS_FOR_A_KEY = 1 << 18, 8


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


def draw_table(keys: np.ndarray) -> np.ndarray:
    """A table to draw from: each place of `keys` about equally often. One key more changes few of its slots.

    This is Maglev hashing: the keys take turns, each claiming the next free slot of its own random sequence.
    """
    slots = np.full(max(_FEWEST_SLOTS, 1 << (_SLOTS_FOR_A_KEY * len(keys)).bit_length()), -1, np.int32)
    _claim(keys, np.zeros(len(keys), np.int64), np.zeros(len(slots) // 32, np.int32), slots)
    return slots


@kernel
def _claim(keys: np.ndarray, tries: np.ndarray, taken: np.ndarray, slots: np.ndarray) -> None:
    """`taken` has a bit for each slot, and unlike the slots it stays in the cache."""
    # The last free slots would take most of the tries, so they copy a neighbour.
    turns, place, slot = len(slots) - len(slots) // 32, 0, np.int64(0)
    while turns:
        slot = np.int64(scramble(keys[place], tries[place])) & (len(slots) - 1)
        tries[place] += 1
        if not taken[slot >> 5] >> (slot & 31) & 1:
            taken[slot >> 5] |= 1 << (slot & 31)
            slots[slot] = place
            turns, place = turns - 1, place + 1 if place + 1 < len(keys) else 0
    latest = slots[slot]
    for other in range(len(slots)):
        if slots[other] < 0:
            slots[other] = latest
        latest = slots[other]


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
