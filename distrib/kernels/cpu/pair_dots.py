"""u·i and |u|² + |i|² for rows that are named by their places."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrib.errors import UserError
from distrib.kernels.cpu import team
from distrib.kernels.cpu.cache_hints import ROWS_AHEAD, will_read
from distrib.kernels.cpu.jit import float_kernel
from distrib.kernels.forms import array_of


def dots_at(users: Tensor, user_places: Tensor, items: Tensor, item_places: Tensor) -> tuple[Tensor, Tensor]:
    """It never gathers users[user_places] and items[item_places]."""
    if users.shape[1] != items.shape[1] or user_places.shape != item_places.shape[:-1]:
        shapes = [*user_places.shape, users.shape[1]], [*item_places.shape, items.shape[1]]
        raise UserError(f"dots takes users [..., D] and their items [..., K, D], not {shapes[0]} and {shapes[1]}")
    flat_users = user_places.reshape(-1)
    dots, squares = _PairDots.apply(users, flat_users, items, item_places.reshape(len(flat_users), -1))
    return dots.view(item_places.shape), squares.view(item_places.shape)


class _PairDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.arrays = users, _, _, item_places = [array_of(tensor) for tensor in inputs]
        ctx.floats = item_places.size * users.shape[1]
        dots, squares = np.empty(item_places.shape, users.dtype), np.empty(item_places.shape, users.dtype)
        team.run(_dots, [(*ctx.arrays, dots, squares, *part) for part in team.ranges(len(dots), ctx.floats)])
        return torch.from_numpy(dots), torch.from_numpy(squares)

    @staticmethod
    def backward(ctx: Any, by_dot: Tensor, by_square: Tensor) -> tuple[Tensor, None, Tensor, None]:
        users, user_places, items, item_places = ctx.arrays
        user_places = user_places.repeat(item_places.shape[1])
        factors = array_of(by_dot).ravel(), array_of(by_square * 2).ravel()
        by_user, by_item = np.empty_like(users), np.empty_like(items)
        sides = [
            (users, user_places, items, item_places.ravel(), *factors, by_user),
            (items, item_places.ravel(), users, user_places, *factors, by_item),
        ]
        tasks = [(*side, *part) for side in sides for part in team.ranges(len(side[0]), ctx.floats, among=2)]
        team.run(_gradients, tasks, 2 * ctx.floats)
        return torch.from_numpy(by_user), None, torch.from_numpy(by_item), None


@float_kernel
def _dots(
    users: np.ndarray,
    user_places: np.ndarray,
    items: np.ndarray,
    item_places: np.ndarray,
    dots: np.ndarray,
    squares: np.ndarray,
    start: int,
    stop: int,
) -> None:
    size = users.strides[0]
    for row in range(start, stop):
        user, ahead = user_places[row], row + ROWS_AHEAD if row + ROWS_AHEAD < stop else row
        will_read(users.ctypes.data, user_places[ahead] * size, size)
        for pair in range(item_places.shape[1]):
            item = item_places[row, pair]
            will_read(items.ctypes.data, item_places[ahead, pair] * size, size)
            dot = square = users.dtype.type(0)
            for column in range(users.shape[1]):
                u, i = users[user, column], items[item, column]
                dot += u * i
                square += u * u + i * i
            dots[row, pair], squares[row, pair] = dot, square


@float_kernel
def _gradients(
    own: np.ndarray,
    places: np.ndarray,
    others: np.ndarray,
    other_places: np.ndarray,
    by_dot: np.ndarray,
    twice_by_square: np.ndarray,
    total: np.ndarray,
    low: int,
    high: int,
) -> None:
    """One side's gradient, for its rows in [low, high)."""
    size = own.strides[0]
    for place in range(low, high):
        for column in range(own.shape[1]):
            total[place, column] = 0
    for pair in range(len(places)):
        ahead = pair + ROWS_AHEAD if pair + ROWS_AHEAD < len(places) else pair
        if low <= places[ahead] < high:
            will_read(total.ctypes.data, places[ahead] * size, size)
            will_read(own.ctypes.data, places[ahead] * size, size)
            will_read(others.ctypes.data, other_places[ahead] * size, size)
        place, other, cross, itself = places[pair], other_places[pair], by_dot[pair], twice_by_square[pair]
        if low <= place < high:
            for column in range(own.shape[1]):
                total[place, column] += cross * others[other, column] + itself * own[place, column]
