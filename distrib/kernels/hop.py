"""One hop of sampled LightGCN: evenly spaced neighbours from a random start, each with the same chance and none twice.

A node with too few neighbours repeats its last one, with no weight.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import randomness
from distrib.kernels.cpu.hop import extend_paths
from distrib.kernels.forms import array_of, use_numba
from distrib.kernels.index import Index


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
        extend_paths(*(index.array for index in edges), *paths, int(key), ends, extended)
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
