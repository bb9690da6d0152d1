"""What a method draws for a step, and what its loss gets back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from distrib.data.dataset import Side
from distrib.data.rows import Layout
from distrib.kernels import gather, pair_dots
from distrib.kernels.cpu.pair_dots import dots_at
from distrib.kernels.gather import Picked


class Ids(NamedTuple):
    """Users, items or other rows of a table, in any shape, whose vectors the loss will read."""

    side: Side | None
    codes: Tensor
    # The tables that look them up. By default, all of that side but those that are read by name.
    tables: tuple[str, ...] = ()


# By name: ids to look up, and other tensors for the loss.
Draw = dict[str, Ids | Tensor]


@dataclass
class Batch:
    """One rank's G groups of g rows."""

    weights: Tensor  # [G, g]: the row's weight / global batch size, or 0 for padding
    layout: Layout
    epoch: Tensor  # []
    # Sums a tensor over the ranks, for a statistic of the whole batch. It carries no gradient.
    total: Callable[[Tensor], Tensor]
    drawn: Mapping[str, Tensor]
    looked_up: Mapping[str, Mapping[str, Tensor | Picked]]  # by table, and then by the name of the ids

    def __getitem__(self, name: str) -> Tensor:
        """A drawn tensor, or the codes of drawn ids."""
        return self.drawn[name]

    def vectors(self, table: str, ids: str) -> Tensor:
        """[*shape of the ids, dim]"""
        return gather.gathered(self.pick(table, ids))

    def pick(self, table: str, ids: str) -> Tensor | Picked:
        """The same vectors for `softmax` or dCor, which on the CPU are faster if they gather them themselves."""
        return self.looked_up[table][ids]

    def bag(self, table: str, ids: str, weights: Tensor) -> Tensor:
        """For ids and weights [..., L], the weighted sum of the vectors [..., dim]."""
        return gather.bags([self.pick(table, ids)], [weights])[0]

    def dots(self, user_table: str, users: str, item_table: str, items: str) -> tuple[Tensor, Tensor]:
        """For users [G, g] and their items [G, g, K]: u·i and |u|² + |i|²."""
        left, right = self.pick(user_table, users), self.pick(item_table, items)
        if isinstance(left, Picked) and isinstance(right, Picked):
            return dots_at(*left, *right)
        return pair_dots.of_vectors(self.vectors(user_table, users), self.vectors(item_table, items))

    def map(self, function: Callable[..., Tensor], ids: str, *tables: str) -> Tensor:
        """A function of each id's own vectors, in tables that look up the same ids. The CPU computes repeats once."""
        found: list = [self.pick(table, ids) for table in tables]
        if isinstance(found[0], Picked):
            return gather.take(function(*(each.rows for each in found)), found[0].places)
        return function(*found)

    def mean(self, losses: Tensor) -> Tensor:
        """This rank's part of the global batch's weighted mean, from a loss for each row [G, g]."""
        return (losses * self.weights).sum()
