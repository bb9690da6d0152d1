"""Scores each candidate, one run at a time, on the same users. All ranks call these functions together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from distrib.data.history import History
from distrib.evaluation import external, metrics, scoring, shift
from distrib.evaluation.baselines import Baselines
from distrib.evaluation.external_file import read_entries
from distrib.evaluation.periods import mean_over_seeds
from distrib.evaluation.scoring import ListSource
from distrib.parallel.world import World
from distrib.ranking.ranker import Lists, Ranker
from distrib.report.candidates import Candidate
from distrib.report.elements import Cell, pens_of
from distrib.report.estimates import Estimate, Mean
from distrib.report.scope import Scope
from distrib.runs.manifest import Role
from distrib.runs.run import Run

FLATTENING = (0.0, 0.25, 0.5, 0.75, 1.0)
_SPREAD_POINTS = 60


class SplitScores(NamedTuple):
    ndcg: dict[float, Estimate]  # by flattening; 0 is the split as it is
    metrics: dict[str, Any]  # as in metrics.json
    places_by_third: np.ndarray  # shares of the lists' places
    spread: dict[int, float]  # by n, the share of places that the n most recommended items take
    examples: list[list[int]]  # the lists of the scope's example users

    @classmethod
    def mean_of(cls, seeds: Sequence["SplitScores"]) -> "SplitScores":
        return seeds[0]._replace(
            ndcg={each: Estimate.over_seeds([seed.ndcg[each] for seed in seeds]) for each in seeds[0].ndcg},
            metrics=mean_over_seeds([seed.metrics for seed in seeds]),
            places_by_third=np.mean([seed.places_by_third for seed in seeds], axis=0),
            spread=mean_over_seeds([seed.spread for seed in seeds]),
        )


class DialPoint(NamedTuple):
    dial: float  # on top of the run's own
    logged: Mean
    flattened: Mean
    coverage: float


@dataclass
class Measured:
    """Of several seeds, `splits` is the mean, and the dial and the traits are the first one's."""

    candidate: Candidate
    seeds: list[dict[str, SplitScores]] = field(default_factory=list)
    dial: list[DialPoint] = field(default_factory=list)
    traits: dict[str, np.ndarray] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)  # of a file of lists
    splits: dict[str, SplitScores] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.candidate.name


class Evidence:
    """Everything that was measured, and the pen that each candidate keeps throughout the page."""

    def __init__(self, scope: Scope, measured: list[Measured]) -> None:
        self.scope, self.measured, self.metric = scope, measured, f"NDCG@{scope.k}"
        self.by_name = {each.name: each for each in measured}
        self.pens = pens_of({each.name: each.candidate.baseline for each in measured})

    def label(self, name: str, note: str = "") -> Cell:
        return Cell(name, note, pen=self.pens[name])


def measure(candidate: Candidate, scope: Scope, dials: Sequence[float], world: World) -> Measured:
    measured = Measured(candidate)
    for run in candidate.runs:
        _measure_run(measured, run, scope, dials, world)
    if file := candidate.file:
        scores, measured.faults = world.on_first(lambda: _score_file(file, scope), patient=True)
        measured.seeds = [scores]
    elif not candidate.runs:
        measured.seeds = [{split: _score_baseline(candidate.name, scope, split, world) for split in scope.truths}]
    measured.splits = {
        split: SplitScores.mean_of([each[split] for each in measured.seeds]) for split in measured.seeds[0]
    }
    return measured


def measure_dial(candidate: Candidate, scope: Scope, dials: Sequence[float], world: World) -> Measured:
    run = candidate.runs[0]
    ranker = Ranker(run.scorer(run.role_for(scope.dial_split), world))
    return Measured(candidate, dial=_turn_dial(ranker, run, scope, dials))


def _measure_run(measured: Measured, run: Run, scope: Scope, dials: Sequence[float], world: World) -> None:
    @cache
    def ranker(role: Role) -> Ranker:
        return Ranker(run.scorer(role, world))

    if not measured.seeds and not measured.candidate.baseline:
        measured.dial = _turn_dial(ranker(run.role_for(scope.dial_split)), run, scope, dials)
        traits = ranker("held_out").scorer.item_traits()
        measured.traits = {name: values.astype(np.float32) for name, values in traits.items()}
    measured.seeds.append(
        {split: _score_split(ranker(run.role_for(split)).dialed(run.dial), scope, split) for split in scope.truths}
    )


def _score_baseline(name: str, scope: Scope, split: str, world: World) -> SplitScores:
    learnt = History(scope.dataset, scope.truths[split].learnt)
    # Those of valid and of the split after it are the same, and searching for them takes longer than scoring.
    scope.baselines = scope.baselines or Baselines.before(scope.dataset, scope.main, world)
    return _score_split(scope.baselines.rankers(learnt, world)[name], scope, split)


def _score_file(file: str, scope: Scope) -> tuple[dict[str, SplitScores], list[str]]:
    scores, faults = {}, []
    entries = read_entries(file, scope.dataset)
    # Lists that were made for a test set leave out the validation items, and would score 0 there.
    for split in (name for name in scope.truths if name != "valid" or name == scope.main):
        lists = external.ExternalLists(entries, scope.truths[split])
        scores[split] = _score_split(lists, scope, split)
        counts = lists.shortfalls(scope.truths[split], scope.users[split], scope.k)
        faults.append(external.describe_split(split, counts, scope.k, has_hits=scores[split].ndcg[0].value > 0))
    return scores, [external.describe_file(entries.counts), *filter(None, faults)]


def _turn_dial(ranker: Ranker, run: Run, scope: Scope, dials: Sequence[float]) -> list[DialPoint]:
    points = []
    for dial in sorted({0.0, *dials}):
        scores = _score(ranker.dialed(run.dial + dial), scope, scope.dial_split, len(scope.dial_users), [0.0, 1.0])
        coverage = scores.metrics[f"coverage@{scope.k}"]
        points.append(DialPoint(dial, scores.ndcg[0].mean(), scores.ndcg[1].mean(), coverage))
    return points


def _score_split(ranker: ListSource, scope: Scope, split: str) -> SplitScores:
    scores = _score(ranker, scope, split, scope.limits[split], FLATTENING if split == scope.main else [0.0])
    if split in scope.unserved and split in scope.deciding:
        scores.metrics["unserved"] = scoring.score_split(ranker, scope.unserved[split], [scope.k], scope.limits[split])
    return scores


def _score(ranker: ListSource, scope: Scope, split: str, limit: int, flattening: Sequence[float]) -> SplitScores:
    truth, history, kept = scope.truths[split], ranker.history, _KeepingLists(ranker)
    scored, users = scoring.score_users(kept, truth, [scope.k], limit), truth.users(limit)
    lists = np.concatenate(kept.blocks)
    terms = shift.weighted_ndcg(metrics.find(lists, truth.pairs(users)), history.item_counts, scope.k, flattening)
    exposure = np.bincount(lists[(lists >= 0) & (lists < history.num_items)], minlength=history.num_items)
    places = max(exposure.sum(), 1)
    running = np.sort(exposure)[::-1].cumsum() / places
    return SplitScores(
        ndcg={
            each: Estimate.of(users, gains, weights) for each, (gains, weights) in zip(flattening, terms, strict=True)
        },
        metrics=scored.metrics,
        places_by_third=np.bincount(history.thirds("item"), exposure, minlength=3) / places,
        spread={n: running[n - 1] for n in np.geomspace(1, len(running), _SPREAD_POINTS).round().astype(int)},
        examples=lists[np.isin(users, scope.example_users)].tolist(),
    )


class _KeepingLists:
    """A ranker whose lists are kept, whole on every rank, so that nothing is ranked twice."""

    def __init__(self, ranker: ListSource) -> None:
        self._ranker, self.history, self.world = ranker, ranker.history, ranker.world
        self.blocks: list[np.ndarray] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ranker, name)

    def top(self, users: np.ndarray, k: int, masked: Sequence[str]) -> Lists:
        lists = self._ranker.top(users, k, masked)
        self.blocks += self.world.gather(lists.items.astype(np.int32))
        return lists
