"""How much each item had been clicked lately, at any time."""

import tempfile
from collections.abc import Sequence

import numpy as np

from distrib.data.dataset import NANOSECONDS, SplitIndex
from distrib.kernels.conformity import add_sums_at, sums_at_clicks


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
                sums_at_clicks(index.item_offsets, index.times, self._rate, sums)
                self._parts.append((index.item_offsets, index.times, sums))

    def at(self, items: np.ndarray, times: np.ndarray) -> np.ndarray:
        """For items [..., K] at times [...]."""
        values = np.zeros(items.size, np.float32)
        repeated = np.repeat(times.ravel(), items.shape[-1])
        for offsets, clicks, sums in self._parts:
            add_sums_at(offsets, clicks, sums, self._rate, items.ravel(), repeated, values)
        return values.reshape(items.shape)

    def mean_at_clicks(self) -> float:
        """What a click sees, counting itself."""
        return sum(sums.sum(dtype=np.float64) for *_, sums in self._parts) / sum(len(p[2]) for p in self._parts)
