"""TorchRec's planner places the tables. It needs the cluster's description only, not its GPUs."""

from collections.abc import Sequence

from torch import nn
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import KernelConfig, PlannerError, TopologyFactory, TrainerConfig

from distrib.errors import UserError
from distrib.models.table import Table
from distrib.parallel.fused import unplaced_collection
from distrib.parallel.sharding import USABLE_SHARE, Hardware, Sharding, is_hot, is_small
from distrib.parallel.tables import rows_per_rank

# The planner compares placements at this many ids a table and rank.
_IDS = 4096
_UNLIMITED = 1 << 56


def plan_shardings(specs: Sequence[Table], hardware: Hardware) -> dict[str, Sharding]:
    """Ties are broken differently from process to process, so one rank plans for all."""
    shardings = {spec.name: Sharding("data_parallel") for spec in specs}
    planned = [spec for spec in specs if not is_hot(spec)]
    if not planned:
        return shardings
    cluster = TrainerConfig(
        world_size=hardware.num_ranks,
        local_world_size=hardware.local_ranks,
        hbm_cap_bytes=_gpu_room(specs, hardware),
        ddr_cap_bytes=_UNLIMITED,  # jobs/footprint.py checks the host
    )
    planner = EmbeddingShardingPlanner(
        TopologyFactory.create_topology(cluster, kernel_config=KernelConfig(compute_device=hardware.device)),
        batch_size=_IDS,
        constraints={spec.name: _allowed(spec, hardware) for spec in planned},
        storage_reservation=FixedPercentageStorageReservation(0),
        stats=NoopEmbeddingStats(),
    )
    collections = nn.ModuleList(unplaced_collection([spec], hardware.num_ranks) for spec in planned)
    try:
        plan = planner.plan(collections, [EmbeddingCollectionSharder()])
    except PlannerError as error:
        raise UserError("the GPUs are too small even with the tables in host memory; use more of them") from error
    return shardings | {
        name: Sharding(table.sharding_type, table.ranks[0], table.compute_kernel == "fused_uvm")
        for tables in plan.plan.values()
        for name, table in tables.items()
    }


def _allowed(spec: Table, hardware: Hardware) -> ParameterConstraints:
    """Those that give one rank's model. Splitting by columns would split the rows' Adagrad state.

    A table in host memory has no cache on the GPU, which checkpoints and ranking would have to flush.
    """
    if hardware.num_ranks == 1:
        kinds = ["table_wise"]
    else:
        kinds = ["row_wise", "table_wise"] if is_small(spec) else ["row_wise"]
    kernels = ["fused", "fused_uvm"] if hardware.device == "cuda" else ["fused"]
    return ParameterConstraints(sharding_types=kinds, compute_kernels=kernels)


def _gpu_room(specs: Sequence[Table], hardware: Hardware) -> int:
    """For weights. The optimizer's state always stays on the GPU, and ranking copies the rank's items' vectors."""
    rows = {spec: rows_per_rank(spec.num_rows, hardware.num_ranks) for spec in specs}
    ranking = max((rows[spec] * spec.dim for spec in specs if spec.side == "item" and not spec.frozen), default=0)
    room = USABLE_SHARE * hardware.gpu_bytes - 4 * (sum(rows.values()) + ranking)
    return int(max(room, (1 - USABLE_SHARE) * hardware.gpu_bytes))
