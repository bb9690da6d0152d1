"""How much memory a rank needs to train. Mapped files are left out: ranks share them, and the kernel can drop them."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distrib.console import logger
from distrib.data.dataset import Dataset, Side
from distrib.data.history import History
from distrib.errors import UserError
from distrib.models.backbones.lightgcn import fan_outs
from distrib.models.method import CosineMethod, Method
from distrib.models.model import Model
from distrib.models.table import Table
from distrib.parallel.placement import (
    USABLE_SHARE,
    Hardware,
    Sharding,
    even_shardings,
    faster_placement,
    has_torchrec,
    why_not_sharded,
)
from distrib.parallel.tables import rows_per_rank
from distrib.parallel.world import World
from distrib.runs.options import TrainOptions
from distrib.training import settings

_FLOAT = 4
# Counts, codes, orders and scores that a rank holds for every user and item.
_BYTES_A_NODE = {"user": 40, "item": 100}
# A pair's place in both of LightGCN's neighbour lists, and in both whole matrices of its exact form.
_BYTES_AN_EDGE = {"scalable": 8, "exact": 32}


@dataclass(frozen=True)
class Workload:
    options: TrainOptions  # with the derived values
    method: Method
    specs: Sequence[Table]
    nodes: Mapping[Side, int]
    num_rows: int

    @classmethod
    def of(cls, options: TrainOptions, dataset: Dataset) -> "Workload":
        """At its largest, when the model has learned every split that it will."""
        history = History(dataset, dataset.splits if options.refit and dataset.is_everyday else ["train"])
        return cls.of_model(options, Model(options.method, options.backbone, history, options.seed))

    @classmethod
    def of_model(cls, options: TrainOptions, model: Model) -> "Workload":
        nodes: dict[Side, int] = {"user": model.history.num_users, "item": model.history.num_items}
        return cls(options, model.method, model.specs, nodes, model.history.num_rows)


class Footprint(NamedTuple):
    """Bytes on the fullest rank. The first three are on its device, and the others on the host."""

    tables: int
    step: int
    ranking: int
    host_tables: int  # those that its GPU has no room for
    indexes: int
    saving: int  # a CPU rank makes this copy only where it fits

    def peaks(self, device: str) -> tuple[int, int]:
        """On the GPU and on the host. A checkpoint is written behind the steps that follow a ranking."""
        if device == "cuda":
            return self.tables + max(self.step, self.ranking), self.host_tables + self.indexes + self.saving
        return 0, self.tables + self.indexes + max(self.step + self.saving, self.ranking)

    def fits(self, hardware: Hardware, share: float = 1) -> bool:
        on_gpu, on_host = (self if hardware.device == "cuda" else self._replace(saving=0)).peaks(hardware.device)
        return on_gpu <= share * hardware.gpu_bytes and on_host <= share * hardware.host_bytes


def estimate(
    workload: Workload, placement: str, hardware: Hardware, shardings: Mapping[str, Sharding] | None = None
) -> Footprint:
    specs, num_ranks = workload.specs, hardware.num_ranks
    shardings = shardings or even_shardings(specs, placement)
    held = [_held(specs, shardings, num_ranks, rank) for rank in {0, *(each.rank for each in shardings.values())}]
    tables, host_tables = map(max, zip(*held, strict=True))
    saving = sum(rows_per_rank(spec.num_rows, num_ranks) * (spec.dim + 1) for spec in specs) * _FLOAT
    indexes = sum(count * _BYTES_A_NODE[side] for side, count in workload.nodes.items())
    indexes += workload.num_rows * _BYTES_AN_EDGE.get(_graph_form(workload.options), 0)
    step, ranking = _step_floats(workload, placement, num_ranks), _ranking_floats(workload, num_ranks)
    return Footprint(tables, step * _FLOAT, ranking * _FLOAT, host_tables, indexes, saving)


def _held(specs: Sequence[Table], shardings: Mapping[str, Sharding], num_ranks: int, rank: int) -> tuple[int, int]:
    """That rank's bytes of tables on its device and on the host. The optimizer's state is always on the device."""
    floats = [0, 0]
    for spec in specs:
        sharding = shardings[spec.name]
        rows = sharding.held_rows(spec, num_ranks, rank)
        floats[0] += rows
        floats[sharding.in_host_memory] += rows * sharding.width(spec)
    return floats[0] * _FLOAT, floats[1] * _FLOAT


def _step_floats(workload: Workload, placement: str, num_ranks: int) -> int:
    options, layout = workload.options, settings.layout_of(workload.options)
    groups = math.ceil(layout.num_groups / num_ranks)
    rows, negatives = groups * layout.group_size, getattr(options.method, "negatives", 1)
    shares_negatives = isinstance(workload.method, CosineMethod)
    ids = {"user": rows, "item": rows + negatives * (groups if shares_negatives else rows)}
    # A looked-up row and its gradient, and then the buffers that they travel in.
    copies = 4 if placement == "sharded" else 2 if num_ranks == 1 else 4 + 2 * num_ranks
    floats = 0
    for spec in workload.specs:
        looked_up = ids[spec.side]
        if spec.encoder is not None and options.backbone.form == "exact":
            looked_up, floats = spec.num_rows, floats + min(options.backbone.layers, 2) * spec.num_nodes * spec.dim
        elif spec.encoder is not None and options.backbone.form == "scalable":
            paths = [1, *itertools.accumulate(fan_outs(options.backbone), operator.mul)]
            looked_up = sum(count * sum(paths[side != spec.side :: 2]) for side, count in ids.items())
        floats += min(looked_up, spec.num_rows) * spec.dim * copies + 2 * rows * negatives
        if shares_negatives:
            floats += 3 * ids[spec.side] * spec.dim
    return floats


def _ranking_floats(workload: Workload, num_ranks: int) -> int:
    width = getattr(workload.options.method, "dim", 0)
    # The rank's items' vectors.
    floats = rows_per_rank(workload.nodes["item"], num_ranks) * width
    return floats + (3 * min(workload.nodes.values()) * width if _graph_form(workload.options) else 0)


def _graph_form(options: TrainOptions) -> str:
    """A method that averages over the graph when ranking holds what the scalable LightGCN does."""
    return options.backbone.form or ("scalable" if getattr(options.method, "hops", 0) else "")


def best_placement(workload: Workload, hardware: Hardware) -> tuple[str, str]:
    """What `parallel=auto` takes if both placements work, and why."""
    can_spread = hardware.num_ranks > 1 or hardware.device == "cuda"
    if can_spread and not estimate(workload, "ddp", hardware).fits(hardware, USABLE_SHARE):
        return "sharded", "whole tables do not fit on each rank"
    rows = settings.layout_of(workload.options).batch_size // hardware.num_ranks
    faster = faster_placement(workload.specs, dict.fromkeys((spec.name for spec in workload.specs), rows), hardware)
    if faster == "ddp":
        return faster, "the tables fit on each rank, and it is the faster"
    return faster, "it is the faster with this many ranks and rows a step"


def choose_placement(options: TrainOptions, model: Model, world: World) -> str:
    """All ranks call it together. An explicit choice never gives way to the other."""
    if options.parallel != "auto":
        _require(options.parallel, world)
        return options.parallel
    workload, hardware = Workload.of_model(options, model), Hardware.of(world)
    placement, reason = best_placement(workload, hardware)
    if placement == "sharded" and (problem := why_not_sharded(world)):
        if shortage := _shortage(workload, "ddp", hardware):
            raise UserError(f"{shortage}. Here {problem}; see docs/install.md")
        placement, reason = "ddp", problem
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
        raise UserError(
            f"parallel=sharded needs TorchRec and FBGEMM: {problem}; see docs/install.md, or use parallel=ddp"
        )


def _shortage(workload: Workload, placement: str, hardware: Hardware) -> str | None:
    """What is lacking beyond doubt: only the tables' size is exact, so the rest counts half."""
    parts = estimate(workload, placement, hardware)
    working = max(parts.step, parts.ranking) // 2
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
