"""The two placements of tables: which is faster, and whether `sharded` works here."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

from distrib.errors import first_line
from distrib.models.table import Table
from distrib.parallel.replicated import FirstRankTables, ReplicatedTables
from distrib.parallel.sharding import Hardware, is_hot
from distrib.parallel.shared import SharedTables
from distrib.parallel.tables import Tables
from distrib.parallel.world import World

# What `parallel=auto` can take beside the two that have names: `ddp`, where only the first rank takes steps.
FIRST_RANK = "ddp on the first rank"


class _Costs(NamedTuple):
    """Rates are in looked-up bytes a second."""

    computing: float
    within_node: float  # taking in other ranks' rows
    between_nodes: float
    ddp_seconds: float  # that any step's exchanges take
    sharded_seconds: float


# The CPU's fit InvCF's processor time on 1, 2 and 4 ranks over gloo. A GPU computes as an H100 did in trials; its links
# are assumed to be NVLink and 200 Gbit/s, and a sharded step is not captured.
_COSTS = {"cpu": _Costs(0.8e9, 0.6e9, 0.6e9, 1e-3, 8e-3), "cuda": _Costs(40e9, 100e9, 25e9, 1e-4, 2e-3)}


def by_speed(specs: Sequence[Table], lookups: Mapping[str, int], hardware: Hardware) -> list[str]:
    """The fastest first. Under `ddp` a rank takes in every other's gradients; under `sharded` its rows come and go."""
    if hardware.shares_memory or hardware.num_ranks == 1:
        return ["ddp"]
    costs, count = _COSTS[hardware.device], hardware.num_ranks
    sizes = {spec: lookups.get(spec.name, 0) * spec.dim * 4 for spec in specs}
    rate = costs.within_node if count == hardware.local_ranks else costs.between_nodes
    sending = sum(size for spec, size in sizes.items() if not is_hot(spec)) / rate * (count - 1)
    seconds = {
        FIRST_RANK: sum(sizes.values()) / costs.computing * (count - 1),
        "ddp": costs.ddp_seconds + sending,
        "sharded": costs.sharded_seconds + 2 * sending / count,
    }
    return sorted(seconds, key=seconds.__getitem__)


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
    if placement == FIRST_RANK:
        return FirstRankTables(specs, world)
    if placement == "ddp" or not specs:
        return (SharedTables if specs and world.shares_memory else ReplicatedTables)(specs, world)
    from distrib.parallel.sharded import ShardedTables

    return ShardedTables(specs, world)
