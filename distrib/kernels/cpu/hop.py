"""One hop of sampled LightGCN."""

import numpy as np

from distrib.kernels.cpu import randomness
from distrib.kernels.cpu.cache_hints import ROWS_AHEAD, prefetch
from distrib.kernels.cpu.jit import kernel


@kernel
def extend_paths(
    offsets: np.ndarray,
    neighbours: np.ndarray,
    scales: np.ndarray,
    other_scales: np.ndarray,
    nodes: np.ndarray,
    weights: np.ndarray,
    key: int,
    ends: np.ndarray,
    extended: np.ndarray,
) -> None:
    """Reads that miss the cache have passes of their own, where they overlap."""
    fan_out = ends.shape[1]
    for path in range(len(nodes)):
        if path + ROWS_AHEAD < len(nodes):
            prefetch(offsets.ctypes.data, nodes[path + ROWS_AHEAD] * offsets.itemsize)  # type: ignore[call-arg]
            prefetch(scales.ctypes.data, nodes[path + ROWS_AHEAD] * scales.itemsize)  # type: ignore[call-arg]
        start = offsets[nodes[path]]
        degree = offsets[nodes[path] + 1] - start
        count = max(1, min(degree, fan_out))
        phase = int(randomness.unit(key, nodes[path]) * degree)
        weight = weights[path] * scales[nodes[path]] * degree / count
        for draw in range(fan_out):
            ends[path, draw] = min(start + (phase + min(draw, count - 1) * degree) // count, len(neighbours) - 1)
            extended[path, draw] = weight if draw < count else 0
    for path in range(len(nodes)):
        for draw in range(fan_out):
            ends[path, draw] = neighbours[ends[path, draw]]
    for path in range(len(nodes)):
        for draw in range(fan_out):
            extended[path, draw] *= other_scales[ends[path, draw]]
