"""How far the records have taken a row, and the units of work that it can start now."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from benchmarks.tables.catalogue import Data, Row
from benchmarks.tables.records import Record, Records
from distrib.commands.train_options import read_config
from distrib.tuning.search import Trial, best_of


@cache
def _searched(method: str) -> set[str]:
    return set(read_config(method).get("search") or {})


@dataclass
class Progress:
    records: Records
    data: Data
    row: Row
    shared: Mapping[str, Any]  # train's options that every method gets
    trials: int
    seeds: int = 0
    retune: bool = False

    @cached_property
    def budget(self) -> dict[str, Any]:
        if self.row.backbone == "mf":
            return {key: value for key, value in self.shared.items() if not key.startswith("backbone.")}
        return {"backbone.layers": self.data.layers} | dict(self.shared)

    @cached_property
    def wanted_trials(self) -> int:
        return self.trials if _searched(self.row.method) - self.budget.keys() - self._tuned_changes.keys() else 0

    @property
    def wanted_seeds(self) -> int:
        return self.seeds if self.row.is_trained else 1

    def finished_trials(self) -> list[Trial]:
        found: list[Trial] = []
        while len(found) < self.wanted_trials and (record := self.records.find(self._trial(len(found)))):
            found.append(Trial(*(record[name] for name in ("number", "values", "state", "score", "curve"))))
        return found

    def values(self) -> dict[str, Any] | None:
        """What its runs train with. None until the tuning is over, and if every trial diverged."""
        trials = self.finished_trials()
        best = best_of(trials)
        if len(trials) < self.wanted_trials or (trials and best is None):
            return None
        return (best.values if best else {}) | dict(self.row.changes)

    def finished_runs(self) -> list[Record]:
        return [record for question in self._runs() if (record := self.records.find(question))]

    def ready(self) -> list[Record]:
        """Each is the start of the record that answers it. Trials follow one another; seeds do not."""
        if (done := len(self.finished_trials())) < self.wanted_trials:
            return [self._trial(done)]
        return [question for question in self._runs() if not self.records.find(question)]

    def missing(self) -> str | None:
        if (done := len(self.finished_trials())) < self.wanted_trials:
            return f"{done} of {self.wanted_trials} trials"
        if self.values() is None:
            return "every trial diverged"
        done = len(self.finished_runs())
        return f"{done} of {self.wanted_seeds} seeds" if done < self.wanted_seeds else None

    @property
    def _tuned_changes(self) -> dict[str, Any]:
        return dict(self.row.changes) if self.retune else {}

    def _question(self, kind: str, **rest: Any) -> Record:
        place = {"data": self.data.name, "method": self.row.method, "backbone": self.row.backbone}
        return {"kind": kind, **place, "budget": self.budget, **rest}

    def _trial(self, number: int) -> Record:
        return self._question("trial", changes=self._tuned_changes, number=number)

    def _runs(self) -> list[Record]:
        values = self.values()
        seeds = range(0 if values is None else self.wanted_seeds)
        return [self._question("run", values=values, seed=seed) for seed in seeds]
