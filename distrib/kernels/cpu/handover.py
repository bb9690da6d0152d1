"""Hands a step's gradients, through memory that ranks share, to the rank that applies each."""

import numpy as np

from distrib.kernels.cpu.cache_hints import ROWS_AHEAD, prefetch
from distrib.kernels.cpu.jit import float_kernel

# Ranks take the rows in turn, so many at a time that no two write to one cache line of accumulators.
_RUN_BITS = 4


@float_kernel
def leave(
    ids: np.ndarray, gradients: np.ndarray, first: int, bounds: np.ndarray, left_ids: np.ndarray, left: np.ndarray
) -> None:
    """Copies them to the places from `first` on, so that rank r's are [bounds[r], bounds[r + 1])."""
    num_ranks = np.uint32(len(bounds) - 1)
    for rank in range(len(bounds)):
        bounds[rank] = 0
    for row in ids:
        bounds[np.uint32(row >> _RUN_BITS) % num_ranks] += 1
    bounds[0] += first
    for rank in range(1, len(bounds)):
        bounds[rank] += bounds[rank - 1]
    for position in range(len(ids)):
        owner = np.uint32(ids[position] >> _RUN_BITS) % num_ranks
        place = bounds[owner] = bounds[owner] - 1
        left_ids[place] = ids[position]
        for column in range(left.shape[1]):
            left[place, column] = gradients[position, column]


@float_kernel
def add_repeats(bounds: np.ndarray, rank: int, ids: np.ndarray, gradients: np.ndarray, firsts: np.ndarray) -> None:
    """Adds up what was left for this rank, in the senders' order, at each id's first place. Its others become −1.

    `firsts` is scratch with a zero for each row of the table, and is left so.
    """
    for sender in range(len(bounds)):
        stop = bounds[sender, rank + 1]
        for place in range(bounds[sender, rank], stop):
            if place + ROWS_AHEAD < stop:
                prefetch(firsts.ctypes.data, ids[place + ROWS_AHEAD] * firsts.itemsize)  # type: ignore[call-arg]
            first = firsts[ids[place]] - 1
            if first < 0:
                firsts[ids[place]] = place + 1
                continue
            ids[place] = -1
            for column in range(gradients.shape[1]):
                gradients[first, column] += gradients[place, column]
    for sender in range(len(bounds)):
        for place in range(bounds[sender, rank], bounds[sender, rank + 1]):
            if ids[place] >= 0:
                firsts[ids[place]] = 0
