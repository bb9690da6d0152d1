"""LightGCN's exact vectors for ranking, without ever holding a matrix the size of the side with more nodes.

With h_l = E + Â h_(l−1) and h_0 = E, the vectors are h_L / (L + 1). On the smaller side S and the larger side B:

    h_l[S] = E[S] + Â (E[B] + Â h_(l−2)[S])     one pass over B, a chunk at a time
    h_L[B] = E[B] + Â h_(L−1)[S]                for the nodes that are asked for

Reads are collective. Their number and order depend on the graph and on the side asked for, never on a rank's nodes.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distrib.data.dataset import SIDES, Side
from distrib.kernels.cpu.gather import distinct_ids
from distrib.models.backbones.backbone import VectorSource
from distrib.models.backbones.graph import Graph
from distrib.models.backbones.sparse import Sparse

NODES_AT_ONCE = 16384


class Inference:
    """It works when first asked, so an encoder that a method does not rank with costs nothing."""

    def __init__(self, graph: Graph, layers: int, rows: Mapping[Side, VectorSource]) -> None:
        self._graph, self._layers, self._rows = graph, layers, rows
        self._small, self._large = sorted(SIDES, key=graph.sizes.__getitem__)

    def sources(self) -> dict[Side, VectorSource]:
        return {self._small: self._small_vectors, self._large: self._large_vectors}

    def _small_vectors(self, nodes: np.ndarray) -> Tensor:
        places = torch.tensor(nodes, dtype=torch.int64, device=self._last.device)
        return self._last.index_select(0, places) / (self._layers + 1)

    def _large_vectors(self, nodes: np.ndarray) -> Tensor:
        spread = self._graph.rows(self._large, nodes).times(self._last_but_one)
        return (self._rows[self._large](nodes) + spread) / (self._layers + 1)

    @cached_property
    def _last(self) -> Tensor:
        return self._small_sum(self._layers)

    @cached_property
    def _last_but_one(self) -> Tensor:
        return self._small_sum(self._layers - 1)

    @torch.no_grad()
    def _small_sum(self, layer: int) -> Tensor:
        """h_layer[S]"""
        earlier = self._small_sum(layer - 2) if layer >= 2 else None
        total = self._small_rows()
        for chunk in self._chunks(self._large) if layer else ():
            block, vectors = self._graph.rows(self._large, chunk), self._rows[self._large](chunk)
            if earlier is not None:
                vectors = vectors + block.times(earlier)
            touched, places = map(torch.from_numpy, distinct_ids(block.columns.numpy()))
            back = Sparse(block.offsets, places, block.weights).transposed(len(touched))
            total.index_add_(0, touched.to(total.device), back.times(vectors))
        return total

    def _small_rows(self) -> Tensor:
        # Joining the chunks afterwards would hold them twice.
        whole = None
        for chunk in self._chunks(self._small):
            rows = self._rows[self._small](chunk)
            if whole is None:
                whole = rows.new_empty((self._graph.sizes[self._small], rows.shape[1]))
            whole[chunk[0] : chunk[-1] + 1] = rows
        assert whole is not None
        return whole

    def _chunks(self, side: Side) -> Iterator[np.ndarray]:
        size = self._graph.sizes[side]
        return (np.arange(start, min(start + NODES_AT_ONCE, size)) for start in range(0, size, NODES_AT_ONCE))
