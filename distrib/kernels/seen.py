"""Kernels that ask whether a user has an item, over one split's sorted per-user lists."""

import numpy as np

from distrib.kernels.cache_hints import ROWS_AHEAD, will_read
from distrib.kernels.jit import inline_kernel, kernel

_BUCKETS = 4096


@inline_kernel
def _holds(items: np.ndarray, start: int, length: int, wanted: int) -> bool:
    if length == 0:
        return False
    while length > 1:
        half = length >> 1
        start += half * (items[start + half] <= wanted)
        length -= half
    return items[start] == wanted


@kernel
def mark_own(offsets: np.ndarray, items: np.ndarray, users: np.ndarray, asked: np.ndarray, seen: np.ndarray) -> None:
    """Each user [R] is asked about its own items [R, K]."""
    # A pass of its own lets these cache misses overlap.
    starts = offsets[users]
    lengths = offsets[users + 1] - starts
    for row in range(len(users)):
        ahead = min(row + ROWS_AHEAD, len(users) - 1)
        will_read(items.ctypes.data, 4 * starts[ahead], 4 * lengths[ahead])
        for column in range(asked.shape[1]):
            seen[row, column] |= _holds(items, starts[row], lengths[row], asked[row, column])


@kernel
def mark_shared(offsets: np.ndarray, items: np.ndarray, users: np.ndarray, asked: np.ndarray, seen: np.ndarray) -> None:
    """Every user of a group [G, g] is asked about the group's items [G, N]."""
    count = asked.shape[1]
    first_column = np.full(_BUCKETS, -1, np.int32)
    next_column = np.empty(count, np.int32)
    for group in range(len(users)):
        for column in range(count):
            bucket = asked[group, column] & (_BUCKETS - 1)
            next_column[column] = first_column[bucket]
            first_column[bucket] = column
        starts = offsets[users[group]]
        stops = offsets[users[group] + 1]
        for row in range(users.shape[1]):
            ahead = min(row + ROWS_AHEAD, len(starts) - 1)
            will_read(items.ctypes.data, 4 * starts[ahead], 4 * (stops[ahead] - starts[ahead]))
            start, stop = starts[row], stops[row]
            if stop - start > 8 * count:  # searching a very long list beats walking it
                for column in range(count):
                    seen[group, row, column] |= _holds(items, start, stop - start, asked[group, column])
                continue
            for item in items[start:stop]:
                column = first_column[item & (_BUCKETS - 1)]
                while column >= 0:
                    if asked[group, column] == item:
                        seen[group, row, column] = True
                    column = next_column[column]
        for column in range(count):
            first_column[asked[group, column] & (_BUCKETS - 1)] = -1
