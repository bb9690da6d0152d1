"""How much each item had been clicked lately, at any time."""

import tempfile
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from distrib.data.dataset import NANOSECONDS, SplitIndex
from distrib.data.sharing import ALONE, Sharing
from distrib.kernels.conformity import DecayedSums
from distrib.kernels.cpu.conformity import accumulate
from distrib.resources import spill_folder
from distrib.shortage import reserve


class Conformity:
    """Σ w·exp(−(t − t_l)/τ) over an item's clicks with t_l < t, at any time t."""

    def __init__(self, indexes: Sequence[SplitIndex], tau_seconds: float, sharing: Sharing = ALONE) -> None:
        rate = 1 / (tau_seconds * NANOSECONDS)
        self._parts: list[DecayedSums] = []
        for index in indexes:
            assert index.times is not None
            if len(index.times):
                items = sharing.span(np.diff(index.item_offsets))
                offsets = index.item_offsets[items.start : items.stop + 1]
                rows, count = slice(offsets[0], offsets[-1]), offsets[-1] - offsets[0]
                # One float a click grows with the log, so it is mapped like the other indexes.
                with tempfile.TemporaryFile(dir=spill_folder()) as backing:
                    reserve(backing, 4 * count)
                    sums = np.asarray(np.memmap(backing, np.float32, "w+", shape=max(count, 1)))[:count]
                sums[:] = 1 if index.time_weights is None else index.time_weights[rows]
                accumulate(offsets - offsets[0], index.times[rows], rate, sums)
                sums.flags.writeable = False
                self._parts.append(DecayedSums(index.item_offsets, index.times, rate, sharing.joined(sums)))

    def at(self, items: Tensor, times: Tensor) -> Tensor:
        """For items [..., K] at times [...]."""
        values = [part.at(items, times) for part in self._parts]
        return sum(values[1:], values[0])

    def mean_at_clicks(self) -> float:
        """What a click sees, counting itself."""
        sums = [part.sums for part in self._parts]
        return sum(each.sum(dtype=np.float64) for each in sums) / sum(map(len, sums))
