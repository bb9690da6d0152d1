"""The options of the tables' commands."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from distrib import files, options
from distrib.commands.train_options import train_options
from distrib.errors import UserError
from distrib.models import registry
from distrib.options import option

_PASSED_ON = ("train.", "select.", "backbone.")


@dataclass(kw_only=True)
class Common:
    out: str = option("The folder of the tables and of results.jsonl.", "runs/tables")
    results: str | None = option("The file of records, if not results.jsonl in `out`.", None)
    trials: int = option("Tuning trials for each method; the first is its defaults. 0 tunes nothing.", 10, minimum=0)
    methods: list[str] | None = option("Work on these methods only.", None)
    backbones: list[str] = option("Work on these backbones only.", ["mf", "lightgcn"], choices=("mf", "lightgcn"))

    @property
    def results_file(self) -> Path:
        return files.path_of(self.results) if self.results else files.path_of(self.out) / "results.jsonl"


@dataclass(kw_only=True)
class TableOptions(Common):
    """Tune and train every method of a table, and write it as Markdown and CSV. The same command again resumes.

    Usage: python -m benchmarks.tables yahoo|coat|ciao|ablations|tencent|presets [key=value ...]

    Options of `popshift train` that begin with train., select. or backbone. apply to every method, and are part of
    the budget: a table shows only the records that were made with the same ones.

    Examples:
      python -m benchmarks.tables yahoo data=data/yahoo trials=10 seeds=3 jobs=4 train.epochs=60
      python -m benchmarks.tables ablations data=data/yahoo ciao=data/ciao trials=10 train.epochs=60
    """

    data: str | None = option("The table's files, or a prepared dataset. Without it, nothing is trained.", None)
    ciao: str | None = option("For ablations, where data= is Yahoo!R3: Ciao.", None)
    seeds: int = option("How many seeds each row is the mean of.", 3, minimum=1, maximum=1000)
    retune: bool = option("Tune each ablation, instead of giving it the whole method's tuned values.", False)
    device: str = option("Where to train. The workers share one GPU.", "auto", choices=("auto", "cpu", "cuda"))
    jobs: int = option("Worker processes, each with one thread.", 1, minimum=1, maximum=256)
    seconds: float | None = option("Stop after this long, dropping the trials and runs in progress.", None, above=0)


@dataclass(kw_only=True)
class PresetOptions(Common):
    """Write a preset for each method whose tuning on Yahoo!R3, Coat or Ciao is complete under this budget.

    Example:
      python -m benchmarks.tables presets trials=10 train.epochs=60
    """

    to: str = option("The folder of the presets.", "configs/experiment")
    overwrite: bool = option("Replace presets that this command wrote earlier. Others are never replaced.", False)


Chosen = TypeVar("Chosen", bound=Common)


def parse(schema: type[Chosen], given: Mapping[str, Any]) -> tuple[Chosen, dict[str, Any]]:
    """The command's own options, and the checked values of those that it passes on to `train`."""
    passed = {key: value for key, value in given.items() if key.startswith(_PASSED_ON)}
    if "backbone.name" in passed:
        raise UserError("backbone.name= is set by each row; choose rows with backbones=")
    own = options.build(schema, {key: value for key, value in given.items() if key not in passed})
    for name in own.methods or []:
        registry.method_class(name)
    checked = train_options(passed | {"method": "bpr", "backbone": "lightgcn"}).flat()
    return own, {key: checked[key] for key in sorted(passed)}
