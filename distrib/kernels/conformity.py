"""Exponentially decayed sums over each item's clicks. Times stay integers until they are differences."""

import numpy as np

from distrib.kernels.cache_hints import prefetch
from distrib.kernels.jit import kernel

_SEARCHES_AT_ONCE = 256


@kernel
def _elapsed(earlier: int, later: int) -> float:
    # Unsigned, as two int64 times can be more than 2^63 apart.
    return float(np.uint64(later) - np.uint64(earlier))


@kernel
def add_decayed_counts(offsets: np.ndarray, times: np.ndarray, rate: float, now: int, counts: np.ndarray) -> None:
    for item in range(len(counts)):
        for click in range(offsets[item], offsets[item + 1]):
            counts[item] += np.exp(-rate * _elapsed(times[click], now))


@kernel
def sums_at_clicks(offsets: np.ndarray, times: np.ndarray, rate: float, sums: np.ndarray) -> None:
    for item in range(len(offsets) - 1):
        total = 0.0
        for click in range(offsets[item], offsets[item + 1]):
            if click > offsets[item]:
                total *= np.exp(-rate * _elapsed(times[click - 1], times[click]))
            total += 1
            sums[click] = total


@kernel
def add_sums_at(
    offsets: np.ndarray,
    clicks: np.ndarray,
    sums: np.ndarray,
    rate: float,
    items: np.ndarray,
    times: np.ndarray,
    values: np.ndarray,
) -> None:
    # The binary searches of a block advance a level at a time, so that their cache misses overlap.
    found = np.empty(_SEARCHES_AT_ONCE, np.int64)
    left = np.empty(_SEARCHES_AT_ONCE, np.int64)
    open_searches = np.empty(_SEARCHES_AT_ONCE, np.int64)
    for base in range(0, len(items), _SEARCHES_AT_ONCE):
        size = min(_SEARCHES_AT_ONCE, len(items) - base)
        num_open = 0
        for query in range(size):
            found[query] = offsets[items[base + query]]
            left[query] = offsets[items[base + query] + 1] - found[query]
            prefetch(clicks.ctypes.data, 8 * (found[query] + (left[query] >> 1)))  # type: ignore[call-arg]
            open_searches[num_open] = query
            num_open += left[query] > 1
        while num_open:
            still_open = 0
            for query in open_searches[:num_open]:
                half = left[query] >> 1
                found[query] += half * (clicks[found[query] + half] < times[base + query])
                left[query] -= half
                prefetch(clicks.ctypes.data, 8 * (found[query] + (left[query] >> 1)))  # type: ignore[call-arg]
                open_searches[still_open] = query
                still_open += left[query] > 1
            num_open = still_open
        latest_sums = sums[np.minimum(found[:size], len(sums) - 1)]
        for query in range(size):
            if left[query] and clicks[found[query]] < times[base + query]:
                age = _elapsed(clicks[found[query]], times[base + query])
                values[base + query] += latest_sums[query] * np.exp(np.float32(-rate * age))
