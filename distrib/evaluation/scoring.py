"""Scores a ranker on a held-out split, a block of users at a time."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from distrib import console
from distrib.data.history import TAIL, History
from distrib.evaluation import intervals, metrics
from distrib.evaluation.truth import Truth
from distrib.parallel.world import World
from distrib.ranking.ranker import Lists, blocks


class ListSource(Protocol):
    """A ranker that also has `pair_scores` gets the preference metrics. One without `items` ranks the warm ones."""

    history: History
    world: World

    def top(self, users: np.ndarray, k: int, masked: Sequence[str]) -> Lists: ...


class Scored(NamedTuple):
    metrics: dict[str, Any]  # the split's object in metrics.json
    ndcg: np.ndarray  # each user's, for the first k; whole on every rank


def per_user(ranker: ListSource, truth: Truth, users: np.ndarray, ks: Sequence[int]) -> Iterator[tuple[Lists, dict]]:
    """Block by block, the lists and every metric for this rank's share of the users."""
    history, dataset = ranker.history, truth.dataset
    assert truth.split not in history.splits, "a model is never scored on rows that it has learnt"
    cold_items = (0, dataset.num_items - history.num_items)
    thirds, counts = (
        np.pad(history.thirds("item"), cold_items, constant_values=TAIL),
        np.pad(history.item_counts, cold_items),
    )
    sized = ((block.stop - block.start, block) for block in blocks(len(users), max(ks)))
    for block in console.counted(f"Scoring {truth.split}", len(users), "user", sized):
        lists = ranker.top(users[block], max(ks), truth.masked)
        found = metrics.find(lists.items, truth.pairs(ranker.world.share(users[block])))
        values: metrics.PerUser = {}
        for k in ks:
            values |= metrics.clicks(found, k) | metrics.by_popularity(found, lists.items, k, thirds, counts)
            if dataset.is_per_user:
                values |= metrics.reciprocal_rank(found, k)
            if dataset.repeats:
                values |= metrics.by_repetition(found, k)
            if truth.values is not None:
                values[f"hit_value@{k}"] = found.per_user((found.positions < k) * truth.values[found.pairs.items])
        yield lists, values | _preference(ranker, truth, users[block])


def _preference(ranker: ListSource, truth: Truth, users: np.ndarray) -> metrics.PerUser:
    top_rating = truth.dataset.top_rating
    if top_rating is None or not hasattr(ranker, "pair_scores"):
        return {}
    # Few users have preferences, and only their vectors are made again.
    chosen = np.flatnonzero(metrics.has_preferences(truth.pairs(users), top_rating, len(users)))
    pairs = truth.pairs(users[chosen])
    scores = ranker.pair_scores(users[chosen], pairs.rows, pairs.items) if len(chosen) else np.empty(0)
    values = metrics.preference(pairs._replace(rows=chosen[pairs.rows]), scores, top_rating, len(users))
    return {name: ranker.world.share(column) for name, column in values.items()}


def score_split(ranker: ListSource, truth: Truth, ks: Sequence[int], limit: int | None = None) -> dict[str, Any]:
    return score_users(ranker, truth, ks, limit).metrics


def score_users(ranker: ListSource, truth: Truth, ks: Sequence[int], limit: int | None = None) -> Scored:
    """Past `limit` users, it covers a sample."""
    truth.survey(ranker.world)
    users, world, history = truth.users(limit), ranker.world, ranker.history
    notes: dict[str, Any] = {"dropped_repeats": truth.dropped_repeats}
    if history.splits != truth.learnt:
        notes["stale"] = True
    if not len(users):
        return Scored({"users": 0, **notes}, np.empty(0))
    if len(users) < len(truth.users()):
        notes["sampled_from"] = len(truth.users())
    sums: dict[str, Any] = defaultdict(lambda: np.zeros((2, 3)))
    exposure, ndcg = np.zeros((len(ks), history.num_items), np.int64), []
    for block, (lists, values) in zip(blocks(len(users), max(ks)), per_user(ranker, truth, users, ks), strict=True):
        # Warm codes come first.
        num_warm = world.share(users[block]).searchsorted(history.num_users)
        for name, column in values.items():
            sums[name] += intervals.moments(column[:num_warm]), intervals.moments(column[num_warm:])
        for counts, k in zip(exposure, ks, strict=True):
            listed = lists.items[:, :k]
            np.add.at(counts, listed[(listed >= 0) & (listed < len(counts))], 1)
        ndcg += world.gather(values[f"ndcg@{ks[0]}"])
    warm, cold = world.sum(np.stack(list(sums.values()), axis=1))
    whole, *parts = (_means(dict(zip(sums, each, strict=True)), ks[0]) for each in (warm + cold, warm, cold))
    for counts, k in zip(world.sum(exposure), ks, strict=True):
        whole |= {f"coverage@{k}": np.count_nonzero(counts) / len(counts), f"gini@{k}": metrics.gini(counts)}
    whole["unrankable_share"] = _unrankable_share(ranker, truth, users)
    return Scored(whole | notes | dict(zip(("warm", "cold"), parts, strict=True)), np.concatenate(ndcg))


def _unrankable_share(ranker: ListSource, truth: Truth, users: np.ndarray) -> float:
    rankable = np.zeros(truth.dataset.num_items, bool)
    rankable[getattr(ranker, "items", slice(ranker.history.num_items))] = True
    pairs = truth.pairs(users)
    return float(np.mean(~rankable[pairs.items[pairs.liked]]))


def _means(sums: dict[str, np.ndarray], k: int) -> dict[str, Any]:
    result: dict[str, Any] = {"users": int(sums[f"recall@{k}"][0])}
    if (preference := sums.get(f"preference_recall@{metrics.PREFERENCE_K}")) is not None:
        result["preference_users"] = int(preference[0])
    estimates = {
        name: intervals.mean_and_interval(moments, math.inf if name.startswith(metrics.UNBOUNDED) else 1.0)
        for name, moments in sums.items()
        if moments[0]
    }
    result |= {name: mean for name, (mean, _) in estimates.items()}
    return result | {"intervals": {name: interval for name, (_, interval) in estimates.items() if interval}}
