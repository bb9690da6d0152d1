"""What each update's rows said of the model that was being served, and the gate on it."""

from collections.abc import Sequence
from typing import Any

from distrib.data.history import History
from distrib.evaluation.baselines import Baselines
from distrib.evaluation.lift import lift_of, paired_sums, pooled
from distrib.evaluation.periods import describe_period
from distrib.evaluation.results import Results, score_each
from distrib.evaluation.scoring import score_users
from distrib.evaluation.truth import Truth
from distrib.ranking.ranker import Ranker

NEW = "new"
# One night can be a holiday, and a week would hide a model that has just broken.
GATED_NIGHTS = 3
_KEPT = ("users", "recall@20", "ndcg@20", "precision@20", "hit_ratio@20", "unrankable_share", "stale")

Night = dict[str, Any]


def score_night(ranker: Ranker, name: str, baselines: Baselines, ks: Sequence[int], limit: int | None) -> Night:
    """The old model and the baselines on an updated dataset's new rows. The baselines have all the rows before."""
    dataset = ranker.history.dataset
    truth = Truth(dataset, NEW)
    own = score_users(ranker, truth, ks, limit)
    theirs = score_each(baselines.rankers(History(dataset, truth.learnt), ranker.world), truth, ks, limit)
    sums = paired_sums(own.ndcg, {rival: each.ndcg for rival, each in theirs.items()})
    scores = {name: own.metrics} | {rival: each.metrics for rival, each in theirs.items() if rival != name}
    return describe_period(dataset, NEW) | {"scores": scores, "lift": lift_of(sums), "sums": sums}


def series(earlier: Sequence[Night], night: Night) -> Results:
    """An updated run's `before`, `nights` and `lift`. The series holds nothing of any one user."""
    brief = {name: {key: scores[key] for key in _KEPT if key in scores} for name, scores in night["scores"].items()}
    nights = [*earlier, night | {"scores": brief}]
    latest = [each["sums"] for each in nights if is_evidence(each)][-GATED_NIGHTS:]
    no_users = {name: [0.0] * len(sums) for name, sums in night["sums"].items()}
    lift = lift_of(pooled(latest or [no_users])) | {"nights": len(latest)}
    return {"before": night["scores"], "lift": lift, "nights": nights}


def is_evidence(night: Night) -> bool:
    """It had users to score, and the model had learnt all that the baselines had."""
    scores = night["scores"].values()
    return any(each["users"] for each in scores) and not any(each.get("stale") for each in scores)


def is_clearly_below(lift: dict[str, Any], least: float) -> bool:
    return lift["interval"] is not None and lift["interval"][1] < least
