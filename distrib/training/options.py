"""The options of `popshift train`, and their composition from Hydra's groups."""

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from distrib import options
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError
from distrib.evaluation.selection import SelectOptions
from distrib.models import registry
from distrib.models.backbones.backbone import BackboneOptions
from distrib.models.method import MethodOptions
from distrib.options import option
from distrib.parallel.world import DEFAULT_TIMEOUT_SECONDS

_CONFIGS = "distrib.configs"


@dataclass(kw_only=True)
class LoopOptions:
    epochs: int | None = option(
        "The most epochs. By default it is train.max_epochs with early stopping, train.default_epochs without.",
        None,
        minimum=1,
    )
    max_epochs: int = option("The method's limit under early stopping.", 200, minimum=1)
    default_epochs: int = option("The method's length where nothing can stop it early.", 20, minimum=1)
    max_steps: int | None = option(
        "Stop after this many steps, in place of the default lengths; the refit too.", None, minimum=1
    )
    patience: int = option("Stop after this many epochs without a better score; 0 keeps the last epoch.", 5, minimum=0)
    batch_size: int | None = option(
        "Rows a step, over all ranks. By default it grows with the log, from 1,024.", None, minimum=1, maximum=1 << 24
    )
    group_size: int = option("Rows that share negatives. Ranks take whole groups.", 128, minimum=1, maximum=8192)
    order: str = option("The order of the rows in an epoch.", "shuffle", choices=("shuffle", "time"))
    workers: int | None = option(
        "Loader threads on each rank; by default from its cores.", None, minimum=0, maximum=256
    )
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
    """Train a model, score it on held-out rows, and refit it on the whole log. The same command again resumes.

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
    refit: bool = option("On an everyday split, end by training on all rows, and serve that model.", True)
    overwrite: bool = option("Replace the run in `out`, unless it is this command's own unfinished one.", False)
    method: MethodOptions
    backbone: BackboneOptions = field(default_factory=BackboneOptions)
    train: LoopOptions = field(default_factory=LoopOptions)
    select: SelectOptions = field(default_factory=SelectOptions)
    checkpoint: CheckpointOptions = field(default_factory=CheckpointOptions)
    prepare: SplitOptions = field(default_factory=SplitOptions)

    @classmethod
    def compose(cls, given: Mapping[str, Any]) -> "TrainOptions":
        """The method's config, then the experiment's, then what was given."""
        return cls.from_flat(_composed(given))

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> "TrainOptions":
        return options.build(_schema(str(flat["method.name"])), flat)

    @classmethod
    def help_text(cls, given: Mapping[str, Any]) -> str:
        values = _composed(given)
        return (
            f"{inspect.getdoc(cls)}\n\nMethods: {', '.join(registry.method_names())}. "
            "Add method=NAME to see another's options.\n"
            f"Experiments: {', '.join(experiment_names())}.\n\n"
            f"Options:\n{options.describe(_schema(str(values['method.name'])), values=values)}"
        )

    def flat(self) -> dict[str, Any]:
        return options.flatten(dataclasses.asdict(self))


def experiment_names() -> list[str]:
    folder = resources.files(_CONFIGS) / "experiment"
    return sorted(entry.name.removesuffix(".yaml") for entry in folder.iterdir() if entry.name.endswith(".yaml"))


def read_config(method: str | None, experiment: str | None = None) -> dict[str, Any]:
    """The composed groups. Beside options they hold `search`, the method's space for tuning."""
    overrides = []
    if method is not None:
        registry.method_class(method)
        if outside := registry.outside_methods().get(method):
            node = OmegaConf.merge(OmegaConf.load(outside.with_suffix(".yaml")), {"method": {"name": outside.stem}})
            ConfigStore.instance().store(group="method", name=outside.stem, node=node, package="_global_")
        overrides.append(f"method={method}")
    if experiment is not None:
        if experiment not in experiment_names():
            raise UserError(f"experiment={experiment} is not one of {', '.join(experiment_names())}")
        overrides.append(f"experiment={experiment}")
    with hydra.initialize_config_module(_CONFIGS, version_base="1.3"):
        return OmegaConf.to_container(hydra.compose("train", overrides))  # type: ignore[return-value]


@cache
def _built_in_config(method: str | None) -> dict[str, Any]:
    """Composing takes longer than a small run, and a program may start many."""
    return read_config(method)


def _composed(given: Mapping[str, Any]) -> dict[str, Any]:
    given = {f"{key}.name" if key in ("method", "backbone") else _home_of(key): value for key, value in given.items()}
    method, experiment = given.get("method.name"), given.get("experiment")
    is_fixed = experiment is None and method not in registry.outside_methods()
    config = dict(_built_in_config(method)) if is_fixed else read_config(None if experiment else method, experiment)
    if method not in (None, config["method"]["name"]):
        raise UserError(f"experiment={experiment} is for method={config['method']['name']}, not method={method}")
    config.pop("search", None)
    return options.flatten(config) | given


def _home_of(key: str) -> str:
    """`prepare`'s options keep their own names in `train`, except for its seed."""
    own = key.partition(".")[0]
    return (
        f"prepare.{key}" if own != "seed" and own in {each.name for each in dataclasses.fields(SplitOptions)} else key
    )


def _schema(method: str) -> type[TrainOptions]:
    fields = [("method", registry.method_class(method).Options)]
    return dataclasses.make_dataclass("TrainOptions", fields, bases=(TrainOptions,), kw_only=True)
