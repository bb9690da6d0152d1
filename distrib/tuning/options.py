"""The options of `popshift tune`: its own, and all of `train`'s."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from distrib.errors import UserError
from distrib.options import option, spell
from distrib.runs.options import TrainOptions
from distrib.tuning.space import Space


@dataclass(kw_only=True)
class Budget:
    trials: int = option("How many trials the study ends with. Raise it to go on.", 20, minimum=1, maximum=10_000)
    seconds: float | None = option("Start no further trial after this long.", None, above=0)
    prune: bool = option("Stop a trial that is below the median of earlier ones at the same epoch.", True)


@dataclass(kw_only=True)
class TuneOptions:
    """Search a method's options on the validation split, and print the best `popshift train` command.

    It takes every option of `popshift train`; one that you set is not searched. out= is the study's folder, and the
    same command again resumes. search.KEY= adds or changes a range.

    Examples:
      popshift tune data=ratings.csv method=invcf trials=30 out=studies/invcf
      popshift tune data=dataset method=bpr method.l2=0.01 'search.method.dim={choices:[32,64,128]}'
    """

    budget: Budget
    train: TrainOptions
    space: Space
    given: dict[str, Any]  # train's options, as the user wrote them

    def check_space(self) -> None:
        if not self.space:
            raise UserError(f"method={self.train.method.name} has no open option to tune; search.KEY= adds one")

    def train_command(self, values: Mapping[str, Any]) -> str:
        kept = {key: value for key, value in self.given.items() if key not in ("out", "overwrite")}
        chosen = {"method": self.train.method.name} | kept | dict(values)
        return shlex.join(["popshift", "train", *(f"{key}={spell(value)}" for key, value in chosen.items())])
