"""LightGCN's scalable form: a node's vector is estimated from a small tree of sampled neighbours."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from distrib.data.dataset import SIDES, Side
from distrib.data.rows import Rows
from distrib.kernels import gather, randomness
from distrib.kernels.index import Index
from distrib.models import lookups
from distrib.models.backbones.backbone import Nodes
from distrib.models.backbones.graph import OTHER, Graph
from distrib.models.lookups import Places

# By the side that paths end on, and then by their roots' side: the ends' places and the paths' weights [roots, paths].
Paths = dict[Side, tuple[Places, dict[str, Tensor]]]


class Scalable:
    """Each hop draws anew and weights up what it keeps, so the estimate is unbiased. It holds no trained state."""

    def __init__(self, graph: Graph, fan_outs: Sequence[int]) -> None:
        self._fan_outs = fan_outs
        self._offsets = {side: Index(graph.lists[side].offsets) for side in SIDES}
        # A graph without an edge still needs an entry to read.
        self._neighbours = {
            side: Index(lists.neighbours if len(lists.neighbours) else np.zeros(1, np.int32))
            for side, lists in graph.lists.items()
        }
        self._scales = {side: Index(graph.scales[side]) for side in SIDES}
        self._most_neighbours = {side: int(np.diff(graph.lists[side].offsets).max(initial=1)) for side in SIDES}

    def reach(self, nodes: Nodes, rows: Rows, fixed: bool) -> tuple[Nodes, Paths]:
        trees = {side: self._tree(side, nodes[side], rows) for side in SIDES}
        reached, paths = {}, {}
        for side in SIDES:
            # A path of even length ends on its root's side.
            levels = {root: trees[root][int(root != side) :: 2] for root in SIDES}
            ends = {str(root): torch.cat([level[0] for level in levels[root]], 1) for root in SIDES}
            weights = {str(root): torch.cat([level[1] for level in levels[root]], 1) for root in SIDES}
            reached[side], places = lookups.join(ends, fixed)
            paths[side] = places, weights
        return reached, paths

    def encode(self, rows: Mapping[Side, Tensor], paths: Paths) -> Mapping[Side, Tensor]:
        users, items = lookups.read(rows["user"], paths["user"][0]), lookups.read(rows["item"], paths["item"][0])
        return {
            root: gather.bag(users[root], paths["user"][1][root]) + gather.bag(items[root], paths["item"][1][root])
            for root in SIDES
        }

    def _tree(self, side: Side, roots: Tensor, rows: Rows) -> list[tuple[Tensor, Tensor]]:
        """For each length, the paths' ends and weights."""
        ends = roots.unsqueeze(1)
        levels = [(ends, torch.full_like(ends, 1 / (len(self._fan_outs) + 1), dtype=torch.float32))]
        for hop, fan_out in enumerate(self._fan_outs):
            key = rows.key_for(f"hop/{hop}/{side}")
            levels.append(self._extend(side, *levels[-1], min(fan_out, self._most_neighbours[side]), key))
            side = OTHER[side]
        return levels

    def _extend(self, side: Side, nodes: Tensor, weights: Tensor, fan_out: int, key: Tensor) -> tuple[Tensor, Tensor]:
        """Takes evenly spaced neighbours from a random start: each with the same chance, and none twice.

        A node with too few repeats its last one, with no weight.
        """
        nodes, neighbours = nodes.unsqueeze(2), self._neighbours[side]
        starts = self._offsets[side][nodes]
        degrees = self._offsets[side][nodes + 1] - starts
        counts, draws = degrees.clamp(1, fan_out), torch.arange(fan_out, device=nodes.device)
        phases = (randomness.unit_tensor(key, nodes) * degrees).long()
        chosen = (phases + draws.minimum(counts - 1) * degrees).div(counts, rounding_mode="trunc")
        ends = neighbours[(starts + chosen).clamp(max=len(neighbours) - 1)].long()
        weights = weights.unsqueeze(2) * self._scales[side][nodes] * degrees / counts
        return ends.flatten(1), (weights * (draws < counts) * self._scales[OTHER[side]][ends]).flatten(1)
