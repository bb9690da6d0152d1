"""Chooses between the two placements of tables."""

from collections.abc import Sequence
from importlib.util import find_spec

from distrib.errors import UserError
from distrib.models.table import Table
from distrib.parallel.replicated import ReplicatedTables
from distrib.parallel.tables import Tables
from distrib.parallel.world import World


def has_torchrec() -> bool:
    return all(find_spec(package) for package in ("torchrec", "fbgemm_gpu"))


def choose_placement(wanted: str, num_ranks: int) -> str:
    if wanted == "auto":
        return "sharded" if num_ranks > 1 and has_torchrec() else "ddp"
    if wanted == "sharded" and not has_torchrec():
        raise UserError("parallel=sharded needs TorchRec and FBGEMM (see docs/install.md); or use parallel=ddp")
    return wanted


def place(specs: Sequence[Table], placement: str, world: World) -> Tables:
    if placement == "ddp" or not specs:
        return ReplicatedTables(specs, world)
    try:
        from distrib.parallel.sharded import ShardedTables
    except (ImportError, OSError) as error:
        raise UserError(f"TorchRec does not load ({error}); see docs/install.md, or use parallel=ddp") from error
    return ShardedTables(specs, world)
