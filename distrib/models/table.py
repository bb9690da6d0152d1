"""An embedding table, as a method declares it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distrib.data.dataset import Side
from distrib.kernels import randomness
from distrib.kernels.index import Index


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    side: Side | None  # None where its rows are neither users nor items, such as features
    num_nodes: int  # the side's users or items, or else its rows
    dim: int
    rate: float  # row-wise Adagrad's
    init_std: float = 0.0
    init_mean: float = 0.0
    # The backbone propagates a user table and an item table that name the same encoder.
    encoder: str | None = None
    # A value for each node, such as its count. Nodes with equal values share a row.
    categories: np.ndarray | None = None
    # It gets no gradient and no update.
    frozen: bool = False
    # Only ids that name it look it up.
    by_name: bool = False
    # A hash of each node's id. A row's start then follows from that or its category, whatever other nodes there are.
    node_keys: np.ndarray | None = None

    @cached_property
    def labels(self) -> np.ndarray | None:
        """The category of each row, ascending."""
        return None if self.categories is None else np.unique(self.categories)

    @property
    def num_rows(self) -> int:
        return self.num_nodes if self.labels is None else len(self.labels)

    def rows_of(self, nodes: np.ndarray) -> np.ndarray:
        return nodes if self.row_of_node is None else self.row_of_node.array[nodes]

    @cached_property
    def row_of_node(self) -> Index | None:
        """None where each node has a row of its own."""
        return (
            None if self.labels is None or self.categories is None else Index(self.labels.searchsorted(self.categories))
        )

    def initial_rows(self, seed: int, start: int, stop: int) -> np.ndarray:
        """Uniform values, fixed by (seed, table, row)."""
        if not self.init_std:
            return np.full((stop - start, self.dim), self.init_mean, np.float32)
        streams = np.arange(start, stop)
        if self.node_keys is not None:
            streams = (self.node_keys if self.labels is None else self.labels)[start:stop]
        values = randomness.uniform(randomness.key_of(seed, "table", self.name), streams, self.dim)
        values -= 0.5
        values *= self.init_std * math.sqrt(12)
        values += self.init_mean
        return values.astype(np.float32)


def shapes_of(specs: Iterable[Table]) -> dict[str, list[int]]:
    return {spec.name: [spec.num_rows, spec.dim] for spec in specs}
