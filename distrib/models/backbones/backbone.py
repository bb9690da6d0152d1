"""A backbone turns an encoder's table rows into the vectors that a method sees. This one is matrix factorisation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from distrib.data.dataset import Side
from distrib.data.history import History
from distrib.errors import UserError
from distrib.options import option

Nodes = Mapping[Side, np.ndarray]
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

    def reach(self, nodes: Nodes, key: int) -> tuple[Nodes, Any]:
        """The distinct nodes whose rows these nodes' vectors need, and a plan for `encode`.

        It runs on loader threads. `key` comes from (seed, step) and is the same on every rank.
        """
        return nodes, None

    def pin(self, plan: Any) -> Any:
        """The plan in pinned memory, so that copying it to a GPU does not wait."""
        return plan

    def encode(self, rows: Mapping[Side, Tensor], plan: Any) -> Mapping[Side, Tensor]:
        """From a row for each reached node to a vector for each of the batch's nodes."""
        return rows

    def infer(self, rows: Mapping[Side, VectorSource]) -> Mapping[Side, VectorSource]:
        """The exact vectors, for ranking."""
        return rows
