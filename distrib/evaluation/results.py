"""A model's metrics beside the baselines', laid out as metrics.json has them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distrib.evaluation.baselines import Baselines
from distrib.evaluation.metrics import NEXT_ITEM_K
from distrib.evaluation.periods import ScoredPeriod
from distrib.evaluation.scoring import ListSource, score_split, score_users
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
    results = compare(ranker, rivals, truths, ks, limit)
    for truth in truths:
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
    ranker: ListSource, rivals: Mapping[str, ListSource], truths: Sequence[Truth], ks: Sequence[int], limit: int | None
) -> Results:
    """The splits' periods, with the model at the top level and all else by split."""
    results: Results = {truth.split: {} for truth in truths} | {name: {} for name in (*rivals, "lift")}
    for truth in truths:
        period = score_period({truth.split: ranker}, rivals, truth, ks, limit)
        results[truth.split], results["lift"][truth.split] = period.scores[truth.split], period.lift[truth.split]
        for name in rivals:
            results[name][truth.split] = period.scores[name]
    return results


def score_period(
    models: Mapping[str, ListSource],
    rivals: Mapping[str, ListSource],
    truth: Truth,
    ks: Sequence[int],
    limit: int | None,
) -> ScoredPeriod:
    ks = list(dict.fromkeys([*ks, *[NEXT_ITEM_K] * truth.dataset.is_per_user]))
    own, theirs = (
        {name: score_users(ranker, truth, ks, limit) for name, ranker in rankers.items()}
        for rankers in (models, rivals)
    )
    return ScoredPeriod.of(truth.dataset, truth.split, own, theirs)


def merged(earlier: Results, later: Results) -> Results:
    """The results of different splits, as one."""
    return earlier | {key: merged(earlier[key], value) if key in earlier else value for key, value in later.items()}
