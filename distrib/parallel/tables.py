"""The interface that every placement of embedding tables shares."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from distrib.models.table import Table
from distrib.parallel.world import World

EPSILON = 1e-8
_ROWS_AT_ONCE = 32768


class Readable(Protocol):
    def read(self, table: str, rows: np.ndarray) -> Tensor:
        """Those rows, on the device. All ranks call it together, each with its own rows."""


@dataclass
class Shard:
    """Views of the rows [start, stop) of a table that this rank holds."""

    start: int
    weights: Tensor  # [n, dim]
    accumulators: Tensor  # [n]
    # The true accumulators over the held ones, where the placement pads the rows.
    accumulator_scale: float = 1.0

    @property
    def stop(self) -> int:
        return self.start + len(self.weights)

    def chunks(self) -> Iterator[tuple[int, int]]:
        for start in range(self.start, self.stop, _ROWS_AT_ONCE):
            yield start, min(start + _ROWS_AT_ONCE, self.stop)

    def fill(self, start: int, weights: np.ndarray, accumulators: np.ndarray) -> None:
        rows = slice(start - self.start, start - self.start + len(weights))
        self.weights[rows] = torch.from_numpy(weights)
        self.accumulators[rows] = torch.from_numpy(accumulators.astype(np.float64) / self.accumulator_scale)


class Tables(ABC):
    """A step is one `lookup` and one `apply_gradients`, by row-wise Adagrad."""

    shards: dict[str, Shard]

    def __init__(self, specs: Sequence[Table], world: World) -> None:
        self.specs = {spec.name: spec for spec in specs}
        self.world = world

    @abstractmethod
    def lookup(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each table's vectors for its distinct rows, which are given on the CPU."""

    @abstractmethod
    def apply_gradients(self, loss: Tensor) -> None:
        """Backpropagates this rank's loss and updates the looked-up rows with the sum of all ranks' gradients."""

    @abstractmethod
    def read(self, table: str, rows: np.ndarray) -> Tensor:
        """See `Readable`."""

    def initialise(self, seed: int) -> None:
        for name, shard in self.shards.items():
            for start, stop in shard.chunks():
                shard.fill(start, self.specs[name].initial_rows(seed, start, stop), np.zeros(stop - start))

    def owned_range(self, table: str) -> tuple[int, int]:
        """The rows that this rank saves and, if the table is sharded, holds."""
        num_rows = self.specs[table].num_rows
        block = rows_per_rank(num_rows, self.world.size)
        return min(self.world.rank * block, num_rows), min((self.world.rank + 1) * block, num_rows)


def rows_per_rank(num_rows: int, num_ranks: int) -> int:
    return math.ceil(num_rows / num_ranks)
