"""Row-wise Adagrad, in place."""

from collections.abc import Sequence

import numpy as np

from distrib.kernels.adagrad import EPSILON, Update
from distrib.kernels.cpu import team
from distrib.kernels.cpu.cache_hints import ROWS_AHEAD, prefetch, will_read
from distrib.kernels.cpu.jit import float_kernel
from distrib.kernels.forms import array_of


def apply_distinct(updates: Sequence[Update]) -> None:
    """For distinct ids with their gradients in one part."""
    tasks = [
        (weights.numpy(), accumulators.numpy(), array_of(ids), array_of(gradients), float(rate), *part)
        for weights, accumulators, rate, ids, (gradients,) in updates
        for part in team.ranges(len(ids), gradients.numel())
    ]
    team.run(apply_rows, tasks, sum(update.gradients[0].numel() for update in updates))


@float_kernel
def apply_rows(
    weights: np.ndarray,
    accumulators: np.ndarray,
    ids: np.ndarray,
    gradients: np.ndarray,
    rate: float,
    start: int,
    stop: int,
) -> None:
    """An id of −1 is skipped."""
    dim, size = weights.shape[1], weights.strides[0]
    for position in range(start, stop):
        if position + ROWS_AHEAD < stop:
            will_read(weights.ctypes.data, ids[position + ROWS_AHEAD] * size, size)
            prefetch(accumulators.ctypes.data, ids[position + ROWS_AHEAD] * accumulators.itemsize)  # type: ignore[call-arg]
        row, square = ids[position], np.float32(0)
        if row < 0:
            continue
        for column in range(dim):
            square += gradients[position, column] * gradients[position, column]
        accumulators[row] += square / np.float32(dim)
        step = np.float32(rate) / (np.sqrt(accumulators[row]) + np.float32(EPSILON))
        for column in range(dim):
            weights[row, column] -= step * gradients[position, column]
