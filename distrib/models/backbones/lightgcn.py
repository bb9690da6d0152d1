"""LightGCN (He et al., SIGIR 2020): a vector is the mean of layers 0..L of Â^l E, on the graph of liked pairs."""

import itertools
import operator
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from distrib.data.dataset import Side
from distrib.data.history import History
from distrib.errors import UserError
from distrib.models.backbones.backbone import Backbone, BackboneOptions, Nodes, VectorSource
from distrib.models.backbones.exact import Exact
from distrib.models.backbones.graph import Graph
from distrib.models.backbones.inference import Inference
from distrib.models.backbones.scalable import Scalable

MOST_EXACT_ROWS = 500_000
MOST_PATHS = 4096


class LightGCN(Backbone):
    propagates = True

    @classmethod
    def derive(cls, options: BackboneOptions, history: History) -> dict[str, Any]:
        form = options.form or ("exact" if history.num_rows <= MOST_EXACT_ROWS else "scalable")
        paths = sum(itertools.accumulate(fan_outs(options), operator.mul))
        if form == "scalable" and paths > MOST_PATHS:
            raise UserError(
                f"backbone.neighbours gives {paths:,} paths from each node over {options.layers} layers, and the limit "
                f"is {MOST_PATHS:,}; lower it, or use backbone.form=exact"
            )
        return {"form": form}

    def reach(self, nodes: Nodes, key: int) -> tuple[Nodes, Any]:
        return self._form.reach(nodes, key)

    def pin(self, plan: Any) -> Any:
        return {side: part.pinned() for side, part in plan.items()}

    def encode(self, rows: Mapping[Side, Tensor], plan: Any) -> Mapping[Side, Tensor]:
        return self._form.encode(rows, plan)

    def infer(self, rows: Mapping[Side, VectorSource]) -> Mapping[Side, VectorSource]:
        return Inference(self.graph, self.options.layers, rows).sources()

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.history)

    @cached_property
    def _form(self) -> Exact | Scalable:
        if self.derive(self.options, self.history)["form"] == "exact":
            return Exact(self.graph, self.options.layers)
        return Scalable(self.graph, fan_outs(self.options))


def fan_outs(options: BackboneOptions) -> list[int]:
    """How many neighbours each hop draws."""
    return (options.neighbours + [1] * options.layers)[: options.layers]
