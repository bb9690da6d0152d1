"""The two placements of tables: which is faster, and whether `sharded` works here."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec

import torch

from distrib.errors import first_line
from distrib.models.table import Table
from distrib.parallel.replicated import ReplicatedTables
from distrib.parallel.sharding import Hardware, is_hot
from distrib.parallel.tables import Tables
from distrib.parallel.world import World

# By device: the bytes a second at which a rank takes in others' rows, and the seconds that TorchRec adds to a step.
# The CPU's fit InvCF's processor time on 1, 2 and 4 ranks. The GPU's are assumed: 200 Gbit/s, and no captured step.
_COSTS = {"cpu": (0.6e9, 8e-3), "cuda": (25e9, 2e-3)}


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
