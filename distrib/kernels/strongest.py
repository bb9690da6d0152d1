"""Weighted sums of a sparse table's rows, each cut to its largest entries.

Entries are compared by their level, a value's leading bits, which is a step of about 1%. A sum keeps the most levels
that fit, so equal entries stay or go together whatever their ids.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import index
from distrib.kernels.cpu import entries, strongest, team
from distrib.kernels.forms import use_numba

_SUMS_A_TASK = 128
_FLOATS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 30}
# With what `topk` works in, and room for the rest of ranking.
_BYTES_A_FLOAT = 16
_TINY = 1e-30


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Row r has the entries [offsets[r], offsets[r + 1]). Any later row is empty."""

    offsets: np.ndarray  # int64
    ids: np.ndarray  # int32
    values: np.ndarray  # float32, positive
    mask: int = entries.UNPACKED  # or else `ids` hold the values too; see cpu/entries.py
    # Verifies ranges of stored entries before they are read.
    check: Callable[[np.ndarray, np.ndarray], object] | None = None

    def ranges(self, rows: np.ndarray) -> strongest.Ranges:
        starts, stops = self.offsets.take(rows, mode="clip"), self.offsets.take(rows + 1, mode="clip")
        if self.check:
            self.check(starts, stops)
        return strongest.Ranges(self.ids, self.values, starts, stops, self.mask)

    def whole(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self.check:
            self.check(self.offsets[:1], self.offsets[-1:])
        return self.offsets, self.ids, self.values

    def between(self, first: int, last: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and values of the rows [first, last)."""
        offsets, ids, values = self.whole()
        own = slice(offsets[first], offsets[last])
        if self.mask == entries.UNPACKED:
            return ids[own], values[own]
        return ids[own] & self.mask, entries.value_bits(ids[own], self.mask).view(np.float32)

    def unpacked(self, device: torch.device) -> list[Tensor]:
        """The offsets, the ids and the values."""
        offsets, ids, values = (index.upload(array, device) for array in self.whole())
        if self.mask == entries.UNPACKED:
            return [offsets, ids, values]
        return [offsets, ids & self.mask, entries.value_bits(ids, self.mask).view(torch.float32)]


class SparseTable:
    """The sum of one or two layers."""

    def __init__(self, layers: Sequence[SparseRows], num_ids: int) -> None:
        self.layers, self.num_ids = layers, num_ids
        self._resident: dict[str, list[list[Tensor]] | None] = {}

    def strongest(
        self, offsets: Any, owners: Any, rows: Any, weights: Any, limit: int, with_own: bool = True
    ) -> tuple[Any, Any]:
        """Ids and values [sums, limit], in no order, of Σ weight × the table's row. The id −1 with the value 0 pads.

        Sum s has the `rows` [offsets[s], offsets[s + 1]), whose `owners` are s. Their own ids stay only `with_own`.
        All are tensors, or all NumPy arrays.
        """
        if isinstance(weights, np.ndarray):
            return self._on_host(offsets, rows, weights.astype(np.float32), limit, with_own)
        if use_numba(weights) or (layers := self._on(weights.device)) is None:
            found = self._on_host(offsets.cpu().numpy(), rows.cpu().numpy(), weights.cpu().numpy(), limit, with_own)
            return torch.from_numpy(found[0]).to(rows.device), torch.from_numpy(found[1]).to(rows.device)
        count, most = offsets.shape[0] - 1, _FLOATS_AT_ONCE[rows.device.type]
        if count == 1:
            return self._on_device(layers, 1, owners, rows, weights, limit, with_own)
        most = int(min(most, index.free_bytes(rows.device) / _BYTES_A_FLOAT))
        step, parts = max(1, most // (self.num_ids + self._width * len(rows) // max(count, 1) * 8)), []
        bounds = [*offsets[:-1:step].tolist(), len(rows)]
        for first, start, stop in zip(range(0, count, step), bounds, bounds[1:], strict=False):
            own = owners[start:stop] - first, rows[start:stop], weights[start:stop]
            parts.append(self._on_device(layers, min(step, count - first), *own, limit, with_own))
        parts = parts or [(rows.new_zeros((0, limit)), weights.new_zeros((0, limit)))]
        return torch.cat([ids for ids, _ in parts]), torch.cat([values for _, values in parts])

    def _on_host(
        self, offsets: np.ndarray, rows: np.ndarray, weights: np.ndarray, limit: int, with_own: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        count, layers = len(offsets) - 1, [layer.ranges(rows) for layer in self.layers]
        left_out = np.full(len(rows), -1) if with_own else rows.astype(np.int64, copy=False)
        if count <= _SUMS_A_TASK:
            return strongest.sums(offsets, weights, left_out, layers, self.num_ids, limit)
        ids, values = np.empty((count, limit), np.int32), np.empty((count, limit), np.float32)

        def work(some: slice) -> None:
            bounds = offsets[some.start : some.stop + 1]
            strongest.sums(bounds, weights, left_out, layers, self.num_ids, limit, (ids[some], values[some]))

        team.run(work, [[slice(first, first + _SUMS_A_TASK)] for first in range(0, count, _SUMS_A_TASK)])
        return ids, values

    def _on_device(
        self,
        layers: list[list[Tensor]],
        count: int,
        owners: Tensor,
        rows: Tensor,
        weights: Tensor,
        limit: int,
        with_own: bool,
    ) -> tuple[Tensor, Tensor]:
        # Past the ids come a place for what is no id, and enough zeros to choose from.
        size = max(self.num_ids, limit) + 1
        sums, firsts = weights.new_zeros(count * size), owners * size
        for offsets, ids, values in layers:
            starts, stops = (offsets[each.clamp(max=offsets.shape[0] - 1)] for each in (rows, rows + 1))
            if torch.compiler.is_exporting():
                # A graph serves one user and needs no fixed shapes, so it does not read the padding.
                parts, places = _spread(starts, (stops - starts) * (weights > 0))
                sums = sums.scatter_add(0, ids[places].long(), values[places] * weights[parts])
                continue
            places = starts.unsqueeze(1) + torch.arange(self._width, device=rows.device)
            is_entry, places = places < stops.unsqueeze(1), places.clamp(max=ids.shape[0] - 1)
            terms = values[places] * weights.unsqueeze(1) * is_entry
            sums = sums.scatter_add_(0, (firsts.unsqueeze(1) + ids[places]).flatten(), terms.flatten())
        if not with_own:
            sums = sums.scatter_(0, firsts + rows.clamp(max=size - 1), torch.zeros_like(weights))
        values, ids = sums.view(count, size).topk(limit + 1)
        left_behind = values[:, limit:].clamp(min=_TINY)
        level = torch.pow(2.0, left_behind.log2().floor() - strongest.FRACTION_BITS)
        fits = values[:, :limit] >= ((left_behind / level).floor() + 1) * level
        return ids[:, :limit].where(fits, -1), values[:, :limit] * fits

    def _on(self, device: torch.device) -> list[list[Tensor]] | None:
        """None where the device has no room for the table."""
        if device.type not in self._resident:
            self._resident[device.type], layers = None, [layer for layer in self.layers if len(layer.ids)]
            with suppress(index.IndexTooLarge):
                index.check_room(sum(layer.offsets.nbytes + 2 * layer.ids.nbytes for layer in layers), device)
                self._resident[device.type] = [layer.unpacked(device) for layer in layers]
        return self._resident[device.type]

    @cached_property
    def _width(self) -> int:
        return max(int(np.diff(layer.offsets).max(initial=1)) for layer in self.layers)


def _spread(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For every entry of these ranges: which range it is in, and its own place."""
    ends = lengths.cumsum(0)
    count: Any = lengths.sum().item()
    torch._check(count >= 0)
    parts = ends.new_zeros(count + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]
    return parts, (starts + lengths - ends)[parts] + torch.arange(count)
