"""The two placements of tables: what each puts on a rank, which is faster, and whether `sharded` works here."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

from distrib import resources
from distrib.errors import first_line
from distrib.models.table import Table
from distrib.parallel.replicated import ReplicatedTables
from distrib.parallel.tables import Tables, rows_per_rank
from distrib.parallel.world import World

# A larger table is never whole on one rank.
SMALL_TABLE_BYTES = 32 << 20
# Of a rank's memory, what a placement may plan to fill.
USABLE_SHARE = 0.9
# By device: the bytes a second at which a rank takes in others' rows, and the seconds that TorchRec adds to a step.
# The CPU's fit InvCF's processor time on 1, 2 and 4 ranks. The GPU's are assumed: 200 Gbit/s, and no captured step.
_COSTS = {"cpu": (0.6e9, 8e-3), "cuda": (25e9, 2e-3)}


@dataclass(frozen=True)
class Hardware:
    device: str
    num_ranks: int
    local_ranks: int
    gpu_bytes: float
    host_bytes: float  # a rank's share

    @classmethod
    def of(cls, world: World) -> "Hardware":
        """The memory is the smallest rank's. All ranks call it together."""
        gpu = torch.cuda.mem_get_info(world.device)[1] if world.device.type == "cuda" else 0
        gpus, hosts = zip(*world.gather((gpu, resources.most_host_bytes(world.local_size))), strict=True)
        return cls(world.device.type, world.size, world.local_size, min(gpus), min(hosts))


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
        spec.name: Sharding("data_parallel" if placement == "ddp" or is_hot(spec) else "row_wise") for spec in specs
    }


def faster_placement(specs: Sequence[Table], lookups: Mapping[str, int], hardware: Hardware) -> str:
    """Under `ddp` a rank takes in every other's gradients. Under `sharded` its rows come and their gradients go."""
    rate, overhead = _COSTS[hardware.device]
    seconds = sum(lookups.get(spec.name, 0) * spec.dim * 4 for spec in specs if not is_hot(spec)) / rate
    others = hardware.num_ranks - 1
    return "sharded" if overhead + 2 * seconds * others / hardware.num_ranks < seconds * others else "ddp"


def has_torchrec() -> bool:
    return all(find_spec(package) for package in ("torchrec", "fbgemm_gpu"))


def why_not_sharded(world: World) -> str | None:
    """None if it works on every rank. All ranks call it together."""
    return next(filter(None, world.gather(try_torchrec(world.device))), None)


@cache
def try_torchrec(device: torch.device | None) -> str | None:
    """What stops it from loading and, given a device, from training there. No version or name tells that."""
    if not has_torchrec():
        return "TorchRec and FBGEMM are not installed"
    # FBGEMM logs what it is about to raise.
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        from distrib.parallel.fused import try_kernels

        if device is not None:
            try_kernels(device)
    except Exception as error:  # a mismatched binary fails in any way
        cause = first_line(error.__cause__ or error)
        return f"TorchRec and FBGEMM do not work on this machine ({cause})"
    finally:
        logging.disable(disabled)
    return None


def place(specs: Sequence[Table], placement: str, world: World) -> Tables:
    if placement == "ddp" or not specs:
        return ReplicatedTables(specs, world)
    from distrib.parallel.sharded import ShardedTables

    return ShardedTables(specs, world)
