"""A study's folder. Only the first rank touches it.

manifest.json    what was searched, and on which data
dataset/         prepared once, for every trial
trials.json      the finished trials
best.json        the best so far, with its `popshift train` command
running/         the run of the trial in progress
"""

import dataclasses
import hashlib
import json
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from distrib import files
from distrib.errors import UserError
from distrib.training.source import TrainingData
from distrib.tuning.options import TuneOptions, spell
from distrib.tuning.search import Trial, check_tunable

FORMAT = 1
# These leave the scores alone, so they may differ when a study resumes. The data is compared by its content.
FREE = re.compile(
    r"data|out|experiment|parallel|device|overwrite|refit|checkpoint\..*|train\.(workers|log_every|timeout|profile)"
)


def claim_study(options: TuneOptions, held: ExitStack) -> Path:
    """A new study's folder, or this command's own to resume; locked until `held` closes."""
    train, source, terms = options.train, TrainingData(options.train), _terms(options)
    digest = hashlib.sha256(json.dumps([source.signature, terms], sort_keys=True).encode()).hexdigest()
    out = files.path_of(train.out or f"runs/{source.label}-{train.method.name}-tune-{digest[:8]}")
    with ExitStack() as old:
        if files.kind_of(out) == "study":
            old.enter_context(files.locked(out / ".lock", out))
            difference = _difference(out, terms, source)
            # A requeued job repeats its overwrite=true, and must not lose its trials to it.
            if not difference and not (train.overwrite and len(read_trials(out)) >= options.budget.trials):
                held.enter_context(old.pop_all())
                return out
            if not train.overwrite:
                raise UserError(f"{out} was tuned with {difference}; choose another out=, or add overwrite=true")
            if source.is_log_inside(out):
                raise UserError(f"{train.data} is inside {out}, which overwrite=true would delete; choose another out=")
        with files.staged_folder(out, "study", train.overwrite) as staging:
            dataset = source.write(staging / "dataset")
            check_tunable(train, dataset)
            header = {"popshift": "study", "format": FORMAT, "fingerprint": dataset.fingerprint}
            files.write_json(staging / "manifest.json", header | {"source": source.signature, "terms": terms})
            write_trials(staging, [])
    held.enter_context(files.locked(out / ".lock", out))
    return out


def read_trials(folder: Path) -> list[Trial]:
    return [Trial(**fields) for fields in files.read_json(folder / "trials.json")]


def write_trials(folder: Path, trials: Sequence[Trial]) -> None:
    files.write_json(folder / "trials.json", [dataclasses.asdict(trial) for trial in trials])


def _terms(options: TuneOptions) -> dict[str, Any]:
    """Everything but the data on which the trials depend."""
    fixed = {key: value for key, value in options.train.flat().items() if not FREE.fullmatch(key)}
    ranges = {f"search.{key}": entry for key, entry in options.space.items()}
    return {"method.name": None} | fixed | ranges | {"prune": options.budget.prune}


def _difference(folder: Path, terms: dict[str, Any], source: TrainingData) -> str | None:
    manifest = files.read_manifest(folder, "study", FORMAT)
    old = manifest["terms"]
    for key in terms | old:
        if old.get(key) != terms.get(key):
            return f"{key.removesuffix('.name')}={spell(old.get(key))}, not {spell(terms.get(key))}"
    if source.signature != manifest["source"]:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".check") as scratch:
            if (source.dataset or source.write(Path(scratch) / "dataset")).fingerprint != manifest["fingerprint"]:
                return "other data"
    return None
