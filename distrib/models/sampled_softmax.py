"""The softmax loss over a group's shared negatives. On the CPU each direction is one pass of a kernel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrib.jit import float_kernel
from distrib.models.gather import array_of


def sampled_softmax(positives: Tensor, dots: Tensor, row_scales: Tensor, column_scales: Tensor, seen: Tensor) -> Tensor:
    """−log softmax of the positive's logit [G, g] among the unseen negatives' logits.

    Those are dots [G, g, N] × row_scales [G, g] × column_scales [G, N]. The scales turn dot products into cosines
    over a temperature, so losses on concatenated vectors can share their matrix products.
    """
    if dots.is_cpu and dots.dtype == torch.float32:
        return _SampledSoftmax.apply(positives, dots, row_scales, column_scales, seen)
    logits = (dots * row_scales.unsqueeze(2) * column_scales.unsqueeze(1)).masked_fill(seen, -torch.inf)
    return -torch.cat([positives.unsqueeze(2), logits], dim=2).log_softmax(2)[..., 0]


class _SampledSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        positives, dots, row_scales, column_scales, seen = map(array_of, inputs)
        losses, shares, missed = np.empty_like(positives), np.empty_like(dots), np.empty_like(positives)
        _forward(positives, dots, row_scales, column_scales, seen.view(np.uint8), losses, shares, missed)
        ctx.arrays = dots, row_scales, column_scales, shares, missed
        return torch.from_numpy(losses)

    @staticmethod
    def backward(ctx: Any, by_loss: Tensor) -> tuple[Tensor | None, ...]:
        dots, row_scales, column_scales, shares, missed = ctx.arrays
        weights = array_of(by_loss)
        by_dot, by_row, by_column = np.empty_like(dots), np.empty_like(row_scales), np.zeros_like(column_scales)
        _backward(weights, dots, row_scales, column_scales, shares, by_dot, by_row, by_column)
        return *map(torch.from_numpy, (-weights * missed, by_dot, by_row, by_column)), None


@float_kernel
def _exp_in_place(values: np.ndarray, shift: np.float32, powers: np.ndarray) -> None:
    """Leaves exp(value − shift) as values × powers, for values up to `shift`. Unlike libm's exp it vectorises."""
    exponents = powers.view(np.int32)
    for column in range(len(values)):
        x = values[column] - shift
        vanishes = x < np.float32(-60)
        x = np.float32(-60) if vanishes else x
        twos = np.floor(x * np.float32(1.4426950408889634) + np.float32(0.5))
        r = x - twos * np.float32(0.6931471805599453)
        series = np.float32(1 / 24) + r * (np.float32(1 / 120) + r * np.float32(1 / 720))
        values[column] = np.float32(1) + r * (
            np.float32(1) + r * (np.float32(0.5) + r * (np.float32(1 / 6) + r * series))
        )
        exponents[column] = 0 if vanishes else (np.int32(twos) + 127) << 23


@float_kernel
def _forward(
    positives: np.ndarray,
    dots: np.ndarray,
    row_scales: np.ndarray,
    column_scales: np.ndarray,
    seen: np.ndarray,
    losses: np.ndarray,
    shares: np.ndarray,
    missed: np.ndarray,
) -> None:
    count = dots.shape[2]
    powers = np.empty(count, np.float32)
    for group in range(dots.shape[0]):
        columns = column_scales[group]
        for row in range(dots.shape[1]):
            products, masked, values = dots[group, row], seen[group, row], shares[group, row]
            scale, positive = row_scales[group, row], positives[group, row]
            for column in range(count):
                logit = products[column] * scale * columns[column]
                values[column] = np.float32(-1e30) if masked[column] else logit
            top = max(positive, _largest(values))
            _exp_in_place(values, top, powers)
            rest = np.float32(0)
            for column in range(count):
                values[column] *= powers[column]
                rest += values[column]
            total = rest + np.exp(positive - top)
            losses[group, row] = np.log(total) + (top - positive)
            missed[group, row] = rest / total
            for column in range(count):
                values[column] /= total


@float_kernel
def _largest(values: np.ndarray) -> np.float32:
    # An integer maximum vectorises. Floats order as their bits do, once the negative ones' magnitudes are flipped.
    bits = values.view(np.int32)
    best = np.int32(-(2**31))
    for column in range(len(bits)):
        best = max(best, np.int32(bits[column] ^ ((bits[column] >> 31) & 0x7FFFFFFF)))
    return np.int32(best ^ ((best >> 31) & 0x7FFFFFFF)).view(np.float32)


@float_kernel
def _backward(
    weights: np.ndarray,
    dots: np.ndarray,
    row_scales: np.ndarray,
    column_scales: np.ndarray,
    shares: np.ndarray,
    by_dot: np.ndarray,
    by_row: np.ndarray,
    by_column: np.ndarray,
) -> None:
    for group in range(dots.shape[0]):
        columns, column_totals = column_scales[group], by_column[group]
        for row in range(dots.shape[1]):
            products, row_shares, target = dots[group, row], shares[group, row], by_dot[group, row]
            scale = weights[group, row] * row_scales[group, row]
            total = np.float32(0)
            for column in range(len(columns)):
                total += row_shares[column] * products[column] * columns[column]
            for column in range(len(columns)):
                target[column] = scale * row_shares[column] * columns[column]
            for column in range(len(columns)):
                column_totals[column] += scale * row_shares[column] * products[column]
            by_row[group, row] = total * weights[group, row]
