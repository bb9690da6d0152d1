"""Marks the items that a user has, from each user's ascending list."""

import numpy as np

from distrib.kernels.cpu.cache_hints import ROWS_AHEAD, prefetch, will_read
from distrib.kernels.cpu.jit import inline_kernel, kernel

_BUCKETS = 4096


@inline_kernel
def _last_up_to(items: np.ndarray, start: int, length: int, wanted: int) -> int:
    """The place of the list's last item that is not above `wanted`, or else its first."""
    while length > 1:
        half = length >> 1
        start += half * (items[start + half] <= wanted)
        length -= half
    return start


@kernel
def mark_own(offsets: np.ndarray, items: np.ndarray, users: np.ndarray, asked: np.ndarray, seen: np.ndarray) -> None:
    """Each user [R] is asked about its own items [R, K]."""
    for row in range(len(users)):
        if row + 2 * ROWS_AHEAD < len(users):
            prefetch(offsets.ctypes.data, users[row + 2 * ROWS_AHEAD] * offsets.itemsize)  # type: ignore[call-arg]
            start, stop = offsets[users[row + ROWS_AHEAD]], offsets[users[row + ROWS_AHEAD] + 1]
            will_read(items.ctypes.data, start * items.itemsize, (stop - start) * items.itemsize)
        start, stop = offsets[users[row]], offsets[users[row] + 1]
        for column in range(asked.shape[1] if stop > start else 0):
            seen[row, column] |= (
                items[_last_up_to(items, start, stop - start, asked[row, column])] == asked[row, column]
            )


def mark_shared(offsets: np.ndarray, items: np.ndarray, users: np.ndarray, asked: np.ndarray, seen: np.ndarray) -> None:
    chains = np.full(_BUCKETS, -1, np.int32), np.empty(asked.shape[1], np.int32)
    _walk_lists(offsets, items, users.ravel(), asked, seen, *chains)


@kernel
def _walk_lists(
    offsets: np.ndarray,
    items: np.ndarray,
    users: np.ndarray,
    asked: np.ndarray,
    seen: np.ndarray,
    first_column: np.ndarray,
    next_column: np.ndarray,
) -> None:
    """Looks each user's items up in a hash table of the group's."""
    size, count = seen.shape[1], seen.shape[2]
    for group in range(len(asked)):
        for column in range(count):
            bucket = asked[group, column] & (_BUCKETS - 1)
            next_column[column] = first_column[bucket]
            first_column[bucket] = column
        for row in range(size):
            place = group * size + row
            if place + 2 * ROWS_AHEAD < len(users):
                prefetch(offsets.ctypes.data, users[place + 2 * ROWS_AHEAD] * offsets.itemsize)  # type: ignore[call-arg]
                start, stop = offsets[users[place + ROWS_AHEAD]], offsets[users[place + ROWS_AHEAD] + 1]
                will_read(items.ctypes.data, start * items.itemsize, (stop - start) * items.itemsize)
            start, stop = offsets[users[place]], offsets[users[place] + 1]
            if stop - start > 8 * count:  # searching a very long list beats walking it
                for column in range(count):
                    wanted = asked[group, column]
                    seen[group, row, column] |= items[_last_up_to(items, start, stop - start, wanted)] == wanted
                continue
            for pair in range(start, stop):
                match = first_column[items[pair] & (_BUCKETS - 1)]
                while match >= 0:
                    seen[group, row, match] |= asked[group, match] == items[pair]
                    match = next_column[match]
        for column in range(count):
            first_column[asked[group, column] & (_BUCKETS - 1)] = -1
