"""Exponentially decayed sums over each item's clicks. Times stay integers until they are differences."""

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import index
from distrib.kernels.cpu.conformity import sums_at
from distrib.kernels.forms import array_of, use_numba


class DecayedSums:
    """Σ w·exp(−rate·(t − t_l)) over an item's clicks with t_l < t: the sum at its latest such click, decayed."""

    def __init__(self, offsets: np.ndarray, clicks: np.ndarray, rate: float, sums: np.ndarray) -> None:
        """`clicks` has each item's times, ascending, and `sums` the sum at each, as `accumulate` leaves it."""
        self.sums, self._offsets, self._clicks, self._rate = sums, offsets, clicks, rate
        self._resident: list[Tensor] = []

    def at(self, items: Tensor, times: Tensor) -> Tensor:
        """For items [..., K] at times [...]."""
        if use_numba(items):
            asked = array_of(items).ravel(), array_of(times).repeat(items.shape[-1])
            values = sums_at(self._offsets, self._clicks, self.sums, self._rate, *asked)
            return torch.from_numpy(values).view(items.shape)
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
