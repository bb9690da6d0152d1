"""LightGCN's exact form: every step reads and trains every row, as in the papers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrib.data.dataset import SIDES, Side
from distrib.models.backbones.backbone import Nodes
from distrib.models.backbones.graph import OTHER, Graph
from distrib.models.backbones.sparse import Linear, Sparse


class LastLayer(NamedTuple):
    """One side's nodes in the batch, and their rows of Â."""

    nodes: Tensor
    rows: Linear

    def pinned(self) -> "LastLayer":
        return LastLayer(self.nodes.pin_memory(), self.rows.pinned())


LastLayers = Mapping[Side, LastLayer]


class Exact:
    """Σ Â^l E is E + Â (E + Â (E + …)), and the outermost product is needed for the batch's nodes alone."""

    def __init__(self, graph: Graph, layers: int) -> None:
        self.layers = layers
        self._graph = graph
        self._all_nodes = {side: np.arange(graph.sizes[side]) for side in SIDES}
        self._whole: dict[torch.device, dict[Side, Sparse]] = {}

    def reach(self, nodes: Nodes, key: int) -> tuple[Nodes, LastLayers]:
        graph, plan = self._graph, {}
        for side in SIDES:
            rows = Linear.of(graph.rows(side, nodes[side]), graph.sizes[OTHER[side]])
            plan[side] = LastLayer(torch.from_numpy(nodes[side]), rows)
        return self._all_nodes, plan

    def encode(self, rows: Mapping[Side, Tensor], plan: LastLayers) -> Mapping[Side, Tensor]:
        return dict(zip(SIDES, _Propagate.apply(self, plan, rows["user"], rows["item"]), strict=True))

    def inner_layers(self, vectors: Mapping[Side, Tensor]) -> Mapping[Side, Tensor]:
        """Σ Â^l vectors over l < L. As Â is symmetric, this is also its own backward pass."""
        device, total = vectors["user"].device, vectors
        for _ in range(self.layers - 1):
            if device not in self._whole:
                self._whole[device] = {side: self._graph.rows(side, self._all_nodes[side]).to(device) for side in SIDES}
            total = {side: self._whole[device][side].times(total[OTHER[side]]).add_(vectors[side]) for side in SIDES}
        return total


class _Propagate(torch.autograd.Function):
    """One function, since autograd would fill and add a table-sized gradient for each use of a table."""

    @staticmethod
    def forward(ctx: Any, form: Exact, plan: LastLayers, users: Tensor, items: Tensor) -> tuple[Tensor, ...]:
        rows: dict[Side, Tensor] = {"user": users, "item": items}
        nodes = {side: plan[side].nodes.to(users.device, non_blocking=True) for side in SIDES}
        ctx.saved = form, plan, nodes
        inner = form.inner_layers(rows)
        return tuple(
            (rows[side].index_select(0, nodes[side]) + plan[side].rows.matrix.times(inner[OTHER[side]]))
            / (form.layers + 1)
            for side in SIDES
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        form, plan, nodes = ctx.saved
        own = {side: gradient / (form.layers + 1) for side, gradient in zip(SIDES, gradients, strict=True)}
        spread = form.inner_layers({OTHER[side]: plan[side].rows.transpose.times(own[side]) for side in SIDES})
        return None, None, *(spread[side].index_add_(0, nodes[side], own[side]) for side in SIDES)
