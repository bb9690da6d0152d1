"""What a method draws for a step, and what its loss gets back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from distrib.data.dataset import Side
from distrib.data.stream import Layout
from distrib.kernels import gather, pair_dots


class Ids(NamedTuple):
    """Users or items, in any shape, whose vectors the loss will read."""

    side: Side
    codes: np.ndarray


# By name: ids to look up, and plain arrays that reach the loss as tensors.
Draw = dict[str, Ids | np.ndarray]


@dataclass
class Batch:
    """One rank's G groups of g rows."""

    weights: Tensor  # [G, g]: 1 / global batch size, or 0 for padding
    layout: Layout
    epoch: int
    # Sums a tensor over the ranks, for a statistic of the whole batch. It carries no gradient.
    total: Callable[[Tensor], Tensor]
    drawn: Mapping[str, Tensor]  # ids became places among their side's distinct nodes
    tables: Mapping[str, Tensor]  # each table's distinct vectors
    shared_rows: Mapping[str, Tensor]  # where nodes share rows: each node's place in `tables`

    def __getitem__(self, name: str) -> Tensor:
        """A drawn array. For ids, equal values mean the same user or item."""
        return self.drawn[name]

    def vectors(self, table: str, ids: str) -> Tensor:
        """[*shape of the ids, dim]"""
        return gather.take(self.tables[table], self.places(table, ids))

    def pick(self, table: str, ids: str) -> gather.Picked:
        return gather.Picked(self.tables[table], self.places(table, ids))

    def dots(self, user_table: str, users: str, item_table: str, items: str) -> tuple[Tensor, Tensor]:
        """For users [G, g] and their items [G, g, K]: u·i and |u|² + |i|², without gathering the vectors."""
        user_places, item_places = self.places(user_table, users), self.places(item_table, items)
        return pair_dots.of_places(self.tables[user_table], user_places, self.tables[item_table], item_places)

    def mean(self, losses: Tensor) -> Tensor:
        """This rank's part of the global batch's mean, from a loss for each row [G, g]."""
        return (losses * self.weights).sum()

    def places(self, table: str, ids: str) -> Tensor:
        """Where those ids' vectors are in `tables[table]`."""
        return self.shared_rows[table][self.drawn[ids]] if table in self.shared_rows else self.drawn[ids]
