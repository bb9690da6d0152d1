"""`train`'s options, composed from Hydra's groups and what was typed."""

import dataclasses
import inspect
from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from distrib import options
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError
from distrib.models import registry
from distrib.runs.options import TrainOptions, schema_for

_CONFIGS = "distrib.configs"


def train_options(given: Mapping[str, Any]) -> TrainOptions:
    """The method's config, then the experiment's, then what was given."""
    return TrainOptions.from_flat(_composed(given))


def train_help(given: Mapping[str, Any]) -> str:
    values = _composed(given)
    return (
        f"{inspect.getdoc(TrainOptions)}\n\nMethods: {', '.join(registry.method_names())}. "
        "Add method=NAME to see another's options.\n"
        f"Experiments: {', '.join(experiment_names())}.\n\n"
        f"Options:\n{options.describe(schema_for(str(values['method.name'])), values=values)}"
    )


def experiment_names() -> list[str]:
    folder = resources.files(_CONFIGS) / "experiment"
    return sorted(entry.name.removesuffix(".yaml") for entry in folder.iterdir() if entry.name.endswith(".yaml"))


def read_config(method: str | None, experiment: str | None = None) -> dict[str, Any]:
    """The composed groups. Beside options they hold `search`, the method's space for tuning."""
    overrides = []
    if method is not None:
        registry.method_class(method)
        if custom := registry.custom_methods().get(method):
            node = OmegaConf.merge(OmegaConf.load(custom.with_suffix(".yaml")), {"method": {"name": custom.stem}})
            ConfigStore.instance().store(group="method", name=custom.stem, node=node, package="_global_")
        overrides.append(f"method={method}")
    if experiment is not None:
        if experiment not in experiment_names():
            raise UserError(f"experiment={experiment} is not one of {', '.join(experiment_names())}")
        overrides.append(f"experiment={experiment}")
    with hydra.initialize_config_module(_CONFIGS, version_base="1.3"):
        return OmegaConf.to_container(hydra.compose("train", overrides))  # type: ignore[return-value]


def config_of(options: TrainOptions) -> dict[str, Any]:
    return read_config(None if options.experiment else options.method.name, options.experiment)


@cache
def _built_in_config(method: str | None) -> dict[str, Any]:
    """Composing takes longer than a small run, and a program may start many."""
    return read_config(method)


def _composed(given: Mapping[str, Any]) -> dict[str, Any]:
    given = {f"{key}.name" if key in ("method", "backbone") else _home_of(key): value for key, value in given.items()}
    method, experiment = given.get("method.name"), given.get("experiment")
    is_fixed = experiment is None and method not in registry.custom_methods()
    config = dict(_built_in_config(method)) if is_fixed else read_config(None if experiment else method, experiment)
    if method not in (None, config["method"]["name"]):
        raise UserError(f"experiment={experiment} is for method={config['method']['name']}, not method={method}")
    config.pop("search", None)
    return options.flatten(config) | given


def _home_of(key: str) -> str:
    """`prepare`'s options keep their own names in `train`, except for its seed. `select.…` are `train`'s own."""
    names = {each.name for each in dataclasses.fields(SplitOptions)} - {"seed"}
    return f"prepare.{key}" if key.partition(".")[0] in names and not key.startswith("select.") else key
