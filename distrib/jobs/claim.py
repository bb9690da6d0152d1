"""What makes a run `train`'s own to resume, and the parts of that which `tune` and `backtest` share."""

import hashlib
import json
import math
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from distrib import files
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.errors import UserError
from distrib.files import Location
from distrib.jobs import settings
from distrib.jobs.source import TrainingData
from distrib.models.registry import code_digest
from distrib.runs.claim import Job
from distrib.runs.options import TrainOptions
from distrib.runs.run import Run, write_new_manifest

# These leave the result alone, so they may differ when a job resumes. The data is compared by its content.
FREE = re.compile(
    r"data|prepare\.catalog|out|experiment|parallel|device|kernels|overwrite|checkpoint\..*"
    r"|train\.(workers|compile|log_every|timeout|profile)"
)
_LIMITS = ("train.epochs", "train.max_epochs", "train.default_epochs", "train.max_steps")

# Sees the options with their derived values, and the dataset. It may refuse them.
Check = Callable[[TrainOptions, Dataset], None]


def fixed_options(options: TrainOptions) -> dict[str, Any]:
    """Those that decide the result, by dotted key."""
    return {key: value for key, value in options.flat().items() if not FREE.fullmatch(key)}


class DataJob(Job):
    """A job that starts from `data=`. It goes on only with the same terms and the same rows."""

    kind: str
    verb = "trained"
    # What a default folder's name says after the data's.
    label: str

    def __init__(self, options: TrainOptions) -> None:
        self.options = options

    @cached_property
    def source(self) -> TrainingData:
        return TrainingData(self.options)

    @abstractmethod
    def terms(self) -> dict[str, Any]:
        """All but the data that decides the result, by the option's name. `code` is a custom method's digest."""

    @abstractmethod
    def recorded(self, folder: Location) -> tuple[dict[str, Any], str | None, str]:
        """The folder's terms, with defaults for any added since, and its data's signature and fingerprint."""

    def output(self) -> files.Output:
        out = files.location_of(self.options.out) if self.options.out else self._default_out()
        self._output = files.Output(out, self.kind, self.options.overwrite, self.source.inputs)
        return self._output

    def difference(self, folder: Location) -> str | None:
        try:
            terms, signature, fingerprint = self.recorded(folder)
        except UserError as error:
            return f"was {self.verb} with options that no longer hold ({error})"
        found = _changed(terms, self.terms()) or self.source.difference(signature, fingerprint, self._output)
        return found and f"was {self.verb} with {found}"

    def _default_out(self) -> Path:
        """The same for the same command, so that it resumes, also if a release has added options since."""
        stem, terms, signature = f"{self.source.label}-{self.label}", self.terms(), self.source.signature
        digest = hashlib.sha256(json.dumps([signature, terms], sort_keys=True).encode()).hexdigest()
        out = files.path_of(f"runs/{stem}-{digest[:8]}")
        for earlier in [] if out.exists() else sorted(out.parent.glob(f"{stem}-{'[0-9a-f]' * 8}")):
            with suppress(UserError):
                old_terms, old_signature, _ = self.recorded(earlier)
                if old_signature == signature and not _changed(old_terms, terms):
                    return earlier
        return out


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    for key in {"method.name": None, **new, **old}:
        before, now = (json.loads(json.dumps(terms.get(key))) for terms in (old, new))
        if key != "code" and before != now:
            return f"{key.removesuffix('.name')}={_shown(before)}, not {_shown(now)}"
    # Version 0.1 recorded no code.
    return "other code: the method's file has changed" if old.get("code") not in (None, new.get("code")) else None


def _shown(value: Any) -> str:
    return "(unset)" if value is None else str(value)


class TrainJob(DataJob):
    kind = "run"

    def __init__(self, options: TrainOptions, check: Check = lambda options, dataset: None) -> None:
        """A new run that `check` refuses is never made."""
        super().__init__(options)
        self.label, self._check = options.method.name, check

    def terms(self) -> dict[str, Any]:
        return _without_limits(self.options) | {"code": code_digest(self.options.method)}

    def recorded(self, folder: Location) -> tuple[dict[str, Any], str | None, str]:
        manifest = Run(folder).manifest
        terms = _without_limits(TrainOptions.from_flat(manifest.options))
        return terms | {"code": manifest.method_code}, manifest.source, manifest.fingerprint

    def wrote(self, folder: Location) -> bool:
        return not Run(folder).manifest.updated_from

    def difference(self, folder: Location) -> str | None:
        if difference := super().difference(folder):
            return difference
        run = Run(folder)
        before, now = self._step_limits(run)
        if now >= before:
            return None
        old, new = run.manifest.options, self.options.flat()
        key = next(key for key in _LIMITS if new[key] != old[key])
        return f"was trained with {key}={_shown(old[key])}, {before:,} steps at most, which may grow but not shrink"

    def is_finished(self, folder: Location) -> bool:
        return Run(folder).manifest.finished

    def start(self, folder: Path) -> None:
        options, dataset = self.options, self.source.write(folder / "dataset")
        derived = settings.derive(options, History(dataset, ["train"]))
        self._check(TrainOptions.from_flat(options.flat() | derived), dataset)
        code = code_digest(options.method)
        write_new_manifest(folder, options, dataset, source=self.source.signature, derived=derived, method_code=code)

    def resume(self, folder: Location) -> None:
        """Records longer limits, and this job's free options."""
        run = Run(folder)
        before, now = self._step_limits(run)
        if now != before or not run.manifest.finished:
            self._check(TrainOptions.from_flat(self.options.flat() | run.manifest.derived), run.dataset)
            run.update_manifest(options=self.options.flat(), finished=False)

    def _step_limits(self, run: Run) -> list[int]:
        """The run's and this job's."""
        old, new = run.manifest.options, self.options.flat()
        if all(old[key] == new[key] for key in _LIMITS):
            return [0, 0]
        history = History(run.dataset, ["train"])
        stops_early = settings.validation_for(history, self.options) is not None
        steps_per_epoch = math.ceil(history.num_rows / run.manifest.derived["train.batch_size"])
        return [
            settings.step_limit(each, settings.epoch_limit(each, stops_early), steps_per_epoch)
            for each in (TrainOptions.from_flat(old), self.options)
        ]


def _without_limits(options: TrainOptions) -> dict[str, Any]:
    return {key: value for key, value in fixed_options(options).items() if key not in _LIMITS}
