"""LightGCN's exact form: every step reads and trains every row, as in the papers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrib.data.dataset import SIDES, Side
from distrib.data.rows import Rows
from distrib.models.backbones.backbone import Nodes
from distrib.models.backbones.graph import OTHER, Graph
from distrib.models.backbones.sparse import Sparse


class LastLayer(NamedTuple):
    """One side's distinct nodes in the batch, their rows of Â, and the transpose of those."""

    nodes: Tensor
    rows: Sparse
    transpose: Sparse


class Exact:
    """Σ Â^l E is E + Â (E + Â (E + …)). Where shapes may vary, the outermost product is for the batch's nodes alone."""

    def __init__(self, graph: Graph, layers: int) -> None:
        self.layers = layers
        self._graph = graph
        self._whole: dict[str, dict[Side, Sparse]] = {}

    def reach(self, nodes: Nodes, rows: Rows, fixed: bool) -> tuple[Nodes, Mapping[Side, Tensor | LastLayer]]:
        every_node = {side: torch.arange(self._graph.sizes[side], device=nodes[side].device) for side in SIDES}
        return every_node, {side: nodes[side] if fixed else self._last_layer(side, nodes[side]) for side in SIDES}

    def encode(self, rows: Mapping[Side, Tensor], edges: Mapping[Side, Any]) -> Mapping[Side, Tensor]:
        if isinstance(edges["user"], LastLayer):
            return dict(zip(SIDES, _Propagate.apply(self, edges, rows["user"], rows["item"]), strict=True))
        sums = _Symmetric.apply(self, rows["user"], rows["item"])
        return {
            side: own.index_select(0, edges[side]) / (self.layers + 1) for side, own in zip(SIDES, sums, strict=True)
        }

    def sum_layers(self, vectors: Mapping[Side, Tensor], last: int) -> Mapping[Side, Tensor]:
        """Σ Â^l vectors up to that layer. As Â is symmetric, this is also its own backward pass."""
        device, total = vectors["user"].device, vectors
        if last and device.type not in self._whole:
            every_node = {side: np.arange(self._graph.sizes[side]) for side in SIDES}
            self._whole[device.type] = {side: self._graph.rows(side, every_node[side]).to(device) for side in SIDES}
        for _ in range(last):
            whole = self._whole[device.type]
            total = {side: whole[side].times(total[OTHER[side]]).add_(vectors[side]) for side in SIDES}
        return total

    def _last_layer(self, side: Side, nodes: Tensor) -> LastLayer:
        rows = self._graph.rows(side, nodes.numpy())
        return LastLayer(nodes, rows, rows.transposed(self._graph.sizes[OTHER[side]]))


class _Symmetric(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Exact, users: Tensor, items: Tensor) -> tuple[Tensor, ...]:
        ctx.form = form
        sums = form.sum_layers({"user": users, "item": items}, form.layers)
        return sums["user"], sums["item"]

    @staticmethod
    def backward(ctx: Any, by_user: Tensor, by_item: Tensor) -> tuple[Tensor | None, ...]:
        sums = ctx.form.sum_layers({"user": by_user, "item": by_item}, ctx.form.layers)
        return None, sums["user"], sums["item"]


class _Propagate(torch.autograd.Function):
    """One function, since autograd would fill and add a table-sized gradient for each use of a table."""

    @staticmethod
    def forward(
        ctx: Any, form: Exact, last: Mapping[Side, LastLayer], users: Tensor, items: Tensor
    ) -> tuple[Tensor, ...]:
        rows: dict[Side, Tensor] = {"user": users, "item": items}
        ctx.saved = form, last
        inner = form.sum_layers(rows, form.layers - 1)
        return tuple(
            (rows[side].index_select(0, last[side].nodes) + last[side].rows.times(inner[OTHER[side]]))
            / (form.layers + 1)
            for side in SIDES
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        form, last = ctx.saved
        own = {side: gradient / (form.layers + 1) for side, gradient in zip(SIDES, gradients, strict=True)}
        spread = form.sum_layers(
            {OTHER[side]: last[side].transpose.times(own[side]) for side in SIDES}, form.layers - 1
        )
        return None, None, *(spread[side].index_add_(0, last[side].nodes, own[side]) for side in SIDES)
