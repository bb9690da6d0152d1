"""Weighted sums of sparse vectors, each cut to its largest entries.

Entries are compared by their level, a value's leading bits, which is a step of about 1%. A sum keeps the most levels
that fit, so equal entries stay or go together whatever their ids.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import team
from distrib.kernels.jit import kernel

_DROPPED_BITS = 17
_NUM_LEVELS = 1 << (31 - _DROPPED_BITS)
_ENTRIES_AT_ONCE = 1 << 24


class Parts(NamedTuple):
    """Sum s has the parts [offsets[s], offsets[s + 1]). A part is a range of the entries, times a weight."""

    offsets: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    weights: np.ndarray  # float32, not negative, as the entries' values are
    left_out: np.ndarray  # an id that the part's sum must not hold, or −1


def on_host(parts: Parts, ids: np.ndarray, values: np.ndarray, num_ids: int, limit: int) -> tuple[Tensor, Tensor]:
    """Ids and values [sums, limit], in no order. The id −1 with the value 0 pads."""
    count = len(parts.offsets) - 1
    best_ids, best_values = np.full((count, limit), -1, np.int32), np.zeros((count, limit), np.float32)
    offsets, starts, stops, left_out = (np.array(each, np.int64) for each in (*parts[:3], parts.left_out))
    ids, values = ids.view(), values.view()
    # Mapped or not, the kernel is then compiled once.
    ids.flags.writeable = values.flags.writeable = False

    def work(first: int, last: int) -> None:
        sums, touched = np.zeros(num_ids + 1, np.float32), np.empty(num_ids + 1, np.int32)
        scratch = sums, sums.view(np.int32), touched, np.zeros(_NUM_LEVELS, np.int32)
        own = offsets[first : last + 1], starts, stops, parts.weights, left_out
        _sum(*own, ids, values, *scratch, best_ids[first:last], best_values[first:last])

    team.run(work, team.ranges(count, int((stops - starts).sum())))
    return torch.from_numpy(best_ids), torch.from_numpy(best_values)


def on_device(parts: Parts, ids: Tensor, values: Tensor, num_ids: int, limit: int) -> tuple[Tensor, Tensor]:
    """The tensor form of `on_host`, for parts of one length."""
    count, width = len(parts.offsets) - 1, int((parts.stops - parts.starts).max(initial=1))
    best_ids, best_values = ids.new_full((count, limit), -1), values.new_zeros((count, limit))
    owners = np.repeat(np.arange(count), np.diff(parts.offsets))
    edges = np.unique(parts.offsets[owners[:: max(1, _ENTRIES_AT_ONCE // width)]])
    for some in np.split(np.arange(len(owners)), edges[1:]):
        owner, start, weight, left_out = (
            torch.from_numpy(each[some]).to(ids.device)
            for each in (owners, parts.starts, parts.weights, parts.left_out)
        )
        places = start[:, None] + torch.arange(width, device=ids.device)
        keys, terms = owner[:, None] * num_ids + ids[places], weight[:, None] * values[places]
        kept = (terms > 0) & ~torch.isin(keys, (owner * num_ids + left_out)[left_out >= 0])
        summed = torch.sparse_coo_tensor(keys[kept][None], terms[kept], (count * num_ids,), check_invariants=False)
        keys, sums = (summed := summed.coalesce()).indices()[0], summed.values()
        levels = (sums.view(torch.int32) >> _DROPPED_BITS).long()
        rungs, order = (keys // num_ids * _NUM_LEVELS + (_NUM_LEVELS - 1 - levels)).sort(stable=True)
        owner = rungs // _NUM_LEVELS
        first = torch.searchsorted(owner, owner)
        fits = torch.searchsorted(rungs, rungs, right=True) - first <= limit
        at = owner[fits], (torch.arange(len(order), device=ids.device) - first)[fits]
        best_ids[at], best_values[at] = (keys[order[fits]] % num_ids).to(ids.dtype), sums[order[fits]]
    return best_ids, best_values


@kernel
def _sum(
    offsets: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    weights: np.ndarray,
    left_out: np.ndarray,
    ids: np.ndarray,
    values: np.ndarray,
    sums: np.ndarray,
    bits: np.ndarray,
    touched: np.ndarray,
    at_level: np.ndarray,
    best_ids: np.ndarray,
    best_values: np.ndarray,
) -> None:
    """`bits` views `sums`, whose last place takes the id −1. Both, and `at_level`, are zero between sums."""
    for row in range(len(best_ids)):
        count = 0
        for part in range(offsets[row], offsets[row + 1]):
            weight = weights[part]
            for entry in range(np.uint64(starts[part]), np.uint64(stops[part])):
                target = ids[entry]
                before = sums[target]
                sums[target] = after = before + weight * values[entry]
                touched[np.uint64(count)] = target
                count += (before == 0) & (after > 0)
        for part in range(offsets[row], offsets[row + 1]):
            sums[left_out[part]] = 0
        top = floor = 0
        if count > best_ids.shape[1]:
            for place in range(count):
                level = bits[touched[place]] >> _DROPPED_BITS
                at_level[level] += 1
                top = max(top, level)
            floor, above = top, at_level[top]
            while floor and above <= best_ids.shape[1]:
                floor -= 1
                above += at_level[floor]
        kept = 0
        for place in range(count):
            target = touched[place]
            level = bits[target] >> _DROPPED_BITS
            if level > floor:
                best_ids[row, kept], best_values[row, kept] = target, sums[target]
                kept += 1
            at_level[level], sums[target] = 0, 0
