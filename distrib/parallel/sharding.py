"""Where a table's rows lie, and the hardware that must hold them. Describing either needs no TorchRec."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from distrib import resources
from distrib.models.table import Table
from distrib.parallel.tables import rows_per_rank
from distrib.parallel.world import World

# A larger table is never whole on one rank.
SMALL_TABLE_BYTES = 32 << 20
# Of a rank's memory, what a placement may plan to fill.
USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Hardware:
    device: str
    num_ranks: int
    local_ranks: int
    gpu_bytes: float
    host_bytes: float  # a rank's share
    shares_memory: bool = False  # `ddp` then holds one copy of the tables

    @classmethod
    def of(cls, world: World) -> "Hardware":
        """The memory is the smallest rank's. All ranks call it together."""
        gpu = torch.cuda.mem_get_info(world.device)[1] if world.device.type == "cuda" else 0
        gpus, hosts = zip(*world.gather((gpu, resources.most_host_bytes(world.local_size))), strict=True)
        return cls(world.device.type, world.size, world.local_size, min(gpus), min(hosts), world.shares_memory)


class Sharding(NamedTuple):
    """Where one table lies, in TorchRec's words."""

    kind: str  # row_wise, table_wise or data_parallel
    rank: int = 0  # a table_wise table's
    in_host_memory: bool = False  # and read by the GPU from there

    def held_rows(self, spec: Table, num_ranks: int, rank: int) -> int:
        """Blocks are padded to one size, as FBGEMM fails where a rank owns no row."""
        if self.kind == "row_wise":
            return rows_per_rank(spec.num_rows, num_ranks)
        return spec.num_rows if self.kind == "data_parallel" or rank == self.rank else 0

    def width(self, spec: Table) -> int:
        return spec.dim if self.kind == "data_parallel" else padded_width(spec)


def padded_width(spec: Table) -> int:
    """FBGEMM takes multiples of 4."""
    return math.ceil(spec.dim / 4) * 4


def is_small(spec: Table) -> bool:
    return spec.num_rows * spec.dim * 4 <= SMALL_TABLE_BYTES


def is_hot(spec: Table) -> bool:
    """Most nodes share a few rows of a table by popularity, so whichever rank held those would serve all the others."""
    return spec.categories is not None and is_small(spec)


def even_shardings(specs: Sequence[Table], placement: str) -> dict[str, Sharding]:
    """What `ddp` does, or what `sharded` comes close to, without asking TorchRec's planner."""
    return {
        spec.name: Sharding("data_parallel" if placement != "sharded" or is_hot(spec) else "row_wise") for spec in specs
    }
