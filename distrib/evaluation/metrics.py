"""Each metric for each user, from ranked lists and held-out pairs. NaN means that it does not apply to that user."""

from typing import NamedTuple

import numpy as np

from distrib.evaluation.truth import Pairs

# The length of list that a run is scored and chosen by.
K = 20
# The one that next-item papers report.
NEXT_ITEM_K = 10
PREFERENCE_K = 3
THIRDS = ("head", "mid", "tail")
# The others are at most 1.
UNBOUNDED = ("mean_popularity", "hit_value")

PerUser = dict[str, np.ndarray]


class Found(NamedTuple):
    """Liked pairs, and where the lists put them."""

    pairs: Pairs
    positions: np.ndarray  # from 0; huge for a miss
    num_users: int

    def per_user(self, values: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(self.pairs.rows, values, minlength=self.num_users).astype(np.float64)

    def gains(self, k: int) -> np.ndarray:
        return (self.positions < k) / np.log2(self.positions + 2.0)

    def recall(self, k: int, among: np.ndarray) -> np.ndarray:
        return ratio(self.per_user((self.positions < k) & among), self.per_user(among))


def find(lists: np.ndarray, pairs: Pairs) -> Found:
    """`lists` [n, k] holds each item at most once a row. A negative code is no item."""
    liked = pairs.where(pairs.liked)
    keys = (liked.rows << 32) | liked.items
    rows, places = np.nonzero(lists >= 0)
    listed = (rows << 32) | lists[rows, places]
    nearest = keys.searchsorted(listed)
    hit = np.append(keys, -1)[nearest] == listed
    positions = np.full(len(keys), 2**62)
    positions[nearest[hit]] = places[hit]
    return Found(liked, positions, len(lists))


def ideal_gain(hits: np.ndarray) -> np.ndarray:
    """The DCG of a list that starts with that many hits."""
    gains = np.cumsum(1 / np.log2(np.arange(hits.max(initial=0)) + 2))
    return np.append(0, gains)[hits.astype(np.int64)]


def ndcg(found: Found, k: int) -> np.ndarray:
    return found.per_user(found.gains(k)) / ideal_gain(np.minimum(found.per_user(), k))


def clicks(found: Found, k: int) -> PerUser:
    hits = found.per_user(found.positions < k)
    return {
        f"recall@{k}": hits / found.per_user(),
        f"ndcg@{k}": ndcg(found, k),
        f"precision@{k}": hits / k,
        f"hit_ratio@{k}": (hits > 0).astype(np.float64),
        # TIDE's tables divide by the ideal of k hits, however few the user has.
        f"ndcg_ideal_k@{k}": found.per_user(found.gains(k)) / ideal_gain(np.array([k])),
    }


def reciprocal_rank(found: Found, k: int) -> PerUser:
    """Of the first hit, or 0."""
    best = np.zeros(found.num_users)
    np.maximum.at(best, found.pairs.rows, (found.positions < k) / (found.positions + 1.0))
    return {f"mrr@{k}": best}


def by_repetition(found: Found, k: int) -> PerUser:
    repeated = found.pairs.repeated
    return {f"new_recall@{k}": found.recall(k, ~repeated), f"repeat_recall@{k}": found.recall(k, repeated)}


def by_popularity(found: Found, lists: np.ndarray, k: int, thirds: np.ndarray, counts: np.ndarray) -> PerUser:
    """`thirds` and `counts` cover every item of the dataset."""
    values = {f"{name}_recall@{k}": found.recall(k, thirds[found.pairs.items] == at) for at, name in enumerate(THIRDS)}
    listed = lists[:, :k] >= 0
    return values | {f"mean_popularity@{k}": ratio((counts[lists[:, :k].clip(0)] * listed).sum(1), listed.sum(1))}


def has_preferences(pairs: Pairs, top_rating: float, num_users: int) -> np.ndarray:
    """Users with at least three top-rated held-out items, and one that is not."""
    tops = np.bincount(pairs.rows, _is_top(pairs, top_rating), minlength=num_users)
    return (tops >= PREFERENCE_K) & (tops < np.bincount(pairs.rows, minlength=num_users))


def preference(pairs: Pairs, scores: np.ndarray, top_rating: float, num_users: int) -> PerUser:
    """Ranks each user's own held-out items; `pairs` holds only users with preferences. An unranked item is a miss."""
    order = np.lexsort((pairs.items, -scores, pairs.rows))
    is_top = _is_top(pairs, top_rating)
    positions = np.arange(len(order)) - pairs.rows.searchsorted(pairs.rows)
    hit = (is_top & (scores > -np.inf))[order] & (positions < PREFERENCE_K)
    hits, tops = (np.bincount(pairs.rows, values, minlength=num_users) for values in (hit, is_top))
    return {
        f"preference_recall@{PREFERENCE_K}": ratio(hits, tops),
        f"preference_precision@{PREFERENCE_K}": ratio(hits, PREFERENCE_K * (tops > 0)),
    }


def gini(exposure: np.ndarray) -> float:
    """0 when every item is recommended equally often; near 1 when one item takes all."""
    ordered, count = np.sort(exposure).astype(np.float64), len(exposure)
    return float(((2 * np.arange(1, count + 1) - count - 1) * ordered).sum() / max(count * ordered.sum(), 1))


def ratio(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    return np.divide(numerators, denominators, out=np.full(len(numerators), np.nan), where=denominators > 0)


def _is_top(pairs: Pairs, top_rating: float) -> np.ndarray:
    assert pairs.ratings is not None
    return pairs.ratings >= np.float32(top_rating)
