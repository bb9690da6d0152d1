"""Exponentially decayed sums over each item's clicks. Times stay integers until they are differences."""

import tempfile
from collections.abc import Sequence

import numpy as np

from distrib.cache_hints import will_read
from distrib.data.dataset import NANOSECONDS, SplitIndex
from distrib.jit import kernel

_SEARCHES_AT_ONCE = 256


class Conformity:
    """Σ exp(−(t − t_l)/τ) over an item's clicks with t_l < t, at any time t."""

    def __init__(self, indexes: Sequence[SplitIndex], tau_seconds: float) -> None:
        self._rate = 1 / (tau_seconds * NANOSECONDS)
        self._parts = []
        for index in indexes:
            assert index.times is not None
            if len(index.times):
                # One float a click grows with the log, so it is mapped like the other indexes.
                with tempfile.TemporaryFile() as backing:
                    sums = np.asarray(np.memmap(backing, np.float32, "w+", shape=len(index.times)))
                _sums_at_clicks(index.item_offsets, index.times, self._rate, sums)
                self._parts.append((index.item_offsets, index.times, sums))

    def at(self, items: np.ndarray, times: np.ndarray) -> np.ndarray:
        """For items [..., K] at times [...]."""
        values = np.zeros(items.size, np.float32)
        repeated = np.repeat(times.ravel(), items.shape[-1])
        for offsets, clicks, sums in self._parts:
            _add_sums_at(offsets, clicks, sums, self._rate, items.ravel(), repeated, values)
        return values.reshape(items.shape)

    def mean_at_clicks(self) -> float:
        """What a click sees, counting itself."""
        return sum(sums.sum(dtype=np.float64) for *_, sums in self._parts) / sum(len(p[2]) for p in self._parts)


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
def _sums_at_clicks(offsets: np.ndarray, times: np.ndarray, rate: float, sums: np.ndarray) -> None:
    for item in range(len(offsets) - 1):
        total = 0.0
        for click in range(offsets[item], offsets[item + 1]):
            if click > offsets[item]:
                total *= np.exp(-rate * _elapsed(times[click - 1], times[click]))
            total += 1
            sums[click] = total


@kernel
def _add_sums_at(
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
            will_read(clicks, found[query] + (left[query] >> 1), 1)
            open_searches[num_open] = query
            num_open += left[query] > 1
        while num_open:
            still_open = 0
            for query in open_searches[:num_open]:
                half = left[query] >> 1
                found[query] += half * (clicks[found[query] + half] < times[base + query])
                left[query] -= half
                will_read(clicks, found[query] + (left[query] >> 1), 1)
                open_searches[still_open] = query
                still_open += left[query] > 1
            num_open = still_open
        latest_sums = sums[np.minimum(found[:size], len(sums) - 1)]
        for query in range(size):
            if left[query] and clicks[found[query]] < times[base + query]:
                age = _elapsed(clicks[found[query]], times[base + query])
                values[base + query] += latest_sums[query] * np.exp(np.float32(-rate * age))
