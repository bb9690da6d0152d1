"""A study's folder. Only the first rank touches it.

manifest.json    what was searched, and on which data
dataset/         prepared once, for every trial
trials.json      the finished trials
best.json        the best so far, with its `popshift train` command
running/         the run of the trial in progress
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distrib import files
from distrib.errors import UserError
from distrib.files import Location
from distrib.jobs.claim import DataJob, fixed_options
from distrib.models.registry import code_digest
from distrib.runs.options import TrainOptions
from distrib.tuning.options import TuneOptions
from distrib.tuning.search import Trial, best_of, check_tunable

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class StudyManifest:
    popshift: str = "study"
    format: int = FORMAT
    fingerprint: str  # the dataset's
    source: str  # the signature of the data that `tune` was given
    terms: dict[str, Any]  # all else on which the trials depend

    @classmethod
    def read(cls, folder: Location) -> "StudyManifest":
        try:
            return cls(**files.read_manifest(folder, "study", FORMAT))
        except TypeError as error:
            raise UserError(f"{folder / 'manifest.json'} is damaged: {error}") from error


@dataclass(frozen=True)
class Best:
    trial: int
    score: float | None
    values: dict[str, Any]
    command: str


class StudyJob(DataJob):
    kind, verb = "study", "tuned"

    def __init__(self, options: TuneOptions) -> None:
        super().__init__(options.train)
        self._tune, self.label = options, f"{options.train.method.name}-tune"

    def terms(self) -> dict[str, Any]:
        ranges = {f"search.{key}": entry for key, entry in self._tune.space.items()}
        own = {"prune": self._tune.budget.prune, "code": code_digest(self.options.method)}
        return _trial_options(self.options) | ranges | own

    def recorded(self, folder: Location) -> tuple[dict[str, Any], str | None, str]:
        manifest = StudyManifest.read(folder)
        own = {key for key in manifest.terms if key in ("prune", "code") or key.startswith("search.")}
        options = TrainOptions.from_flat({key: manifest.terms[key] for key in manifest.terms.keys() - own})
        return manifest.terms | _trial_options(options), manifest.source, manifest.fingerprint

    def is_finished(self, folder: Location) -> bool:
        return len(read_trials(folder)) >= self._tune.budget.trials

    def start(self, folder: Path) -> None:
        dataset = self.source.write(folder / "dataset")
        check_tunable(self.options, dataset)
        manifest = StudyManifest(fingerprint=dataset.fingerprint, source=self.source.signature, terms=self.terms())
        files.write_json(folder / "manifest.json", dataclasses.asdict(manifest))
        write_trials(folder, [], self._tune)


def _trial_options(options: TrainOptions) -> dict[str, Any]:
    return {key: value for key, value in fixed_options(options).items() if key != "refit"}


def read_trials(folder: Location) -> list[Trial]:
    return [Trial(**fields) for fields in files.read_json(folder / "trials.json")]


def write_trials(folder: Location, trials: Sequence[Trial], options: TuneOptions) -> Best | None:
    """And the best of them, unless all diverged."""
    files.write_json(folder / "trials.json", [dataclasses.asdict(trial) for trial in trials])
    if (trial := best_of(trials)) is None:
        return None
    best = Best(trial.number, trial.score, trial.values, options.train_command(trial.values))
    files.write_json(folder / "best.json", dataclasses.asdict(best))
    return best
