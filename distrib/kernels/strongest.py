"""Weighted sums of sparse vectors, each cut to its largest entries.

Entries are compared by their level, a value's leading bits, which is a step of about 1%. A sum keeps the most levels
that fit, so equal entries stay or go together whatever their ids.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import byte_products
from distrib.kernels.cache_hints import prefetch, will_read
from distrib.kernels.jit import inline_kernel, kernel
from distrib.kernels.vector_math import eight_places

_DROPPED_BITS = 17
_NUM_LEVELS = 1 << (31 - _DROPPED_BITS)
_ENTRIES_AT_ONCE = 1 << 24
# Finding an entry's sum again costs as much as passing over this many ids.
_IDS_AN_ENTRY = 3
_LANES_FOR_A_PLACE, _WORD = 4, 64
_PARTS_AHEAD = 4


class Parts(NamedTuple):
    """Sum s has the parts [offsets[s], offsets[s + 1]). A part is a range of the entries, times a weight."""

    offsets: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    weights: np.ndarray  # float32, not negative, as the entries' values are
    left_out: np.ndarray  # an id that the part's sum must not hold, or −1


def on_host(
    parts: Parts, ids: np.ndarray, values: np.ndarray, num_ids: int, limit: int, id_shift: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Ids and values [sums, limit], in no order, on one thread. The id −1 with the value 0 pads.

    `ids` are int32, and are stored `id_shift` too high.
    """
    shape = len(parts.offsets) - 1, limit
    best_ids, best_values = np.empty(shape, np.int32), np.empty(shape, np.float32)
    offsets, starts, stops, left_out = (np.array(each, np.int64) for each in (*parts[:3], parts.left_out))
    ids, values = ids.view(), values.view()
    # Mapped or not, the kernel is then compiled once.
    ids.flags.writeable = values.flags.writeable = False
    spare = _spare_scratch(num_ids, limit)
    try:
        scratch = spare.pop()
    except IndexError:
        scratch = _new_scratch(num_ids, limit)
    _sum(
        offsets, starts, stops, parts.weights, left_out, ids, values, id_shift, num_ids, *scratch, best_ids, best_values
    )
    spare.append(scratch)
    return best_ids, best_values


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


@lru_cache(maxsize=2)
def _spare_scratch(num_ids: int, limit: int) -> list[tuple[np.ndarray, ...]]:
    """Making it anew would take longer than one user's sum."""
    return []


def _new_scratch(num_ids: int, limit: int) -> tuple[np.ndarray, ...]:
    lanes = -(-_LANES_FOR_A_PLACE * limit // _WORD) * _WORD
    room = num_ids + 1 + lanes
    return np.zeros((2, room), np.float32), np.empty((2, room), np.int32), np.empty((3, room), np.int16)


@kernel
def _sum(
    offsets: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    weights: np.ndarray,
    left_out: np.ndarray,
    ids: np.ndarray,
    values: np.ndarray,
    id_shift: int,
    num_ids: int,
    floats: np.ndarray,
    integers: np.ndarray,
    shorts: np.ndarray,
    best_ids: np.ndarray,
    best_values: np.ndarray,
) -> None:
    """`sums` is zero between rows, and its place `num_ids` takes whatever is no id."""
    sums, met, met_ids, chosen = floats[0], floats[1], integers[0], integers[1]
    levels, tops, chosen_levels = shorts[0], shorts[1], shorts[2]
    limit, lanes, ids_at, values_at = best_ids.shape[1], len(sums) - num_ids - 1, ids.ctypes.data, values.ctypes.data
    for row in range(len(best_ids)):
        count = 0
        for part in range(offsets[row], offsets[row + 1]):
            entry, stop, weight = np.uint64(starts[part]), np.uint64(stops[part]), weights[part]
            count += stops[part] - starts[part]
            ahead = 4 * starts[min(part + _PARTS_AHEAD, len(starts) - 1)]
            will_read(ids_at, ahead, 128)
            will_read(values_at, ahead, 128)
            ahead = 4 * starts[min(part + 1, len(starts) - 1)] + 128
            # A processor in a virtual machine often holds each load until it knows where earlier stores go.
            while entry + np.uint64(8) <= stop:
                prefetch(ids_at, ahead)  # type: ignore[call-arg]
                prefetch(values_at, ahead)  # type: ignore[call-arg]
                ahead += 32
                for target in eight_places(ids, entry, id_shift, num_ids):
                    sums[target] += weight * values[entry]
                    entry += np.uint64(1)
            while entry < stop:
                sums[min(np.uint64(ids[entry] - id_shift), np.uint64(num_ids))] += weight * values[entry]
                entry += np.uint64(1)
        for part in range(offsets[row], offsets[row + 1]):
            sums[left_out[part]] = 0
        sums[num_ids] = 0
        # Few entries are met again one by one, and the first of an id takes its sum.
        is_sparse = count * _IDS_AN_ENTRY < num_ids
        if is_sparse:
            place = np.uint64(0)
            for part in range(offsets[row], offsets[row + 1]):
                for entry in range(np.uint64(starts[part]), np.uint64(stops[part])):
                    met_ids[place] = ids[entry]
                    place += np.uint64(1)
            for place in range(count, count + 8):
                met_ids[place] = id_shift + num_ids
            place = np.uint64(0)
            while place < np.uint64(count):
                for target in eight_places(met_ids, place, id_shift, num_ids):
                    met[place], sums[target] = sums[target], 0
                    place += np.uint64(1)
        found, count = (met, count) if is_sparse else (sums, num_ids)
        end = -(-count // lanes) * lanes
        for place in range(np.uint64(count), np.uint64(end)):
            found[place] = 0
        # More than `limit` lanes reach the floor, so only the few entries above it are left to choose from.
        bits = found.view(np.int32)
        for lane in range(np.uint64(lanes)):
            tops[lane] = 0
        for first in range(0, end, lanes):
            for lane in range(np.uint64(lanes)):
                level = np.int16(bits[np.uint64(first) + lane] >> _DROPPED_BITS)
                levels[np.uint64(first) + lane], tops[lane] = level, max(tops[lane], level)
        floor, above = _level_past(tops, lanes, limit), 0
        for first in range(0, count, _WORD):
            marks = byte_products.at_least(levels.ctypes.data + 2 * first, floor + 1)  # type: ignore[call-arg]
            while marks:
                chosen[above] = first + byte_products.lowest_bit(marks)  # type: ignore[call-arg]
                marks, above = marks & (marks - 1), above + 1
        for number in range(above):
            chosen_levels[number] = levels[chosen[number]]
        floor, kept = _level_past(chosen_levels, above, limit), 0
        for number in range(above):
            if chosen_levels[number] > floor:
                target = met_ids[chosen[number]] - id_shift if is_sparse else chosen[number]
                best_ids[row, kept], best_values[row, kept] = target, found[chosen[number]]
                kept += 1
        for number in range(kept, limit):
            best_ids[row, number], best_values[row, number] = -1, 0
        for place in range(np.uint64(0 if is_sparse else num_ids)):
            sums[place] = 0


@inline_kernel
def _level_past(levels: np.ndarray, count: int, limit: int) -> int:
    """The highest level that more than `limit` of the first `count` reach, or 0."""
    found, step = 0, _NUM_LEVELS // 2 if count > limit else 0
    while step:
        reaching, tried = np.int32(0), np.int16(found + step)
        for place in range(np.uint64(count)):
            reaching = np.int32(reaching + (levels[place] >= tried))
        found, step = found + step * (reaching > limit), step // 2
    return found
