"""What the benchmarks share: quiet runs of the real commands, and other tools' vectors under our evaluation."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from distrib.commands.train_options import train_options
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.data.preparation.prepare import PrepareOptions, prepare
from distrib.jobs.train import train
from distrib.models.backbones.backbone import BackboneOptions
from distrib.models.method import PairwiseOptions
from distrib.models.model import Model
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker
from distrib.ranking.scorer import Scorer
from distrib.runs.run import Run

CPU = World(torch.device("cpu"))


def prepared(log: Path, out: Path, **settings: Any) -> Dataset:
    """One that is already at `out` is reused."""
    if out.exists():
        return Dataset(out)
    return prepare(PrepareOptions(input=str(log), out=str(out), **settings))


def trained(dataset: Dataset, out: Path, settings: dict[str, Any]) -> Run:
    """One that has already finished at `out` is reused."""
    return train(train_options({"data": dataset.path, "out": out, "refit": False} | settings))


class _Vectors:
    reads_alone: ClassVar[bool] = True

    def __init__(self, path: Path) -> None:
        with np.load(path) as stored:
            self.tables = {"user": stored["users"], "item": stored["items"]}

    def read(self, table: str, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.tables[table][rows])

    def whole(self, table: str) -> None:
        return None


def ranker_of(vectors: Path, history: History, half_life: float | None = None) -> Ranker:
    """Ranks by the dot product of a peer's stored vectors. Cold users get `popular`'s list, as they do from ours."""
    model = Model(PairwiseOptions(name="bpr"), BackboneOptions(), history, seed=0)
    return Ranker(Scorer(model, _Vectors(vectors), CPU, half_life))
