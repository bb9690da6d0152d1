"""The default: taste learned apart from popularity, which is then added back as far as validation supports.

    L = SM(u, i) against negatives drawn in proportion to n^p, so that an item gains little from being popular
    score = cos(ũ, ĩ)/τ + dial · log(1 + recent count)

ũ and ĩ are the unit vectors averaged over a few hops of the training graph, as in LightGCN but only when ranking. That
steadies the vectors of users and items with few rows, at no cost to a step. The config chooses the dial under shift.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from distrib.data.dataset import SIDES
from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.kernels.index import Index
from distrib.models import negatives
from distrib.models.backbones.backbone import VectorSource
from distrib.models.backbones.graph import Graph
from distrib.models.backbones.inference import Inference
from distrib.models.batch import Batch, Draw
from distrib.models.losses import softmax
from distrib.models.method import CosineMethod, CosineOptions
from distrib.options import option

_HOPS = 3
# Averaging needs the graph and the smaller side's vectors on every rank, so by default it stops at these sizes.
_MOST_NODES, _MOST_ROWS = 500_000, 50_000_000


@dataclass(kw_only=True)
class RobustOptions(CosineOptions):
    temperature: float = option("The softmax's τ.", 0.15, above=0)
    negative_power: float | None = option(
        "p: negatives are drawn by count^p. By default 1 with times and 0 without.", None, minimum=0, maximum=2
    )
    hops: int | None = option(
        f"Hops of the graph to average over when ranking. By default {_HOPS}, or 0 on a very large log.",
        None,
        minimum=0,
        maximum=8,
    )


class Robust(CosineMethod):
    Options = RobustOptions

    @classmethod
    def derive(cls, options: RobustOptions, history: History) -> dict[str, Any]:
        fits = min(history.num_users, history.num_items) <= _MOST_NODES and history.num_rows <= _MOST_ROWS
        usual = {"hops": _HOPS * fits, "negative_power": 1.0 if history.dataset.has_times else 0.0}
        return {name: value for name, value in usual.items() if getattr(options, name) is None}

    @property
    def default_dial(self) -> float:
        return 2.0 if self.history.dataset.has_times else 0.25

    def draw(self, rows: Rows) -> Draw:
        if self.options.in_batch:
            return super().draw(rows)
        drawn = self._cumulative_shares.search(rows.uniform("negatives", self.options.negatives), right=True)
        return negatives.shared(rows, self.history, drawn)

    def loss(self, batch: Batch) -> Tensor:
        u, i, j = batch.pick("user", "user"), batch.pick("item", "item"), batch.pick("item", "negative")
        return softmax(u, i, j).mean(batch, self.options.temperature)

    def refine(self, sources: Mapping[str, VectorSource]) -> Mapping[str, VectorSource]:
        if not self.options.hops:
            return sources
        units = {side: _unit(sources[side]) for side in SIDES}
        return {
            str(side): source for side, source in Inference(self._graph, self.options.hops, units).sources().items()
        }

    @cached_property
    def _cumulative_shares(self) -> Index:
        totals = np.cumsum(self.history.item_counts.astype(np.float64) ** self.options.negative_power)
        return Index(totals / totals[-1])

    @cached_property
    def _graph(self) -> Graph:
        return Graph(self.history)


def _unit(source: VectorSource) -> VectorSource:
    return lambda nodes: normalize(source(nodes))
