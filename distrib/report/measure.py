"""Scores each candidate, one at a time, on the same users. All ranks call these functions together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.errors import UserError
from distrib.evaluation import external, intervals, metrics, scoring, selection, shift
from distrib.evaluation.scoring import ListSource
from distrib.evaluation.truth import Truth
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker, blocks
from distrib.report.candidates import Candidate
from distrib.report.estimates import Estimate, Mean
from distrib.runs.run import Run

FLATTENING = (0.0, 0.25, 0.5, 0.75, 1.0)
_SPREAD_POINTS = 60


class Scope:
    """Which splits and users are scored."""

    def __init__(self, dataset: Dataset, split: str, k: int, max_users: int) -> None:
        held_out = dataset.splits[1:]
        if split not in (*held_out, "test"):
            raise UserError(f"split={split} is not one of {', '.join(dict.fromkeys([*held_out, 'test']))}")
        self.dataset, self.history, self.k, self.max_users = dataset, History(dataset, ["train"]), k, max_users
        truths = {name: Truth(dataset, name) for name in (["valid"] if split == "valid" else held_out)}
        self.truths = {name: truth for name, truth in truths.items() if len(truth.users())}
        self.users = {name: truth.users(max_users) for name, truth in self.truths.items()}
        # The verdict rests on these; what needs a single split takes the first.
        self.deciding = [name for name in self.truths if split in (name, name.partition("_")[0])]
        if not self.deciding:
            raise UserError(f"no user has a liked, unseen item in split={split}, so there is nothing to compare on")
        self.main = self.deciding[0]
        # People choose a dial from its plot, so that uses no test row if it can.
        self.dial_split = "valid" if "valid" in self.truths else self.main
        self.dial_users = self.truths[self.dial_split].users(min(max_users, selection.MOST_USERS))


class SplitScores(NamedTuple):
    ndcg: dict[float, Estimate]  # by flattening; 0 is the split as it is
    means: dict[str, Mean]  # by the keys of metrics.json, and `warm_ndcg`
    coverage: float
    gini: float
    places_by_third: np.ndarray  # shares of the lists' places
    spread: dict[int, float]  # by n, the share of places that the n most recommended items take


class DialPoint(NamedTuple):
    dial: float  # on top of the run's own
    logged: Mean
    flattened: Mean
    coverage: float


@dataclass
class Measured:
    candidate: Candidate
    splits: dict[str, SplitScores] = field(default_factory=dict)
    dial: list[DialPoint] = field(default_factory=list)
    traits: dict[str, np.ndarray] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)  # of a file of lists

    @property
    def name(self) -> str:
        return self.candidate.name


def measure(candidate: Candidate, scope: Scope, dials: Sequence[float], world: World) -> Measured:
    measured = Measured(candidate)
    if candidate.run:
        scorer = candidate.run.scorer("held_out", world)
        ranker = Ranker(scorer)
        measured.splits = _every_split(ranker.dialed(candidate.run.dial), scope, list(scope.truths))
        if not candidate.is_popular:
            measured.dial = _turn_dial(ranker, candidate.run, scope, dials)
            measured.traits = {name: values.astype(np.float32) for name, values in scorer.item_traits().items()}
    elif file := candidate.file:
        measured.splits, measured.faults = world.on_first(lambda: _score_file(file, scope), patient=True)
    else:
        measured.splits = _every_split(external.popular_ranker(scope.history, world), scope, list(scope.truths))
    return measured


def measure_dial(candidate: Candidate, scope: Scope, dials: Sequence[float], world: World) -> Measured:
    assert candidate.run
    ranker = Ranker(candidate.run.scorer("held_out", world))
    return Measured(candidate, dial=_turn_dial(ranker, candidate.run, scope, dials))


def _score_file(file: str, scope: Scope) -> tuple[dict[str, SplitScores], list[str]]:
    # Lists that were made for a test set leave out the validation items, and would score 0 there.
    splits = [name for name in scope.truths if name != "valid" or name == scope.main]
    with external.open_lists(file, scope.dataset) as lists:
        scores, faults = _every_split(lists, scope, splits), [external.describe_file(lists.entries.counts)]
        for name in splits:
            counts = lists.shortfalls(scope.truths[name], scope.users[name], scope.k)
            faults.append(external.describe_split(name, counts, scope.k, has_hits=scores[name].ndcg[0].value > 0))
        return scores, list(filter(None, faults))


def _every_split(ranker: ListSource, scope: Scope, splits: list[str]) -> dict[str, SplitScores]:
    return {
        name: _score(ranker, scope, name, scope.users[name], FLATTENING if name == scope.main else [0.0])
        for name in splits
    }


def _turn_dial(ranker: Ranker, run: Run, scope: Scope, dials: Sequence[float]) -> list[DialPoint]:
    points = []
    for dial in sorted({0.0, *dials}):
        scores = _score(ranker.dialed(run.dial + dial), scope, scope.dial_split, scope.dial_users, [0.0, 1.0])
        points.append(DialPoint(dial, scores.ndcg[0].mean(), scores.ndcg[1].mean(), scores.coverage))
    return points


def _score(ranker: ListSource, scope: Scope, split: str, users: np.ndarray, flattening: Sequence[float]) -> SplitScores:
    truth, world, k = scope.truths[split], ranker.world, scope.k
    moments: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    exposure, terms = np.zeros(scope.history.num_items, np.int64), []
    for block, (lists, values) in zip(blocks(len(users), k), scoring.per_user(ranker, truth, users, [k]), strict=True):
        for name, column in (values | {"warm_ndcg": values[f"ndcg@{k}"][~lists.fallback]}).items():
            moments[name] += intervals.moments(column)
        np.add.at(exposure, lists.items[(lists.items >= 0) & (lists.items < len(exposure))], 1)
        found = metrics.find(lists.items, truth.pairs(world.share(users[block])))
        terms += world.gather(shift.weighted_ndcg(found, scope.history.item_counts, k, flattening))
    by_flattening = zip(flattening, np.concatenate(terms, axis=-1), strict=True)
    totals = zip(moments, world.sum(np.stack(list(moments.values()))), strict=True)
    exposure = world.sum(exposure)
    places = max(exposure.sum(), 1)
    running = np.sort(exposure)[::-1].cumsum() / places
    return SplitScores(
        ndcg={each: Estimate.of(users, gains, weights) for each, (gains, weights) in by_flattening},
        means={name: mean_of(sums) for name, sums in totals if sums[0]},
        coverage=np.count_nonzero(exposure) / len(exposure),
        gini=metrics.gini(exposure),
        places_by_third=np.bincount(scope.history.thirds("item"), exposure, minlength=3) / places,
        spread={n: running[n - 1] for n in np.geomspace(1, len(running), _SPREAD_POINTS).round().astype(int)},
    )


def mean_of(moments: np.ndarray) -> Mean:
    value, interval = intervals.mean_and_interval(moments)
    return Mean(value, interval[1] - value if interval else None)
