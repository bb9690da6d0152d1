"""An embedding table, as a method declares it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distrib.data.dataset import Side
from distrib.kernels import randomness
from distrib.kernels.jit import kernel


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    side: Side
    num_nodes: int  # the side's warm users or items
    dim: int
    rate: float  # row-wise Adagrad's
    init_std: float = 0.0
    init_mean: float = 0.0
    # The backbone propagates a user table and an item table that name the same encoder.
    encoder: str | None = None
    # A value for each node, such as its count. Nodes with equal values share a row.
    categories: np.ndarray | None = None

    @cached_property
    def labels(self) -> np.ndarray | None:
        """The category of each row, ascending."""
        return None if self.categories is None else np.unique(self.categories)

    @property
    def num_rows(self) -> int:
        return self.num_nodes if self.labels is None else len(self.labels)

    def rows_of(self, nodes: np.ndarray) -> np.ndarray:
        return nodes if self.categories is None else self._row_of_node[nodes]

    @cached_property
    def _row_of_node(self) -> np.ndarray:
        assert self.labels is not None and self.categories is not None
        return self.labels.searchsorted(self.categories)

    def initial_rows(self, seed: int, start: int, stop: int) -> np.ndarray:
        """Uniform values, fixed by (seed, table, row)."""
        rows = np.empty((stop - start, self.dim), np.float32)
        _fill(randomness.key_of(seed, "table", self.name), start, self.init_mean, self.init_std * math.sqrt(12), rows)
        return rows


@kernel
def _fill(key: int, start: int, mean: float, width: float, rows: np.ndarray) -> None:
    for row in range(len(rows)):
        state = randomness.scramble(key, start + row)
        for column in range(rows.shape[1]):
            rows[row, column] = mean + width * (randomness.unit(state, column) - 0.5)
