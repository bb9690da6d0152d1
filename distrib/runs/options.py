"""The options of `popshift train`, which a run records."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from distrib import options
from distrib.data.prepare_options import SplitOptions
from distrib.evaluation.selection import SelectOptions
from distrib.models import registry
from distrib.models.backbones.backbone import BackboneOptions
from distrib.models.method import MethodOptions
from distrib.options import option
from distrib.parallel.world import DEFAULT_TIMEOUT_SECONDS


@dataclass(kw_only=True)
class LoopOptions:
    epochs: int | None = option(
        "The most epochs. By default it is train.max_epochs with early stopping, train.default_epochs without.",
        None,
        minimum=1,
    )
    max_epochs: int = option("The method's limit under early stopping.", 200, minimum=1)
    default_epochs: int = option("The method's length where nothing can stop it early.", 20, minimum=1)
    max_steps: int | None = option("Stop after this many steps, in place of the default lengths.", None, minimum=1)
    patience: int = option("Stop after this many epochs without a better score; 0 keeps the last epoch.", 5, minimum=0)
    batch_size: int | None = option(
        "Rows a step, over all ranks. By default it grows with the log, from 1,024.", None, minimum=1, maximum=1 << 24
    )
    group_size: int = option("Rows that share negatives. Ranks take whole groups.", 128, minimum=1, maximum=8192)
    order: str = option("The order of the rows in an epoch.", "shuffle", choices=("shuffle", "time"))
    workers: int | None = option(
        "Loader threads on each rank; by default from its cores.", None, minimum=0, maximum=256
    )
    compile: bool | None = option("Compile the tensor step. By default on a GPU, if the job will repay it.", None)
    scored_users: int = option("metrics.json covers a sample of a split with more users than this.", 100_000, minimum=1)
    log_every: int = option("Steps between points of the loss curve.", 100, minimum=1)
    timeout: float = option(
        "Seconds to wait for a dead or stuck rank before the job fails.", DEFAULT_TIMEOUT_SECONDS, above=0, maximum=1e6
    )
    profile: bool = option("Write a PyTorch profiler trace of a few steps to RUN/profile/.", False)


@dataclass(kw_only=True)
class CheckpointOptions:
    every_steps: int | None = option("Also save every this many steps.", None, minimum=1)
    every_seconds: float = option("Save when this long has passed since the last save.", 300, above=0)
    keep: int = option("How many of the latest to keep, besides the best.", 3, minimum=1)


@dataclass(kw_only=True)
class TrainOptions:
    """Train a model, score it on held-out rows, and then learn those too. The same command again resumes.

    Examples:
      popshift train data=ratings.csv out=runs/first
      torchrun --nproc_per_node=8 launch/train.py data=dataset method=tide
    """

    data: str | None = option("A dataset, or a log to prepare. By default, a small synthetic log.", None)
    out: str | None = option("The run's folder. By default one under runs/, named after the data and options.", None)
    experiment: str | None = option("A tuned preset, such as yahoo_invcf_mf.", None)
    seed: int = option("Seeds the weights, the order of the rows and the negatives.", 0, minimum=0)
    parallel: str = option("How tables are placed on ranks.", "auto", choices=("auto", "sharded", "ddp"))
    device: str = option("Where to train.", "auto", choices=("auto", "cpu", "cuda"))
    kernels: str = option("tensor runs, on any device, the code that a GPU runs.", "auto", choices=("auto", "tensor"))
    refit: bool = option("On an everyday split, end by learning the held-out rows, and serve that model.", True)
    overwrite: bool = option("Replace the run in `out`, unless it is this command's own unfinished one.", False)
    method: MethodOptions
    backbone: BackboneOptions = field(default_factory=BackboneOptions)
    train: LoopOptions = field(default_factory=LoopOptions)
    select: SelectOptions = field(default_factory=SelectOptions)
    checkpoint: CheckpointOptions = field(default_factory=CheckpointOptions)
    prepare: SplitOptions = field(default_factory=SplitOptions)

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> "TrainOptions":
        return options.build(schema_for(str(flat["method.name"])), flat)

    def flat(self) -> dict[str, Any]:
        return options.flatten(dataclasses.asdict(self))


def schema_for(method: str) -> type[TrainOptions]:
    of_method: type = registry.method_class(method).Options
    return _schema_with(of_method)


@cache
def _schema_with(of_method: type) -> type[TrainOptions]:
    return dataclasses.make_dataclass("TrainOptions", [("method", of_method)], bases=(TrainOptions,), kw_only=True)
