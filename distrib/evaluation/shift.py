"""NDCG as it would be if popularity were flatter: each held-out item is weighted by its training count^−f."""

from collections.abc import Sequence

import numpy as np

from distrib.evaluation import metrics
from distrib.evaluation.metrics import K
from distrib.evaluation.scoring import ListSource
from distrib.evaluation.truth import Truth
from distrib.ranking.ranker import blocks


def item_weights(counts: np.ndarray, items: np.ndarray, flattening: float) -> np.ndarray:
    """An item without a training row weighs as a typical one."""
    known = items < len(counts)
    return np.where(known, counts[items * known], counts.mean()) ** -flattening


def weighted_ndcg(found: metrics.Found, counts: np.ndarray, k: int, flattening: Sequence[float]) -> np.ndarray:
    """[f, 2, users]: each user's terms in the numerator and the denominator. With f = 0, their NDCG and 1."""
    gains, sizes = found.gains(k), found.per_user()
    ideal = metrics.ideal_gain(np.minimum(sizes, k))
    weights = (item_weights(counts, found.pairs.items, power) for power in flattening)
    return np.array([[found.per_user(each * gains) / ideal, found.per_user(each) / sizes] for each in weights])


def shifted_ndcg(ranker: ListSource, truth: Truth, users: np.ndarray, flattening: Sequence[float]) -> np.ndarray:
    """NDCG@20 for each f. With f = 0 it is the plain mean over users."""
    sums = np.zeros((len(flattening), 2))
    for block in blocks(len(users), K):
        lists = ranker.top(users[block], K, truth.masked)
        found = metrics.find(lists.items, truth.pairs(ranker.world.share(users[block])))
        sums += weighted_ndcg(found, ranker.history.item_counts, K, flattening).sum(-1)
    gains, masses = ranker.world.sum(sums).T
    # Rounding keeps the order in which ranks add from breaking a tie.
    return (gains / masses).round(12)
