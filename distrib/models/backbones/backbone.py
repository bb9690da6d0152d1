"""A backbone turns an encoder's table rows into the vectors that a method sees. This one is matrix factorisation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from distrib.data.dataset import Side
from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.errors import UserError
from distrib.models.needs import Needs, Sizes
from distrib.models.table import Table
from distrib.options import option

Nodes = Mapping[Side, Tensor]
# Gives the vectors [n, dim] of some users or items. All ranks call it together, each with its own nodes.
VectorSource = Callable[[np.ndarray], Tensor]


@dataclass(kw_only=True)
class BackboneOptions:
    name: str = option("The backbone; backbone=NAME sets it.", "mf", choices=("mf", "lightgcn"))
    layers: int = option("LightGCN's layers.", 2, minimum=1, maximum=8)
    form: str | None = option(
        "How LightGCN trains: on the whole graph, or on sampled neighbours. By default, exact up to 500,000 rows.",
        None,
        choices=("exact", "scalable"),
    )
    neighbours: list[int] = option(
        "How many neighbours the scalable form draws at each hop; further hops draw one.", [8, 2], minimum=1
    )


class Backbone:
    """Vectors are table rows."""

    propagates = False

    def __init__(self, options: BackboneOptions, history: History) -> None:
        self.options = options
        self.history = history

    @classmethod
    def derive(cls, options: BackboneOptions, history: History) -> dict[str, Any]:
        """Values for options left open, taken from the data."""
        for name, default in vars(BackboneOptions(name=options.name)).items():
            if getattr(options, name) != default:
                raise UserError(f"backbone.{name} does nothing with backbone={options.name}; add backbone=lightgcn")
        return {}

    def needs(self, of_method: Needs, specs: Sequence[Table], sizes: Sizes) -> Needs:
        return of_method

    def reach(self, nodes: Nodes, rows: Rows, fixed: bool) -> tuple[Nodes, Any]:
        """The nodes whose rows these nodes' vectors need, and the edges for `encode`.

        With `fixed`, both sets of nodes may have repeats, and no shape depends on them. Otherwise they are distinct.
        """
        return nodes, None

    def encode(self, rows: Mapping[Side, Tensor], edges: Any) -> Mapping[Side, Tensor]:
        """From a row for each reached node to a vector for each of the batch's nodes."""
        return rows

    def infer(self, rows: Mapping[Side, VectorSource]) -> Mapping[Side, VectorSource]:
        """The exact vectors, for ranking."""
        return rows
