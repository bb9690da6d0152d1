"""Decayed sums of clicks: filling them, and finding an item's latest click before a time."""

import numpy as np

from distrib.kernels.cpu import team
from distrib.kernels.cpu.cache_hints import ROWS_AHEAD, prefetch
from distrib.kernels.cpu.jit import inline_kernel, kernel

_SEARCHES_AT_ONCE = 256
# What a search costs, in floats of a plain pass.
_FLOATS_A_SEARCH = 128


def sums_at(
    offsets: np.ndarray, clicks: np.ndarray, sums: np.ndarray, rate: float, items: np.ndarray, times: np.ndarray
) -> np.ndarray:
    values = np.zeros(len(items), np.float32)

    def search(start: int, stop: int) -> None:
        own, scratch = slice(start, stop), np.empty((3, _SEARCHES_AT_ONCE), np.int64)
        _search(offsets, clicks, sums, rate, items[own], times[own], values[own], *scratch)

    team.run(search, team.ranges(len(items), len(items) * _FLOATS_A_SEARCH))
    return values


@inline_kernel
def _elapsed(earlier: int, later: int) -> float:
    # Unsigned, as two int64 times can be more than 2^63 apart.
    return np.float64(np.uint64(later) - np.uint64(earlier))


@kernel
def accumulate(offsets: np.ndarray, clicks: np.ndarray, rate: float, sums: np.ndarray) -> None:
    """Turns each click's weight into the float32 sum at its time, itself included."""
    for item in range(len(offsets) - 1):
        total = 0.0
        for click in range(offsets[item], offsets[item + 1]):
            if click > offsets[item]:
                total *= np.exp(-rate * _elapsed(clicks[click - 1], clicks[click]))
            total += sums[click]
            sums[click] = total


@kernel
def _search(
    offsets: np.ndarray,
    clicks: np.ndarray,
    sums: np.ndarray,
    rate: float,
    items: np.ndarray,
    times: np.ndarray,
    values: np.ndarray,
    found: np.ndarray,
    left: np.ndarray,
    open_searches: np.ndarray,
) -> None:
    """The binary searches of a block advance a level at a time, so that their cache misses overlap."""
    for base in range(0, len(items), _SEARCHES_AT_ONCE):
        size = _SEARCHES_AT_ONCE if base + _SEARCHES_AT_ONCE < len(items) else len(items) - base
        num_open = 0
        for query in range(size):
            found[query] = offsets[items[base + query]]
            left[query] = offsets[items[base + query] + 1] - found[query]
            prefetch(clicks.ctypes.data, (found[query] + (left[query] >> 1)) * clicks.itemsize)  # type: ignore[call-arg]
            open_searches[num_open] = query
            num_open += left[query] > 1
        while num_open:
            still_open = 0
            for search in range(num_open):
                query = open_searches[search]
                half = left[query] >> 1
                found[query] += half * (clicks[found[query] + half] < times[base + query])
                left[query] -= half
                prefetch(clicks.ctypes.data, (found[query] + (left[query] >> 1)) * clicks.itemsize)  # type: ignore[call-arg]
                open_searches[still_open] = query
                still_open += left[query] > 1
            num_open = still_open
        for query in range(size):
            if query + ROWS_AHEAD < size:
                prefetch(sums.ctypes.data, found[query + ROWS_AHEAD] * sums.itemsize)  # type: ignore[call-arg]
            if left[query] and clicks[found[query]] < times[base + query]:
                age = _elapsed(clicks[found[query]], times[base + query])
                values[base + query] = sums[found[query]] * np.exp(np.float32(-rate * age))
