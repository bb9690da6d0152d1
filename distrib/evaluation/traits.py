"""Whether an item's learned quality follows its ratings more closely than its popularity does."""

import math
from typing import Any

import numpy as np

from distrib.data.history import History
from distrib.ranking.scorer import Scorer

_PAIRS_AT_ONCE = 1 << 20


def score_traits(scorer: Scorer) -> dict[str, Any]:
    """The `traits` entry of metrics.json. There is none unless the log has ratings and the method a `quality`."""
    history = scorer.history
    if not history.dataset.has_ratings or (quality := scorer.item_traits().get("quality")) is None:
        return {}
    # The count of liked rows would follow the ratings by construction.
    ratings, counts = ratings_and_counts(history)
    rated = np.isfinite(ratings)
    taus = {
        f"{name}_kendall_tau": kendall_tau(values[rated], ratings[rated])
        for name, values in (("quality", quality), ("popularity", counts))
    }
    return {"traits": {"items": int(rated.sum()), **taus}}


def ratings_and_counts(history: History) -> tuple[np.ndarray, np.ndarray]:
    """Each warm item's mean rating and its number of ratings, liked or not. The mean is NaN where there are none."""
    sums, counts = np.zeros((2, history.dataset.num_items))
    for index in history.indexes:
        assert index.ratings is not None
        for start in range(0, len(index.items), _PAIRS_AT_ONCE):
            items, ratings = index.items[start : start + _PAIRS_AT_ONCE], index.ratings[start : start + _PAIRS_AT_ONCE]
            rated = np.isfinite(ratings)
            sums += np.bincount(items[rated], ratings[rated], len(sums))
            counts += np.bincount(items[rated], minlength=len(counts))
    means = np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0)
    return means[: history.num_items], counts[: history.num_items]


def kendall_tau(left: np.ndarray, right: np.ndarray) -> float | None:
    """τ-b, which allows for ties. None where a side is constant."""
    # Importing it is slow, and most runs never get here.
    from scipy.stats import kendalltau

    tau = float(kendalltau(left, right).statistic) if len(left) > 1 else math.nan
    return None if math.isnan(tau) else tau
