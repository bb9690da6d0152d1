"""The softmax loss over a group's shared negatives. On the CPU each direction is one pass of a kernel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrib.kernels.gather import array_of
from distrib.kernels.jit import tight_kernel
from distrib.kernels.vector_math import MASKED, softmax_in_place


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


@tight_kernel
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
    for group in range(dots.shape[0]):
        columns = column_scales[group]
        for row in range(dots.shape[1]):
            products, masked, values = dots[group, row], seen[group, row], shares[group, row]
            scale = row_scales[group, row]
            for column in range(len(values)):
                logit = products[column] * scale * columns[column]
                values[column] = MASKED if masked[column] else logit
            losses[group, row], to_share, missed[group, row] = softmax_in_place(values, positives[group, row])
            for column in range(len(values)):
                values[column] *= to_share


@tight_kernel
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
