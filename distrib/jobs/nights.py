"""What each update's rows said of the model that was being served, and the gate on it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from distrib.data.history import History
from distrib.evaluation.baselines import Baselines
from distrib.evaluation.lift import lift_of, pooled
from distrib.evaluation.periods import ScoredPeriod, periods_in
from distrib.evaluation.results import Results, score_all
from distrib.evaluation.scoring import ListSource
from distrib.evaluation.truth import Truth
from distrib.runs.run import Run

NEW = "new"
# One night can be a holiday, and a week would hide a model that has just broken.
GATED_NIGHTS = 3
_KEPT = ("users", "recall@20", "ndcg@20", "precision@20", "hit_ratio@20", "unrankable_share", "stale")


def score_night(
    ranker: ListSource, name: str, baselines: Baselines, ks: Sequence[int], limit: int | None
) -> ScoredPeriod:
    """The old model and the baselines on an updated dataset's new rows. The baselines have all the rows before."""
    truth = Truth(ranker.history.dataset, NEW)
    rivals = baselines.rankers(History(truth.dataset, truth.learnt), ranker.world)
    own, theirs = score_all(ranker, rivals, truth, ks, limit)
    return ScoredPeriod.of(truth.dataset, NEW, {name: own}, theirs)


def nights_of(run: Run) -> list[ScoredPeriod]:
    """Every update since `train`, oldest first."""
    return periods_in(run.metrics) if run.manifest.updated_from else []


def series(earlier: Sequence[ScoredPeriod], night: ScoredPeriod, is_night: bool) -> Results:
    """An updated run's `before`, `lift`, `periods` and their summary, `nights`. None holds anything of one user."""
    brief = {name: {key: scores[key] for key in _KEPT if key in scores} for name, scores in night.scores.items()}
    nights = [*earlier, *[dataclasses.replace(night, scores=brief)] * is_night]
    latest = [each.sums[each.model] for each in nights if each.is_evidence][-GATED_NIGHTS:]
    no_users = {name: [0.0] * len(sums) for name, sums in night.sums[night.model].items()}
    lift = lift_of(pooled(latest or [no_users])) | {"nights": len(latest)}
    summary = [dataclasses.replace(each, sums={}).stored() | {"lift": each.lift[each.model]} for each in nights]
    return {"before": night.scores, "lift": lift, "nights": summary, "periods": [each.stored() for each in nights]}


def is_clearly_below(lift: dict[str, Any], least: float) -> bool:
    return lift["interval"] is not None and lift["interval"][1] < least
