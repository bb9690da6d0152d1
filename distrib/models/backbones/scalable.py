"""LightGCN's scalable form: a node's vector is estimated from a small tree of sampled neighbours.

A hop takes evenly spaced neighbours from a random start, and scales their weights by degree / number taken. The draws
are keyed by the seed, the step, the hop and the node, so a node has the same vector on any rank. Vectors and dot
products are unbiased; cosines and losses are not. Caching layers instead would take a second copy of the tables, which
every checkpoint would have to hold and every rank to keep in step.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from distrib.data.dataset import SIDES, Side
from distrib.data.rows import Rows
from distrib.kernels import gather, hop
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
        scales = {side: Index(graph.scales[side]) for side in SIDES}
        self._edges = {
            side: hop.Edges(
                Index(offsets), Index(ends if len(ends) else np.zeros(1, np.int32)), scales[side], scales[OTHER[side]]
            )
            for side, (offsets, ends) in graph.lists.items()
        }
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
        sums = []
        for side in SIDES:
            places, weights = paths[side]
            vectors = lookups.read(rows[side], places)
            sums.append(gather.bags([vectors[root] for root in SIDES], [weights[root] for root in SIDES]))
        return {root: of_users + of_items for root, of_users, of_items in zip(SIDES, *sums, strict=True)}

    def _tree(self, side: Side, roots: Tensor, rows: Rows) -> list[tuple[Tensor, Tensor]]:
        """For each length, the paths' ends and weights."""
        ends = roots.unsqueeze(1)
        levels = [(ends, torch.full_like(ends, 1 / (len(self._fan_outs) + 1), dtype=torch.float32))]
        for number, most in enumerate(self._fan_outs):
            fan_out, key = min(most, self._most_neighbours[side]), rows.key_for(f"hop/{number}/{side}")
            levels.append(hop.extend(self._edges[side], *levels[-1], fan_out, key))
            side = OTHER[side]
        return levels
