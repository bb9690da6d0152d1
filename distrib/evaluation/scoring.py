"""Scores a ranker on a held-out split, a block of users at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from distrib.data.history import TAIL, History
from distrib.evaluation import intervals, metrics
from distrib.evaluation.truth import Truth
from distrib.parallel.world import World
from distrib.ranking.ranker import Lists, blocks


class ListSource(Protocol):
    """A ranker that also has `pair_scores` gets the preference metrics."""

    history: History
    world: World

    def top(self, users: np.ndarray, k: int, masked: Sequence[str]) -> Lists: ...


def per_user(ranker: ListSource, truth: Truth, users: np.ndarray, ks: Sequence[int]) -> Iterator[tuple[Lists, dict]]:
    """Block by block, the lists and every metric for this rank's share of the users."""
    history, dataset = ranker.history, truth.dataset
    cold_items = (0, dataset.num_items - history.num_items)
    thirds, counts = (
        np.pad(history.thirds("item"), cold_items, constant_values=TAIL),
        np.pad(history.item_counts, cold_items),
    )
    for block in blocks(len(users), max(ks)):
        lists = ranker.top(users[block], max(ks), truth.masked)
        found = metrics.find(lists.items, truth.pairs(ranker.world.share(users[block])))
        values: metrics.PerUser = {}
        for k in ks:
            values |= metrics.clicks(found, k) | metrics.by_popularity(found, lists.items, k, thirds, counts)
            if dataset.repeats:
                values |= metrics.by_repetition(found, k)
        if dataset.top_rating is not None and hasattr(ranker, "pair_scores"):
            pairs, count = truth.pairs(users[block]), len(users[block])
            pairs = pairs.where(metrics.has_preferences(pairs, dataset.top_rating, count)[pairs.rows])
            scores = ranker.pair_scores(users[block], pairs.rows, pairs.items)
            preference = metrics.preference(pairs, scores, dataset.top_rating, count)
            values |= {name: ranker.world.share(column) for name, column in preference.items()}
        yield lists, values


def score_split(ranker: ListSource, truth: Truth, ks: Sequence[int], limit: int | None = None) -> dict[str, Any]:
    """The split's object in metrics.json. Past `limit` users, it covers a sample."""
    users, world = truth.users(limit), ranker.world
    sums: dict[str, Any] = defaultdict(lambda: np.zeros((2, 3)))
    exposure = np.zeros((len(ks), ranker.history.num_items), np.int64)
    for lists, values in per_user(ranker, truth, users, ks):
        for name, column in values.items():
            sums[name] += intervals.moments(column), intervals.moments(column[~lists.fallback])
        for counts, k in zip(exposure, ks, strict=True):
            listed = lists.items[:, :k]
            np.add.at(counts, listed[(listed >= 0) & (listed < len(counts))], 1)
    if not len(users):
        return {"users": 0, "dropped_repeats": truth.dropped_repeats}
    totals = dict(zip(sums, world.sum(np.stack(list(sums.values()))), strict=True))
    result = _means({name: both[0] for name, both in totals.items()}, ks[0])
    for counts, k in zip(world.sum(exposure), ks, strict=True):
        result |= {f"coverage@{k}": np.count_nonzero(counts) / len(counts), f"gini@{k}": metrics.gini(counts)}
    if len(users) < len(truth.users()):
        result["sampled_from"] = len(truth.users())
    warm = _means({name: both[1] for name, both in totals.items()}, ks[0])
    return result | {"dropped_repeats": truth.dropped_repeats, "warm": warm}


def _means(sums: dict[str, np.ndarray], k: int) -> dict[str, Any]:
    result: dict[str, Any] = {"users": int(sums[f"recall@{k}"][0])}
    if (preference := sums.get(f"preference_recall@{metrics.PREFERENCE_K}")) is not None:
        result["preference_users"] = int(preference[0])
    estimates = {name: intervals.mean_and_interval(moments) for name, moments in sums.items() if moments[0]}
    result |= {name: mean for name, (mean, _) in estimates.items()}
    return result | {"intervals": {name: interval for name, (_, interval) in estimates.items() if interval}}
