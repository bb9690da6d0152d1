"""SplitMix64, for other kernels and for arrays on the host."""

import numpy as np

from distrib.kernels.cpu.jit import inline_kernel, kernel

GOLDEN, FIRST, SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


@inline_kernel
def scramble(state: int, position: int) -> np.uint64:
    bits = np.uint64(state) + (np.uint64(position) + np.uint64(1)) * np.uint64(GOLDEN)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(FIRST)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(SECOND)
    return bits ^ (bits >> np.uint64(31))


@inline_kernel
def unit(state: int, position: int) -> float:
    return np.int64(scramble(state, position) >> np.uint64(11)) * 2.0**-53  # type: ignore[return-value]


@kernel
def fill_uniform(key: int, streams: np.ndarray, values: np.ndarray) -> None:
    for row in range(len(streams)):
        state = scramble(key, streams[row])
        for position in range(values.shape[1]):
            values[row, position] = unit(state, position)


@kernel
def shuffle(key: int, stream: int, order: np.ndarray) -> None:
    state = scramble(key, stream)
    for last in range(len(order) - 1, 0, -1):
        other = int(unit(state, last) * (last + 1))
        order[last], order[other] = order[other], order[last]
