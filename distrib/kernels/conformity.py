"""Exponentially decayed sums over each item's clicks. Times stay integers until they are differences."""

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import index, team
from distrib.kernels.cache_hints import ROWS_AHEAD, prefetch
from distrib.kernels.forms import array_of, use_numba
from distrib.kernels.jit import inline_kernel, kernel

_SEARCHES_AT_ONCE = 256
# What a search costs, in floats of a plain pass.
_FLOATS_A_SEARCH = 128


class DecayedSums:
    """Σ w·exp(−rate·(t − t_l)) over an item's clicks with t_l < t: the sum at its latest such click, decayed."""

    def __init__(
        self, offsets: np.ndarray, clicks: np.ndarray, weights: np.ndarray | None, rate: float, sums: np.ndarray
    ) -> None:
        """`clicks` has each item's times, ascending. It fills `sums` with the float32 sum at each, itself included."""
        sums[:] = 1 if weights is None else weights
        _accumulate(offsets, clicks, rate, sums)
        self.sums, self._offsets, self._clicks, self._rate = sums, offsets, clicks, rate
        self._resident: list[Tensor] = []

    def at(self, items: Tensor, times: Tensor) -> Tensor:
        """For items [..., K] at times [...]."""
        if use_numba(items):
            return self._with_numba(array_of(items).ravel(), array_of(times).repeat(items.shape[-1])).view(items.shape)
        if not self._resident:
            self._resident = self._upload(items.device)
        offsets, clicks, sums, moments, keys = self._resident
        # An item and a time do not fit one key, but an item and the time's place among all the times do.
        wanted = items * (len(moments) + 1) + torch.searchsorted(moments, times).unsqueeze(-1)
        after = torch.searchsorted(keys, wanted)
        latest = (after - 1).clamp(min=0)
        ages = (times.unsqueeze(-1) - clicks[latest]).double()
        ages = ages.where(ages >= 0, ages + 2.0**64)
        return sums[latest] * (ages * -self._rate).float().exp() * (after > offsets[items])

    def _upload(self, device: torch.device) -> list[Tensor]:
        index.check_room(32 * len(self._clicks), device)
        offsets, clicks, sums = (index.upload(each, device) for each in (self._offsets, self._clicks, self.sums))
        moments = clicks.sort().values
        items = torch.arange(len(offsets) - 1, device=device).repeat_interleave(offsets.diff(), output_size=len(clicks))
        return [offsets, clicks, sums, moments, items * (len(moments) + 1) + torch.searchsorted(moments, clicks)]

    def _with_numba(self, items: np.ndarray, times: np.ndarray) -> Tensor:
        values = np.zeros(len(items), np.float32)

        def search(start: int, stop: int) -> None:
            own, scratch = slice(start, stop), np.empty((3, _SEARCHES_AT_ONCE), np.int64)
            _search(self._offsets, self._clicks, self.sums, self._rate, items[own], times[own], values[own], *scratch)

        team.run(search, team.ranges(len(items), len(items) * _FLOATS_A_SEARCH))
        return torch.from_numpy(values)


@inline_kernel
def _elapsed(earlier: int, later: int) -> float:
    # Unsigned, as two int64 times can be more than 2^63 apart.
    return np.float64(np.uint64(later) - np.uint64(earlier))


@kernel
def _accumulate(offsets: np.ndarray, clicks: np.ndarray, rate: float, sums: np.ndarray) -> None:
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
