"""The interface that every placement of embedding tables shares."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from distrib.models.table import Table
from distrib.parallel.world import World

_FLOATS_AT_ONCE = 1 << 21


class Readable(Protocol):
    # Whether `read` needs no other rank.
    reads_alone: ClassVar[bool]

    def read(self, table: str, rows: np.ndarray) -> Tensor:
        """Those rows, on the device. All ranks call it together, each with its own rows."""

    def whole(self, table: str) -> Tensor | None:
        """All rows, not to be written to, if this rank has them in one piece or its GPU has room for them."""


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
        length = max(1, _FLOATS_AT_ONCE // self.weights.shape[1])
        for start in range(self.start, self.stop, length):
            yield start, min(start + length, self.stop)

    def fill(self, start: int, weights: np.ndarray, accumulators: np.ndarray) -> None:
        rows = slice(start - self.start, start - self.start + len(weights))
        self.weights[rows] = torch.from_numpy(weights)
        self.accumulators[rows] = torch.from_numpy(accumulators.astype(np.float64) / self.accumulator_scale)


class Tables(ABC):
    """A step is one `lookup` and one `apply_gradients`, by row-wise Adagrad."""

    shards: dict[str, Shard]
    # Whether a CUDA graph can hold `lookup` and `apply_gradients`.
    is_capturable: ClassVar[bool] = False
    reads_alone: ClassVar[bool] = False
    # Whether it gains from `look_ahead`. It is then not capturable.
    looks_ahead: bool = False

    def __init__(self, specs: Sequence[Table], world: World) -> None:
        self.specs = {spec.name: spec for spec in specs}
        self.world = world
        self.trainers = world  # the ranks that divide a step

    def fix_shapes(self, ids: Mapping[str, Tensor]) -> None:  # noqa: B027
        """From now on, every lookup on this rank has as many ids as these. All ranks call it together."""

    def compile_with(self, compile: Callable[[Callable], Callable]) -> None:  # noqa: B027
        """Wraps whatever in a step gains from a compiler."""

    def look_ahead(self, ids: Mapping[str, Tensor]) -> None:  # noqa: B027
        """The very object that the lookup after the next will get, unless training ends first."""

    @abstractmethod
    def lookup(self, ids: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each table's vectors for ids on the device: distinct under the numba forms, and with repeats otherwise."""

    @abstractmethod
    def apply_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """Updates the looked-up rows of all but frozen tables, with the sum of all ranks' gradients by them."""

    @abstractmethod
    def read(self, table: str, rows: np.ndarray) -> Tensor:
        """See `Readable`."""

    def whole(self, table: str) -> Tensor | None:
        """See `Readable`."""
        return None

    def initialise(self, seed: int) -> None:
        for name, shard in self.shards.items():
            spec = self.specs[name]
            shard.accumulators.zero_()
            if not spec.init_std:
                shard.weights.fill_(spec.init_mean)
                continue
            for start, stop in shard.chunks():
                shard.fill(start, spec.initial_rows(seed, start, stop), np.zeros(stop - start))

    def owned_range(self, table: str) -> tuple[int, int]:
        """The rows that this rank saves and, if the table is sharded, holds."""
        num_rows = self.specs[table].num_rows
        block = rows_per_rank(num_rows, self.world.size)
        return min(self.world.rank * block, num_rows), min((self.world.rank + 1) * block, num_rows)


def rows_per_rank(num_rows: int, num_ranks: int) -> int:
    return math.ceil(num_rows / num_ranks)
