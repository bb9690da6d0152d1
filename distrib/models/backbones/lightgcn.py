"""LightGCN (He et al., SIGIR 2020): a vector is the mean of layers 0..L of Â^l E, on the graph of liked pairs."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from distrib.data.dataset import SIDES, Side
from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.errors import UserError
from distrib.models.backbones.backbone import Backbone, BackboneOptions, Nodes, VectorSource
from distrib.models.backbones.exact import Exact
from distrib.models.backbones.graph import Graph
from distrib.models.backbones.inference import Inference
from distrib.models.backbones.scalable import Scalable
from distrib.models.needs import Needs, Sizes
from distrib.models.table import Table

MOST_EXACT_ROWS = 500_000
MOST_PATHS = 4096
# A pair's place in both neighbour lists, and in both whole matrices of the exact form.
_BYTES_AN_EDGE = {"scalable": 8, "exact": 32}


class LightGCN(Backbone):
    propagates = True

    @classmethod
    def derive(cls, options: BackboneOptions, history: History) -> dict[str, Any]:
        form = options.form or default_form(history.num_rows)
        paths = sum(itertools.accumulate(fan_outs(options), operator.mul))
        if form == "scalable" and paths > MOST_PATHS:
            raise UserError(
                f"backbone.neighbours gives {paths:,} paths from each node over {options.layers} layers, and the limit "
                f"is {MOST_PATHS:,}; lower it, or use backbone.form=exact"
            )
        return {"form": form}

    def needs(self, of_method: Needs, specs: Sequence[Table], sizes: Sizes) -> Needs:
        form = self.options.form or default_form(sizes.num_rows)
        encoded = [spec for spec in specs if spec.encoder is not None and spec.side is not None]
        roots = {side: max((of_method.lookups[s.name] for s in encoded if s.side == side), default=0) for side in SIDES}
        paths = [1, *itertools.accumulate(fan_outs(self.options), operator.mul)]
        reached = {side: sum(roots[root] * sum(paths[root != side :: 2]) for root in SIDES) for side in SIDES}
        floats = 0
        if form == "exact":
            reached = dict(sizes.nodes)
            floats = min(self.options.layers, 2) * sum(spec.dim * reached[spec.side] for spec in encoded if spec.side)
        return of_method._replace(
            lookups=of_method.lookups | {spec.name: reached[spec.side] for spec in encoded if spec.side},
            step_floats=of_method.step_floats + floats,
            ranking_floats=of_method.ranking_floats + 3 * min(sizes.nodes.values()) * of_method.item_width,
            index_bytes=of_method.index_bytes + sizes.num_rows * _BYTES_AN_EDGE[form],
            gpu_bytes_a_row=of_method.gpu_bytes_a_row + 16,  # an edge each way
        )

    def reach(self, nodes: Nodes, rows: Rows, fixed: bool) -> tuple[Nodes, Any]:
        return self._form.reach(nodes, rows, fixed)

    def encode(self, rows: Mapping[Side, Tensor], edges: Any) -> Mapping[Side, Tensor]:
        return self._form.encode(rows, edges)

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


def default_form(num_rows: int) -> str:
    return "exact" if num_rows <= MOST_EXACT_ROWS else "scalable"


def fan_outs(options: BackboneOptions) -> list[int]:
    """How many neighbours each hop draws."""
    return (options.neighbours + [1] * options.layers)[: options.layers]
