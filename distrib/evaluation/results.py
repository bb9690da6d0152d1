"""A model's metrics beside the baselines', laid out as metrics.json has them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distrib.evaluation.baselines import Baselines
from distrib.evaluation.metrics import NEXT_ITEM_K
from distrib.evaluation.periods import ScoredPeriod
from distrib.evaluation.scoring import ListSource, Scored, score_split, score_users
from distrib.evaluation.truth import Truth
from distrib.evaluation.visit_scores import score_visits
from distrib.ranking.ranker import Ranker
from distrib.ranking.reranker import Reranker
from distrib.ranking.scorer import Scorer

Results = dict[str, Any]
# From a scorer, a mode and a dial.
RankerOf = Callable[[Scorer, str | None, float], Ranker | Reranker]


def score_model(
    scorer: Scorer,
    dial: float,
    baselines: Baselines,
    splits: Sequence[str],
    ks: Sequence[int],
    limit: int | None = None,
    ranker_of: RankerOf = lambda scorer, mode, dial: Ranker(scorer, mode).dialed(dial),
) -> Results:
    """The baselines learn from the same rows as the model."""
    truths = [Truth(scorer.history.dataset, split) for split in splits]
    rivals, (first, *others) = baselines.rankers(scorer.history, scorer.world), scorer.method.modes
    ranker = ranker_of(scorer, first, dial)
    results: Results = {}
    for truth in truths:
        results = merged(results, compare(scorer.method.options.name, ranker, rivals, truth, ks, limit))
        # The weights were fitted on valid's visits, so only later ones are scored.
        if truth.split != "valid" and (visits := score_visits(scorer, ranker, rivals, truth, ks)):
            results["visits"] = {truth.split: visits}
    if others:
        results["modes"] = {first: {split: results[split] for split in splits}}
    for mode in others:
        ranker = ranker_of(scorer, mode, dial)
        results["modes"][mode] = {truth.split: score_split(ranker, truth, ks, limit) for truth in truths}
    return results


def compare(
    name: str, ranker: ListSource, rivals: Mapping[str, ListSource], truth: Truth, ks: Sequence[int], limit: int | None
) -> Results:
    """The split's period, and its scores again by the split's name: the model's at the top, and then all else."""
    own, theirs = score_all(ranker, rivals, truth, ks, limit)
    period = ScoredPeriod.of(truth.dataset, truth.split, {name: own}, theirs)
    others = {rival: scored.metrics for rival, scored in theirs.items()} | {"lift": period.lift[name]}
    by_split = {key: {truth.split: value} for key, value in others.items()}
    return {truth.split: own.metrics, **by_split, "periods": [period.stored()]}


def score_all(
    ranker: ListSource, rivals: Mapping[str, ListSource], truth: Truth, ks: Sequence[int], limit: int | None
) -> tuple[Scored, dict[str, Scored]]:
    ks = list(dict.fromkeys([*ks, *[NEXT_ITEM_K] * truth.dataset.is_per_user]))
    own = score_users(ranker, truth, ks, limit)
    return own, {name: score_users(rival, truth, ks, limit) for name, rival in rivals.items()}


def merged(earlier: Any, later: Any) -> Any:
    """The results of different splits, as one."""
    if isinstance(earlier, list):
        return earlier + later
    return earlier | {key: merged(earlier[key], value) if key in earlier else value for key, value in later.items()}
