"""Reads of rows and their gradients. PyTorch's CPU forms sort before they add, and wait for each cache miss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from distrib.kernels.cpu import pair_dots, team
from distrib.kernels.cpu.cache_hints import ROWS_AHEAD, will_read
from distrib.kernels.cpu.jit import float_kernel, kernel
from distrib.kernels.forms import array_of


def copied(tables: Sequence[Tensor], places: Sequence[Tensor]) -> list[Tensor]:
    """table[places] for each table."""
    found = [np.empty((1, len(own), table.shape[1]), np.float32) for table, own in zip(tables, places, strict=True)]
    tasks = [
        (table.numpy(), array_of(own)[None], rows, *part)
        for table, own, rows in zip(tables, places, found, strict=True)
        for part in team.ranges(len(own), rows.size)
    ]
    team.run(copy_rows, tasks, sum(rows.size for rows in found))
    return [torch.from_numpy(rows[0]) for rows in found]


def distinct_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in order of appearance, and each id's place among them."""
    limit = int(ids.max(initial=0)) + 1
    bits = min(2 * len(ids) + 1, limit).bit_length()
    found, places = np.empty((2, len(ids)), np.int64)
    count = _distinct(ids, bits, (1 << bits) < limit, np.full(1 << bits, -1, np.int32), found, places)
    return found[:count], places


@kernel
def _distinct(
    ids: np.ndarray, bits: int, hashed: bool, slots: np.ndarray, found: np.ndarray, places: np.ndarray
) -> int:
    count = 0
    for position in range(len(ids)):
        slot = wanted = ids[position]
        if hashed:
            slot = ((wanted * 2654435761) & 0xFFFFFFFF) >> (32 - bits)
            while slots[slot] >= 0 and found[slots[slot]] != wanted:
                slot = (slot + 1) & ((1 << bits) - 1)
        is_new = slots[slot] < 0
        found[count] = wanted
        places[position] = slots[slot] = count if is_new else slots[slot]
        count += is_new
    return count


class Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor) -> Tensor:
        ctx.places, ctx.shape = array_of(places)[None], rows.shape
        return rows.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.new_zeros(ctx.shape)
        arguments = total.numpy(), ctx.places, array_of(gradient)[None], 0, len(gradient)
        team.run(add_rows, [(*arguments, *part) for part in team.ranges(len(total), gradient.numel())])
        return total, None


class Bags(torch.autograd.Function):
    """One function for several bags, since autograd would fill and add a gradient of all the rows for each."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, *places_and_weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(rows, *places_and_weights)
        return tuple(
            embedding_bag(places, rows.detach().contiguous(), mode="sum", per_sample_weights=weights.detach())
            for places, weights in zip(places_and_weights[::2], places_and_weights[1::2], strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, *saved = ctx.saved_tensors
        bags = list(zip(saved[::2], saved[1::2], gradients, strict=True))
        total = rows.new_empty(rows.shape)
        arrays = [[*map(array_of, bag)] for bag in bags]

        def spread(sums: np.ndarray, low: int, high: int) -> None:
            sums[low:high] = 0
            for own in arrays:
                _spread(sums, *own, low, high)

        floats = sum(places.numel() for places, _, _ in bags) * rows.shape[1]
        team.run(spread, [(total.numpy(), *part) for part in team.ranges(len(rows), floats)])
        found: list = [total]
        for places, _, gradient in bags:
            found += [None, None]
            if ctx.needs_input_grad[len(found) - 1]:
                found[-1], _ = pair_dots.dots_at(gradient, torch.arange(len(gradient)), rows, places)
        return tuple(found)


@float_kernel
def copy_rows(table: np.ndarray, places: np.ndarray, rows: np.ndarray, start: int, stop: int) -> None:
    """rows[:, start:stop] = table[places[:, start:stop]]"""
    size = table.strides[0]
    for group in range(len(places)):
        for position in range(start, stop):
            if position + ROWS_AHEAD < stop:
                will_read(table.ctypes.data, places[group, position + ROWS_AHEAD] * size, size)
            place = places[group, position]
            for column in range(table.shape[1]):
                rows[group, position, column] = table[place, column]


@float_kernel
def add_rows(
    total: np.ndarray, places: np.ndarray, rows: np.ndarray, start: int, stop: int, low: int, high: int
) -> None:
    """total[places[:, start:stop]] += rows[:, start:stop], for the places in [low, high)."""
    for group in range(len(places)):
        for position in range(start, stop):
            place = places[group, position]
            if low <= place < high:
                for column in range(total.shape[1]):
                    total[place, column] += rows[group, position, column]


@float_kernel
def _spread(total: np.ndarray, places: np.ndarray, weights: np.ndarray, rows: np.ndarray, low: int, high: int) -> None:
    for row in range(len(places)):
        for member in range(places.shape[1]):
            place, weight = places[row, member], weights[row, member]
            if low <= place < high and weight != 0:
                for column in range(total.shape[1]):
                    total[place, column] += weight * rows[row, column]
