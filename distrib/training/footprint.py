"""How much memory a rank needs to train. Mapped files are left out: ranks share them, and the kernel can drop them."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from distrib import resources
from distrib.data.dataset import Dataset, Side
from distrib.data.history import History
from distrib.errors import UserError
from distrib.models.backbones.lightgcn import fan_outs
from distrib.models.method import CosineMethod, Method
from distrib.models.registry import method_class
from distrib.models.table import Table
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
    """The larger of the two fits."""

    options: TrainOptions  # with the derived values
    method: Method
    specs: Sequence[Table]
    nodes: Mapping[Side, int]
    num_rows: int

    @classmethod
    def of(cls, options: TrainOptions, dataset: Dataset) -> "Workload":
        history = History(dataset, dataset.splits if options.refit and dataset.is_everyday else ["train"])
        with torch.random.fork_rng(devices=[]):
            method = method_class(options.method.name)(options.method, history)
        nodes: dict[Side, int] = {"user": history.num_users, "item": history.num_items}
        return cls(options, method, method.tables(), nodes, history.num_rows)


class Footprint(NamedTuple):
    """Bytes on one rank. The first three are on its device, and the others on the host."""

    tables: int
    step: int
    ranking: int
    indexes: int
    copy: int  # of a checkpoint, made only where it fits

    def peaks(self, device: str) -> tuple[int, int]:
        """On the GPU and on the host. A checkpoint is written behind the steps that follow a ranking."""
        if device == "cuda":
            return self.tables + max(self.step, self.ranking), self.indexes + self.copy
        return 0, self.tables + self.indexes + max(self.step + self.copy, self.ranking)

    def least(self, device: str) -> int:
        """What its device needs beyond doubt: only the tables' size is exact, so the rest counts half."""
        return self.tables + (max(self.step, self.ranking) + self.indexes * (device == "cpu")) // 2


def estimate(workload: Workload, placement: str, num_ranks: int) -> Footprint:
    specs = workload.specs
    copy = sum(rows_per_rank(spec.num_rows, num_ranks) * (spec.dim + 1) for spec in specs)
    if placement == "sharded":
        tables = sum(rows_per_rank(spec.num_rows, num_ranks) * (math.ceil(spec.dim / 4) * 4 + 1) for spec in specs)
    else:
        tables = sum(spec.num_rows * (spec.dim + 1) for spec in specs)
    indexes = sum(count * _BYTES_A_NODE[side] for side, count in workload.nodes.items())
    indexes += workload.num_rows * _BYTES_AN_EDGE.get(_graph_form(workload.options), 0)
    step, ranking = _step_floats(workload, placement, num_ranks), _ranking_floats(workload, num_ranks)
    return Footprint(tables * _FLOAT, step * _FLOAT, ranking * _FLOAT, indexes, copy * _FLOAT)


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


def fit_check(placement: str, world: World) -> Callable[[TrainOptions, Dataset], None]:
    """All ranks make it together; any of them can then call it, to refuse what the smallest cannot hold."""
    on_gpu = world.device.type == "cuda"
    room = min(
        world.gather(
            torch.cuda.mem_get_info(world.device)[1] if on_gpu else resources.most_host_bytes(world.local_size)
        )
    )

    def check(options: TrainOptions, dataset: Dataset) -> None:
        least = estimate(Workload.of(options, dataset), placement, world.size).least(world.device.type)
        if least > room:
            spread = "use more nodes" if placement == "sharded" else "spread it over nodes with parallel=sharded"
            raise UserError(
                f"this model needs at least {size_text(least)} of memory on each rank, and a rank has "
                f"{size_text(room)}; lower method.dim or train.batch_size, or {spread} (see `popshift plan`)"
            )

    return check


def size_text(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.2f} GB"
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
