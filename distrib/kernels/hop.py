"""One hop of sampled LightGCN: evenly spaced neighbours from a random start, each with the same chance and none twice.

A node with too few neighbours repeats its last one, with no weight.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import randomness
from distrib.kernels.cache_hints import ROWS_AHEAD, prefetch
from distrib.kernels.forms import array_of, use_numba
from distrib.kernels.index import Index
from distrib.kernels.jit import kernel


class Edges(NamedTuple):
    """From one side of the graph to the other."""

    offsets: Index
    neighbours: Index  # never empty
    scales: Index  # 1 / √degree
    other_scales: Index


def extend(edges: Edges, nodes: Tensor, weights: Tensor, fan_out: int, key: Tensor) -> tuple[Tensor, Tensor]:
    """From the ends and weights of paths [roots, P] to those of paths one hop longer [roots, P × fan_out]."""
    if use_numba(nodes):
        ends, extended = (np.empty((nodes.numel(), fan_out), kind) for kind in (np.int64, np.float32))
        paths = array_of(nodes).ravel(), array_of(weights).ravel()
        _extend(*(index.array for index in edges), *paths, int(key), ends, extended)
        return torch.from_numpy(ends).view(len(nodes), -1), torch.from_numpy(extended).view(len(nodes), -1)
    nodes = nodes.unsqueeze(2)
    starts = edges.offsets[nodes]
    degrees = edges.offsets[nodes + 1] - starts
    counts, draws = degrees.clamp(1, fan_out), torch.arange(fan_out, device=nodes.device)
    phases = (randomness.unit_tensor(key, nodes) * degrees).long()
    chosen = starts + (phases + draws.minimum(counts - 1) * degrees) // counts
    found = edges.neighbours[chosen.clamp(max=len(edges.neighbours) - 1)].long()
    weights = weights.unsqueeze(2) * edges.scales[nodes] * degrees / counts
    return found.flatten(1), (weights * (draws < counts) * edges.other_scales[found]).flatten(1)


@kernel
def _extend(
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
