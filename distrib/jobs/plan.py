"""What `train` would need on a cluster, before anyone queues for it."""

import dataclasses
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from distrib.console import logger
from distrib.data.dataset import Dataset, Side
from distrib.data.history import History
from distrib.errors import UserError
from distrib.jobs import footprint, settings
from distrib.jobs.footprint import Footprint, Workload
from distrib.jobs.source import TrainingData
from distrib.models.backbones.lightgcn import default_form
from distrib.models.table import Table
from distrib.options import option
from distrib.parallel.placement import try_torchrec
from distrib.parallel.sharding import USABLE_SHARE, Hardware, Sharding, even_shardings
from distrib.resources import spill_folder
from distrib.runs.options import TrainOptions

_MOST_CODES = 2**31 - 1
_ROWS_A_USER = 20
ASSUMED_GPU_GB = 80
_MOST_NODES = 1024


@dataclass(kw_only=True)
class Shape:
    """Print where `train` would place each table, each rank's memory, and a batch size that feeds every rank.

    It takes data= or counts, the cluster's shape, and any option of `train`.

    Examples:
      popshift plan data=dataset nodes=2 gpus_per_node=8 memory_gb=80 host_memory_gb=1000
      popshift plan users=50000000 items=5000000 ranks_per_node=4 method=tide method.dim=128
    """

    users: int | None = option("How many users, in place of data=.", None, minimum=1, maximum=_MOST_CODES)
    items: int | None = option("How many items, in place of data=.", None, minimum=1, maximum=_MOST_CODES)
    rows: int | None = option(
        f"How many rows, with those; by default {_ROWS_A_USER} a user.", None, minimum=1, maximum=10**12
    )
    nodes: int = option("Machines.", 1, minimum=1, maximum=4096)
    gpus_per_node: int | None = option("GPUs on each, with one rank a GPU.", None, minimum=1, maximum=1024)
    ranks_per_node: int | None = option(
        "Ranks on each, to train on the CPU; by default 1.", None, minimum=1, maximum=1024
    )
    memory_gb: float | None = option(
        f"A GPU's memory (by default {ASSUMED_GPU_GB}), or a node's without GPUs.", None, above=0, maximum=1e6
    )
    host_memory_gb: float | None = option("A node's own memory, beside its GPUs.", None, above=0, maximum=1e6)


@dataclass
class PlanOptions:
    shape: Shape
    train: TrainOptions

    @property
    def device(self) -> str:
        return "cuda" if self.train.device == "cuda" or self.shape.gpus_per_node else "cpu"

    @property
    def local_ranks(self) -> int:
        return self.shape.gpus_per_node or self.shape.ranks_per_node or 1

    def hardware(self, nodes: int) -> Hardware:
        shape, on_gpus = self.shape, self.device == "cuda"
        gpu = (shape.memory_gb or ASSUMED_GPU_GB) * on_gpus
        host = shape.host_memory_gb or (not on_gpus and shape.memory_gb) or math.inf
        count, shares_memory = self.local_ranks, not on_gpus and nodes == 1 < self.local_ranks
        return Hardware(self.device, nodes * count, count, gpu * 1e9, host * 1e9 / count, shares_memory)


@dataclass(frozen=True)
class Plan:
    placement: str
    reason: str | None  # why `parallel=auto` takes it
    hardware: Hardware
    shardings: dict[str, Sharding]
    batch_size: int  # the least that gives every rank the same number of groups
    footprint: Footprint


@contextmanager
def workload_of(options: PlanOptions) -> Iterator[Workload]:
    """Its model reads a dataset that lasts as long as the block."""
    _check(options)
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
        find = _of_data if options.train.data else _of_counts
        yield find(options, Path(scratch) / "dataset")


def _check(options: PlanOptions) -> None:
    shape = options.shape
    if options.train.data and (shape.users or shape.items or shape.rows):
        raise UserError("give either data= or the counts users= and items=, not both")
    if not options.train.data and not (shape.users and shape.items):
        raise UserError("give data=, or both users= and items=")
    if shape.gpus_per_node and (shape.ranks_per_node or options.train.device == "cpu"):
        raise UserError("gpus_per_node= means one rank a GPU; leave out ranks_per_node= and device=cpu")


def plan_for(workload: Workload, hardware: Hardware) -> Plan:
    options, num_ranks = workload.options, hardware.num_ranks
    placement, reason = _placement(workload, hardware)
    shardings = even_shardings(workload.specs, placement)
    if placement == "sharded" and not try_torchrec(None):
        from distrib.parallel.planner import plan_shardings

        shardings = plan_shardings(workload.specs, hardware)
    layout = settings.layout_of(options)
    groups_each = math.ceil(layout.num_groups / num_ranks)
    batch_size = layout.batch_size if num_ranks == 1 else groups_each * num_ranks * options.train.group_size
    parts = footprint.estimate(workload, placement, hardware, shardings)
    return Plan(placement, reason, hardware, shardings, batch_size, parts)


def fewest_nodes(workload: Workload, options: PlanOptions) -> int | None:
    """Of more nodes than were given, the fewest that hold every table on their devices."""
    for nodes in range(options.shape.nodes + 1, _MOST_NODES + 1):
        hardware = options.hardware(nodes)
        if footprint.estimate(workload, _placement(workload, hardware)[0], hardware).fits(hardware, USABLE_SHARE):
            return nodes
    return None


def _placement(workload: Workload, hardware: Hardware) -> tuple[str, str | None]:
    wanted = workload.options.parallel
    return footprint.best_placement(workload, hardware) if wanted == "auto" else (wanted, None)


def _with_derived(train: TrainOptions, dataset: Dataset, settled: dict[str, Any]) -> TrainOptions:
    train = TrainOptions.from_flat(train.flat() | settled)
    return TrainOptions.from_flat(train.flat() | settings.derive(train, History(dataset, ["train"])))


def _of_data(options: PlanOptions, scratch: Path) -> Workload:
    source = TrainingData(options.train)
    dataset = source.dataset or source.write(scratch)
    return Workload.of(_with_derived(options.train, dataset, {}), dataset)


def _of_counts(options: PlanOptions, scratch: Path) -> Workload:
    """A method declares its tables for a dataset, so it is shown a tiny one and its answer is scaled."""
    # DuckDB is loaded only where there is a log to read.
    from distrib.data.tables import prepare_table

    shape, train = options.shape, options.train
    assert shape.users and shape.items
    nodes: dict[Side, int] = {"user": shape.users, "item": shape.items}
    num_rows = shape.rows or max(_ROWS_A_USER * shape.users, shape.items)
    settled: dict[str, Any] = {"train.batch_size": train.train.batch_size or settings.default_batch_size(num_rows)}
    if train.backbone.name == "lightgcn":
        settled["backbone.form"] = train.backbone.form or default_form(num_rows)
    row = np.arange(500)
    # What preparing it logs would pass for a description of the user's data.
    was_disabled, logger.disabled = logger.disabled, True
    try:
        dataset = prepare_table({"user_id": row % 47, "item_id": row % 29, "timestamp": 10**9 + row}, scratch)
    finally:
        logger.disabled = was_disabled
    tiny = Workload.of(_with_derived(train, dataset, settled), dataset)
    specs = [_scaled(spec, nodes, num_rows) for spec in tiny.specs]
    return dataclasses.replace(tiny, specs=specs, nodes=nodes, num_rows=num_rows)


def _scaled(spec: Table, nodes: dict[Side, int], num_rows: int) -> Table:
    if spec.side is None:
        return spec
    if spec.categories is None:
        return dataclasses.replace(spec, num_nodes=nodes[spec.side])
    # Distinct counts add up to the rows at most, so there are under √(2 × rows). Real logs have far fewer.
    counts = min(nodes[spec.side], math.isqrt(num_rows))
    return dataclasses.replace(spec, num_nodes=counts, categories=np.arange(counts))
