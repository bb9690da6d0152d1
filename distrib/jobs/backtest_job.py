"""What makes a folder `backtest`'s own to resume, and how a new one begins."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from distrib import files
from distrib.data.history import History
from distrib.data.preparation.periods import Periods
from distrib.errors import UserError
from distrib.files import Location
from distrib.jobs import backtest_lists, settings
from distrib.jobs.backtest_options import Backtest
from distrib.jobs.claim import Check, DataJob, fixed_options
from distrib.jobs.source import TrainingData
from distrib.models.registry import code_digest
from distrib.runs.options import TrainOptions

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class BacktestManifest:
    format: int = FORMAT
    finished: bool = False
    fingerprint: str
    source: str
    terms: dict[str, Any]
    derived: dict[str, dict[str, Any]]  # by method, from the rows before the validation period

    @classmethod
    def read(cls, folder: Location) -> "BacktestManifest":
        stored = files.read_manifest(folder, "backtest", FORMAT)
        return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})

    def write(self, folder: Location) -> None:
        files.write_json(folder / "manifest.json", {"popshift": "backtest", **dataclasses.asdict(self)})


class BacktestJob(DataJob):
    kind, verb = "backtest", "made"

    def __init__(self, backtest: Backtest, check: Check) -> None:
        super().__init__(backtest.trainings[0])
        self._backtest, self._check = backtest, check

    @cached_property
    def source(self) -> TrainingData:
        given = self._backtest.options
        source = TrainingData(self.options, periods=Periods(given.periods, given.every, given.start))
        if source.dataset:
            raise UserError(f"{given.data} is a dataset, and a backtest cuts its own periods; give the log as data=")
        return source

    def terms(self) -> dict[str, Any]:
        given, trainings = self._backtest.options, self._backtest.trainings
        terms = {key: getattr(given, key) for key in ("seeds", "periods", "every", "start", "against", "value")}
        for name, glob in (given.recommendations or {}).items():
            terms[f"the digest of {name}'s files"] = backtest_lists.signature(glob)
        terms = {"methods": [training.method.name for training in trainings]} | terms
        for training in trainings:
            terms |= {f"{training.method.name}'s {key}": value for key, value in fixed_options(training).items()}
        return terms | {"code": [code_digest(training.method) for training in trainings]}

    def recorded(self, folder: Location) -> tuple[dict[str, Any], str | None, str]:
        manifest = BacktestManifest.read(folder)
        return manifest.terms, manifest.source, manifest.fingerprint

    def is_finished(self, folder: Location) -> bool:
        return BacktestManifest.read(folder).finished

    def start(self, folder: Path) -> None:
        dataset, derived = self.source.write(folder / "dataset"), {}
        backtest_lists.check(self._backtest, dataset)
        for training in self._backtest.trainings:
            derived[training.method.name] = own = settings.derive(training, History(dataset, ["train"]))
            self._check(TrainOptions.from_flat(training.flat() | own), dataset)
        signature, terms = self.source.signature, self.terms()
        BacktestManifest(fingerprint=dataset.fingerprint, source=signature, terms=terms, derived=derived).write(folder)
