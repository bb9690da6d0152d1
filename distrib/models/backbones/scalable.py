"""LightGCN's scalable form: a node's vector is estimated from a small tree of sampled neighbours."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from distrib.data.dataset import SIDES, Side
from distrib.kernels import gather, randomness
from distrib.kernels.jit import kernel
from distrib.models.backbones.backbone import Nodes
from distrib.models.backbones.graph import OTHER, Graph
from distrib.models.backbones.sparse import Linear, Sparse


class Blend(NamedTuple):
    """What one side's reached rows add to the vectors of the batch's users, and then of its items."""

    linear: Linear
    num_users: int

    def pinned(self) -> "Blend":
        return Blend(self.linear.pinned(), self.num_users)


Blends = Mapping[Side, Blend]


class _Level(NamedTuple):
    """The ends of the paths of one length, root by root, and each path's weight."""

    offsets: np.ndarray  # [roots + 1]
    nodes: np.ndarray
    weights: np.ndarray


class Scalable:
    """Each hop draws anew and weights up what it keeps, so the estimate is unbiased. It holds no trained state."""

    def __init__(self, graph: Graph, fan_outs: Sequence[int]) -> None:
        self._graph, self._fan_outs = graph, fan_outs

    def reach(self, nodes: Nodes, key: int) -> tuple[Nodes, Blends]:
        trees = {side: self._tree(side, nodes[side], key) for side in SIDES}
        reached, plan = {}, {}
        for side in SIDES:
            # A path of even length ends on its root's side.
            levels = [trees[root][root != side :: 2] for root in SIDES]
            lengths = [sum(np.diff(level.offsets) for level in own) for own in levels]
            offsets = np.concatenate([[0], *lengths]).cumsum()
            ends, weights = np.empty(offsets[-1], np.int64), np.empty(offsets[-1], np.float32)
            for own, cursors in zip(levels, np.split(offsets[:-1].copy(), [len(nodes["user"])]), strict=True):
                for level in own:
                    _append(*level, cursors, ends, weights)
            reached[side], places = gather.distinct(ends)
            plan[side] = Blend(Linear.of(Sparse.of(offsets, places, weights), len(reached[side])), len(nodes["user"]))
        return reached, plan

    def encode(self, rows: Mapping[Side, Tensor], plan: Blends) -> Mapping[Side, Tensor]:
        vectors = plan["user"].linear(rows["user"]) + plan["item"].linear(rows["item"])
        num_users = plan["user"].num_users
        return dict(zip(SIDES, vectors.split([num_users, len(vectors) - num_users]), strict=True))

    def _tree(self, side: Side, roots: np.ndarray, key: int) -> list[_Level]:
        graph, share = self._graph, 1 / (len(self._fan_outs) + 1)
        levels = [_Level(np.arange(len(roots) + 1), roots, np.full(len(roots), share, np.float32))]
        for hop, fan_out in enumerate(self._fan_outs):
            scales, hop_key = (graph.scales[side], graph.scales[OTHER[side]]), randomness.key_of(key, "hop", hop, side)
            levels.append(_Level(*_extend(*levels[-1], *graph.lists[side], *scales, fan_out, hop_key)))
            side = OTHER[side]
        return levels


@kernel
def _extend(
    root_offsets: np.ndarray,
    nodes: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    neighbours: np.ndarray,
    scales: np.ndarray,
    other_scales: np.ndarray,
    fan_out: int,
    key: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Takes evenly spaced neighbours from a random start: each with the same chance, and none twice."""
    # Reads that miss the cache have passes of their own, where they overlap.
    starts = offsets[nodes]
    degrees = offsets[nodes + 1] - starts
    firsts = np.zeros(len(nodes) + 1, np.int64)
    for path in range(len(nodes)):
        firsts[path + 1] = firsts[path] + min(degrees[path], fan_out)
    ends, extended = np.empty(firsts[-1], np.int64), np.empty(firsts[-1], np.float32)
    for path in range(len(nodes)):
        degree, count = degrees[path], firsts[path + 1] - firsts[path]
        phase = int(randomness.unit(key, nodes[path]) * degree)
        weight = weights[path] * scales[nodes[path]] * degree / count
        for draw in range(count):
            ends[firsts[path] + draw] = starts[path] + (phase + draw * degree) // count
            extended[firsts[path] + draw] = weight
    for path in range(len(ends)):
        ends[path] = neighbours[ends[path]]
    for path in range(len(ends)):
        extended[path] *= other_scales[ends[path]]
    return firsts[root_offsets], ends, extended


@kernel
def _append(
    offsets: np.ndarray,
    nodes: np.ndarray,
    weights: np.ndarray,
    cursors: np.ndarray,
    all_nodes: np.ndarray,
    all_weights: np.ndarray,
) -> None:
    for root in range(len(cursors)):
        shift = cursors[root] - offsets[root]
        for path in range(offsets[root], offsets[root + 1]):
            all_nodes[path + shift], all_weights[path + shift] = nodes[path], weights[path]
        cursors[root] = offsets[root + 1] + shift
