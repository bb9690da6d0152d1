"""How much memory a rank needs to train. Mapped files are left out: ranks share them, and the kernel can drop them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distrib.console import logger
from distrib.data.blocks import MOST_HELD
from distrib.data.dataset import Dataset, Side
from distrib.data.history import History
from distrib.data.parts import SHUFFLED_ROW_GROUP
from distrib.errors import UserError
from distrib.jobs import settings
from distrib.kernels.index import INDEX_SHARE
from distrib.models.model import Model
from distrib.models.needs import Needs, Sizes
from distrib.models.table import Table
from distrib.parallel.placement import FIRST_RANK, by_speed, has_torchrec, why_not_sharded
from distrib.parallel.sharding import USABLE_SHARE, Hardware, Sharding, even_shardings
from distrib.parallel.tables import rows_per_rank
from distrib.parallel.world import World
from distrib.ranking.scorer import ITEMS_SHARE
from distrib.runs.options import TrainOptions
from distrib.runs.share import FILES_AT_ONCE, PIECE_BYTES
from distrib.training.checkpoints import MOST_COPIED_BYTES

_FLOAT = COUNTED_BYTES = 4
# With fewer, the interpreter's part of a step, which every rank repeats, is most of it.
_FEWEST_ROWS_A_RANK = 1024
# The loader holds about a row group for each of a step's groups, as read and as cut into steps. A GPU's holds several.
_BYTES_A_ROW_READ = {"cpu": 100, "cuda": 400}
# Counts, codes, orders and scores that a rank holds for every user and item.
_BYTES_A_NODE = {"user": 40, "item": 100}


@dataclass(frozen=True)
class Workload:
    options: TrainOptions  # with the derived values
    model: Model
    specs: Sequence[Table]
    nodes: Mapping[Side, int]
    num_rows: int

    @classmethod
    def of(cls, options: TrainOptions, dataset: Dataset) -> "Workload":
        """At its largest, when the model has learned every split that it will."""
        history = History(dataset, dataset.splits if options.refit and dataset.is_refitted else ["train"])
        return cls.of_model(options, Model(options.method, options.backbone, history, options.seed))

    @classmethod
    def of_model(cls, options: TrainOptions, model: Model) -> "Workload":
        nodes: dict[Side, int] = {"user": model.history.num_users, "item": model.history.num_items}
        return cls(options, model, model.specs, nodes, model.history.num_rows)

    def needs(self, num_ranks: int) -> Needs:
        layout = settings.layout_of(self.options)
        groups = math.ceil(layout.num_groups / num_ranks)
        return self.model.needs(Sizes(groups * layout.group_size, groups, self.nodes, self.num_rows))


class Footprint(NamedTuple):
    """Bytes on the fullest rank, with its part of what a node's ranks share. The first four are on its device."""

    tables: int
    step: int
    ranking: int
    gpu_indexes: int  # what a draw reads and the counted tables, unless they are so large that the host does that work
    host_tables: int  # those that its GPU has no room for
    indexes: int
    loading: int
    saving: int

    def peaks(self, device: str) -> tuple[int, int]:
        """On the GPU and on the host. A checkpoint is written behind the steps that follow a ranking."""
        if device == "cuda":
            on_host = self.host_tables + self.indexes + self.loading + self.saving
            return self.tables + self.gpu_indexes + max(self.step, self.ranking), on_host
        return 0, self.tables + self.indexes + max(self.step + self.loading + self.saving, self.ranking)

    def fits(self, hardware: Hardware, share: float = 1) -> bool:
        on_gpu, on_host = self.peaks(hardware.device)
        return on_gpu <= share * hardware.gpu_bytes and on_host <= share * hardware.host_bytes


def estimate(
    workload: Workload, placement: str, hardware: Hardware, shardings: Mapping[str, Sharding] | None = None
) -> Footprint:
    specs, num_ranks = workload.specs, hardware.num_ranks
    shardings = shardings or even_shardings(specs, placement)
    held = [_held(specs, shardings, num_ranks, rank) for rank in {0, *(each.rank for each in shardings.values())}]
    tables, host_tables = map(max, zip(*held, strict=True))
    trainers, is_shared = 1 if placement == FIRST_RANK else num_ranks, hardware.shares_memory and placement == "ddp"
    owned = sum(rows_per_rank(spec.num_rows, trainers) * (spec.dim + 1) for spec in specs) * _FLOAT
    tables = owned if is_shared else tables
    saving = owned if owned <= MOST_COPIED_BYTES else FILES_AT_ONCE * PIECE_BYTES
    needs = workload.needs(trainers)
    indexes = needs.index_bytes + sum(count * _BYTES_A_NODE[side] for side, count in workload.nodes.items())
    # Longer arrays are temporary files.
    shared = needs.history_bytes_a_row * workload.num_rows * (workload.num_rows <= MOST_HELD)
    shared += sum(COUNTED_BYTES * count for count in needs.counted_entries if count <= MOST_HELD)
    indexes += shared // hardware.local_ranks
    step = _step_floats(workload, needs, placement == "sharded" or is_shared, trainers)
    ranking = needs.ranking_floats + _ranked_floats(workload.nodes["item"], needs.item_width, hardware)
    gpu_indexes = 0
    for size in needs.gpu_bytes_a_row * workload.num_rows, *(2 * _FLOAT * count for count in needs.counted_entries):
        gpu_indexes += size * (size <= INDEX_SHARE * (hardware.gpu_bytes - tables - gpu_indexes))
    layout = settings.layout_of(workload.options)
    rows_read = min(math.ceil(layout.num_groups / trainers) * SHUFFLED_ROW_GROUP, workload.num_rows // trainers)
    loading = rows_read * _BYTES_A_ROW_READ[hardware.device]
    return Footprint(tables, step * _FLOAT, ranking * _FLOAT, gpu_indexes, host_tables, indexes, loading, saving)


def _ranked_floats(num_items: int, width: int, hardware: Hardware) -> int:
    """Of all items if they fit, in one copy for a node's CPU ranks. The CPU's kernel adds a byte for each float."""
    on_cpu = hardware.device == "cpu"
    sharers, room = (hardware.local_ranks, hardware.host_bytes) if on_cpu else (1, hardware.gpu_bytes)
    holders = sharers if num_items * width * _FLOAT <= ITEMS_SHARE * room * sharers else hardware.num_ranks
    return rows_per_rank(num_items, holders) * (width + width // _FLOAT * on_cpu)


def _held(specs: Sequence[Table], shardings: Mapping[str, Sharding], num_ranks: int, rank: int) -> tuple[int, int]:
    """That rank's bytes of tables on its device and on the host. The optimizer's state is always on the device."""
    floats = [0, 0]
    for spec in specs:
        sharding = shardings[spec.name]
        rows = sharding.held_rows(spec, num_ranks, rank)
        floats[0] += rows
        floats[sharding.in_host_memory] += rows * sharding.width(spec)
    return floats[0] * _FLOAT, floats[1] * _FLOAT


def _step_floats(workload: Workload, needs: Needs, is_divided: bool, num_ranks: int) -> int:
    # A looked-up row and its gradient, and then the buffers that they travel in.
    copies = 4 if is_divided else 2 if num_ranks == 1 else 4 + 2 * num_ranks
    return needs.step_floats + copies * sum(needs.lookups.get(spec.name, 0) * spec.dim for spec in workload.specs)


def best_placement(workload: Workload, hardware: Hardware, can_shard: bool = True) -> tuple[str, str]:
    """What `parallel=auto` takes, and why."""
    can_spread = can_shard and (hardware.num_ranks > 1 or hardware.device == "cuda") and not hardware.shares_memory
    if can_spread and not estimate(workload, "ddp", hardware).fits(hardware, USABLE_SHARE):
        return "sharded", "whole tables do not fit on each rank"
    ranked = by_speed(workload.specs, workload.needs(hardware.num_ranks).lookups, hardware)
    fastest = next(each for each in ranked if can_shard or each != "sharded")
    batch_size = settings.layout_of(workload.options).batch_size
    small = f"a step of {batch_size:,} rows is too small to gain much from {hardware.num_ranks} ranks"
    if fastest == FIRST_RANK:
        return fastest, f"{small}, so they divide only the work between steps. A larger train.batch_size uses them all"
    if fastest == "sharded":
        return fastest, "it is the faster with this many ranks and rows a step"
    if not hardware.shares_memory:
        return fastest, "the tables fit on each rank, and it is the faster"
    is_small = batch_size < _FEWEST_ROWS_A_RANK * hardware.num_ranks
    return fastest, "the ranks share one copy of the tables" + f", but {small}" * is_small


def choose_placement(options: TrainOptions, model: Model, world: World) -> str:
    """All ranks call it together. An explicit choice never gives way to the other."""
    if options.parallel != "auto":
        _require(options.parallel, world)
        return options.parallel
    workload, hardware = Workload.of_model(options, model), Hardware.of(world)
    placement, reason = best_placement(workload, hardware)
    if placement == "sharded" and (problem := why_not_sharded(world)):
        if shortage := _shortage(workload, "ddp", hardware):
            raise UserError(f"{shortage}. {problem}; see docs/install.md")
        placement, reason = best_placement(workload, hardware, can_shard=False)[0], problem
    if model.specs and (world.size > 1 or placement == "sharded"):
        logger.info(f"parallel=auto takes {placement}: {reason}.")
    return placement


def fit_check(wanted: str, world: World) -> Callable[[TrainOptions, Dataset], None]:
    """All ranks make it together; any of them can then call it, to refuse what the smallest cannot hold."""
    _require(wanted, world)
    hardware = Hardware.of(world)
    roomiest = wanted if wanted != "auto" else "sharded" if has_torchrec() else "ddp"

    def check(options: TrainOptions, dataset: Dataset) -> None:
        if shortage := _shortage(Workload.of(options, dataset), roomiest, hardware):
            raise UserError(shortage)

    return check


def _require(wanted: str, world: World) -> None:
    if wanted == "sharded" and (problem := why_not_sharded(world)):
        raise UserError(f"parallel=sharded needs TorchRec, and {problem}; see docs/install.md, or use parallel=ddp")


def _shortage(workload: Workload, placement: str, hardware: Hardware) -> str | None:
    """What is lacking beyond doubt: only the tables' size is exact, so the rest counts half."""
    parts = estimate(workload, placement, hardware)
    working = max(parts.step, parts.ranking) // 2
    needs: list[tuple[float, float, str]]
    if hardware.device == "cpu":
        needs = [(parts.tables + working + parts.indexes // 2, hardware.host_bytes, "memory")]
    else:
        moved = min(parts.tables, max(0, parts.tables + working - hardware.gpu_bytes)) if placement == "sharded" else 0
        needs = [
            (parts.tables - moved + working, hardware.gpu_bytes, "GPU memory"),
            (moved + parts.indexes // 2, hardware.host_bytes, "host memory"),
        ]
    spread = "use more nodes" if placement == "sharded" else "spread it over nodes with parallel=sharded"
    for least, room, kind in needs:
        if least > room:
            return (
                f"this model needs at least {size_text(least)} of {kind} on each rank, and a rank has "
                f"{size_text(room)}; lower method.dim or train.batch_size, or {spread} (see `popshift plan`)"
            )
    return None


def size_text(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.2f} GB"
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
