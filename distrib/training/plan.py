"""What `train` would need on a cluster, before anyone queues for it."""

import dataclasses
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from distrib.data.dataset import Dataset, Side
from distrib.data.history import History
from distrib.errors import UserError
from distrib.models.backbones.lightgcn import MOST_EXACT_ROWS
from distrib.options import option
from distrib.parallel.placement import choose_placement
from distrib.runs.options import TrainOptions
from distrib.training import footprint, settings
from distrib.training.footprint import Footprint, Workload
from distrib.training.source import TrainingData

_MOST_CODES = 2**31 - 1
_ROWS_A_USER = 20


@dataclass(kw_only=True)
class Shape:
    """Print the placement that `train` would use, each rank's memory, and a batch size that feeds every rank.

    It takes data= or counts, the cluster's shape, and any option of `train`.

    Examples:
      popshift plan data=dataset nodes=2 gpus_per_node=8 memory_gb=80
      popshift plan users=50000000 items=5000000 ranks_per_node=4 method=tide method.dim=128
    """

    users: int | None = option("How many users, in place of data=.", None, minimum=1, maximum=_MOST_CODES)
    items: int | None = option("How many items, in place of data=.", None, minimum=1, maximum=_MOST_CODES)
    rows: int | None = option(f"How many rows, with those; by default {_ROWS_A_USER} a user.", None, minimum=1)
    nodes: int = option("Machines.", 1, minimum=1, maximum=4096)
    gpus_per_node: int | None = option("GPUs on each, with one rank a GPU.", None, minimum=1, maximum=1024)
    ranks_per_node: int | None = option("Ranks on each, to train on the CPU; by default 1.", None, minimum=1)
    memory_gb: float | None = option("A GPU's memory, or a node's without GPUs, to see if it fits.", None, above=0)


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


@dataclass(frozen=True)
class Plan:
    placement: str
    num_ranks: int
    batch_size: int  # the least that gives every rank the same number of groups
    footprint: Footprint


def workload_of(options: PlanOptions) -> Workload:
    _check(options)
    with tempfile.TemporaryDirectory() as scratch:
        find = _of_data if options.train.data else _of_counts
        return find(options, Path(scratch) / "dataset")


def _check(options: PlanOptions) -> None:
    shape = options.shape
    if options.train.data and (shape.users or shape.items or shape.rows):
        raise UserError("give either data= or the counts users= and items=, not both")
    if not options.train.data and not (shape.users and shape.items):
        raise UserError("give data=, or both users= and items=")
    if shape.gpus_per_node and (shape.ranks_per_node or options.train.device == "cpu"):
        raise UserError("gpus_per_node= means one rank a GPU; leave out ranks_per_node= and device=cpu")


def plan_for(workload: Workload, num_ranks: int) -> Plan:
    wanted, layout = workload.options.parallel, settings.layout_of(workload.options)
    placement = choose_placement(wanted, num_ranks) if wanted == "auto" else wanted
    groups_each = math.ceil(layout.num_groups / num_ranks)
    batch_size = layout.batch_size if num_ranks == 1 else groups_each * num_ranks * workload.options.train.group_size
    return Plan(placement, num_ranks, batch_size, footprint.estimate(workload, placement, num_ranks))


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
        settled["backbone.form"] = train.backbone.form or ("exact" if num_rows <= MOST_EXACT_ROWS else "scalable")
    row = np.arange(500)
    dataset = prepare_table({"user_id": row % 47, "item_id": row % 29, "timestamp": 10**9 + row}, scratch)
    tiny = Workload.of(_with_derived(train, dataset, settled), dataset)
    # Distinct counts add up to the rows at most, which bounds a table with a row for each count.
    most_counts = math.isqrt(2 * num_rows)
    specs = [
        dataclasses.replace(
            spec,
            num_nodes=nodes[spec.side] if spec.categories is None else min(nodes[spec.side], most_counts),
            categories=None,
        )
        for spec in tiny.specs
    ]
    return dataclasses.replace(tiny, specs=specs, nodes=nodes, num_rows=num_rows)
