"""Differentiable reads of a step's distinct rows. On the CPU they are kernels, as PyTorch's sort before they add."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrib.kernels.cache_hints import ROWS_AHEAD, will_read
from distrib.kernels.jit import kernel, tight_kernel


def take(rows: Tensor, places: Tensor) -> Tensor:
    """rows[places]"""
    flat = places.reshape(-1)
    taken = _Take.apply(rows, flat) if rows.is_cpu else rows.index_select(0, flat)
    return taken.view(*places.shape, rows.shape[1])


def read_rows(table: Tensor, places: Tensor) -> Tensor:
    """table[places], with no gradient."""
    if not table.is_cpu:
        return table.index_select(0, places)
    rows = table.new_empty(len(places), table.shape[1])
    copy_rows(table.numpy(), array_of(places), rows.numpy())
    return rows


def pair_dots(users: Tensor, user_places: Tensor, items: Tensor, item_places: Tensor) -> tuple[Tensor, Tensor]:
    """For users [...] and their items [..., K]: u·i and |u|² + |i|², both [..., K]."""
    if users.is_cpu:
        flat_users = user_places.reshape(-1)
        dots, squares = _PairDots.apply(users, flat_users, items, item_places.reshape(len(flat_users), -1))
        return dots.view(item_places.shape), squares.view(item_places.shape)
    dots = (take(users, user_places).unsqueeze(-2) * take(items, item_places)).sum(-1)
    user_squares, item_squares = users.square().sum(1, keepdim=True), items.square().sum(1, keepdim=True)
    return dots, take(user_squares, user_places) + take(item_squares, item_places).squeeze(-1)


def array_of(tensor: Tensor) -> np.ndarray:
    """What a kernel takes: one memory layout, so that it is compiled once and vectorised."""
    return tensor.detach().contiguous().numpy()


@kernel
def distinct(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in order of appearance, and each id's place among them."""
    limit = ids.max() + 1 if len(ids) else 1
    bits = 1
    while (1 << bits) < min(2 * len(ids), limit):
        bits += 1
    hashed = (1 << bits) < limit
    slots = np.full(1 << bits, -1, np.int32)
    found = np.empty(len(ids), np.int64)
    places = np.empty(len(ids), np.int64)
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
    return found[:count], places


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor) -> Tensor:
        ctx.places, ctx.shape = places, rows.shape
        return rows.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.new_zeros(ctx.shape)
        add_rows(total.numpy(), array_of(ctx.places), array_of(gradient))
        return total, None


@tight_kernel
def copy_rows(table: np.ndarray, places: np.ndarray, rows: np.ndarray) -> None:
    for position in range(len(places)):
        will_read(table, places[min(position + ROWS_AHEAD, len(places) - 1)], 1)
        target, source = rows[position], table[places[position]]
        for column in range(len(source)):
            target[column] = source[column]


@tight_kernel
def add_rows(total: np.ndarray, places: np.ndarray, rows: np.ndarray) -> None:
    for position in range(len(places)):
        target, source = total[places[position]], rows[position]
        for column in range(len(source)):
            target[column] += source[column]


class _PairDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.arrays = [array_of(tensor) for tensor in inputs]
        dots, squares = inputs[0].new_empty(inputs[3].shape), inputs[0].new_empty(inputs[3].shape)
        _pair_dots(*ctx.arrays, dots.numpy(), squares.numpy())
        return dots, squares

    @staticmethod
    def backward(ctx: Any, by_dot: Tensor, by_square: Tensor) -> tuple[Tensor, None, Tensor, None]:
        by_user, by_item = by_dot.new_zeros(ctx.arrays[0].shape), by_dot.new_zeros(ctx.arrays[2].shape)
        _pair_gradients(*ctx.arrays, array_of(by_dot), array_of(by_square * 2), by_user.numpy(), by_item.numpy())
        return by_user, None, by_item, None


@tight_kernel
def _pair_dots(
    users: np.ndarray,
    user_places: np.ndarray,
    items: np.ndarray,
    item_places: np.ndarray,
    dots: np.ndarray,
    squares: np.ndarray,
) -> None:
    for row in range(len(user_places)):
        user = users[user_places[row]]
        for pair in range(item_places.shape[1]):
            item = items[item_places[row, pair]]
            dot = square = users.dtype.type(0)
            for column in range(len(user)):
                dot += user[column] * item[column]
                square += user[column] * user[column] + item[column] * item[column]
            dots[row, pair], squares[row, pair] = dot, square


@tight_kernel
def _pair_gradients(
    users: np.ndarray,
    user_places: np.ndarray,
    items: np.ndarray,
    item_places: np.ndarray,
    by_dot: np.ndarray,
    twice_by_square: np.ndarray,
    by_user: np.ndarray,
    by_item: np.ndarray,
) -> None:
    for row in range(len(user_places)):
        user, user_total = users[user_places[row]], by_user[user_places[row]]
        for pair in range(item_places.shape[1]):
            item, item_total = items[item_places[row, pair]], by_item[item_places[row, pair]]
            cross, own = by_dot[row, pair], twice_by_square[row, pair]
            for column in range(len(user)):
                user_total[column] += cross * item[column] + own * user[column]
            for column in range(len(user)):
                item_total[column] += cross * user[column] + own * item[column]
