"""The peers of the future test. `peers.call` starts it in a peer's environment, so each imports its own package."""

import json
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

# EASE inverts a dense matrix of the items, so it keeps those that have been most in use.
_EASE_ITEMS = 6000
_USERS_AT_ONCE = 500

# From places among the users asked for, to their scores [users, items].
Scores = Callable[[np.ndarray], np.ndarray]


class Past:
    """Rows in time order, and the rows of the users to serve. A visitor's code in `asked` is −1."""

    def __init__(self, arrays: Any) -> None:
        self.users, self.items, self.times, self.asked = (arrays[key] for key in ("users", "items", "times", "asked"))
        self.own_users, self.own_items = arrays["own_users"], arrays["own_items"]
        self.num_items = self.items.max() + 1
        self.ages = (self.times[-1] - self.times) / (self.times[-1] - np.quantile(self.times, 0.05))

    def decayed(self, half_life: float) -> csr_matrix:
        return csr_matrix(((0.5 ** (self.ages / half_life)).astype(np.float32), (self.users, self.items)))

    def counts(self, half_life: float) -> np.ndarray:
        return np.bincount(self.items, 0.5 ** (self.ages / half_life))

    def recent(self, memory: float) -> csr_matrix:
        """The served users' items, each halved for every `memory` rows of the user's that follow it."""
        order = np.argsort(self.own_users, kind="stable")
        users = self.own_users[order]
        following = users.searchsorted(users, "right") - 1 - np.arange(len(users))
        weights = (0.5 ** (following / memory)).astype(np.float32)
        return csr_matrix((weights, (users, self.own_items[order])), (len(self.asked), self.num_items)).minimum(1)


def popular(past: Past, half_life: float) -> Scores:
    counts = past.counts(half_life)
    return lambda places: np.tile(counts, (len(places), 1))


def own_counts(past: Past, half_life: float) -> Scores:
    own, tie_break = past.decayed(half_life), 1e-6 * np.log1p(past.counts(0.03))
    return lambda places: own[past.asked[places]].toarray() + tie_break


def als(past: Past, half_life: float, factors: int, penalty: float) -> Scores:
    import threadpoolctl
    from implicit.cpu.als import AlternatingLeastSquares

    confidence = past.decayed(half_life).minimum(1) * 10
    confidence.data += 1
    with threadpoolctl.threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(factors, penalty, iterations=10, random_state=0)
        model.fit(confidence, show_progress=False)
    return lambda places: model.user_factors[past.asked[places]] @ model.item_factors.T


def ease(past: Past, half_life: float, penalty: float, memory: float) -> Scores:
    kept, weights = _ease_weights(past, half_life, penalty)
    recent, unranked = past.recent(memory)[:, kept], 1e-9 * past.counts(half_life)

    def scores(places: np.ndarray) -> np.ndarray:
        found = np.tile(unranked, (len(places), 1))
        found[:, kept] += recent[places] @ weights
        return found

    return scores


@cache
def _ease_weights(past: Past, half_life: float, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    import pandas as pd
    from rectools.dataset import Dataset
    from rectools.models import EASEModel

    kept = np.argsort(-past.counts(min(half_life, 0.1)) - 0.02 * past.counts(10))[:_EASE_ITEMS]
    # Two rows multiply in the Gram matrix, so each decays at half the rate.
    pairs = past.decayed(2 * half_life).minimum(1)[:, kept].tocoo()
    columns = {"user_id": pairs.row, "item_id": kept[pairs.col], "weight": pairs.data, "datetime": pd.Timestamp(0)}
    dataset = Dataset.construct(pd.DataFrame(columns))
    return dataset.item_id_map.external_ids, np.ascontiguousarray(EASEModel(penalty).fit(dataset).weight)


def sasrec(past: Past, epochs: int) -> Scores:
    """A longer setting goes on from the one before it."""
    model, dataset, done = _sasrec(past)
    model.fit_partial(dataset, epochs - done[-1], epochs - done[-1])
    done.append(epochs)
    lists = model.recommend(past.asked, dataset, 100, filter_viewed=True, on_unsupported_targets="ignore")
    found = csr_matrix((1 / lists["rank"], (lists.user_id, lists.item_id)), (past.users.max() + 1, past.num_items))
    tie_break = 1e-9 * past.counts(0.01)
    return lambda places: found[past.asked[places]].toarray() + tie_break


@cache
def _sasrec(past: Past) -> tuple[Any, Any, list[int]]:
    import pandas as pd
    from pytorch_lightning import seed_everything
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel

    seed_everything(0)
    model = SASRecModel(n_heads=2, n_factors=64, session_max_len=20, loss="sampled_softmax", n_negatives=32, lr=0.003)
    in_order = pd.to_datetime(np.arange(len(past.users)), unit="s")
    rows = pd.DataFrame({"user_id": past.users, "item_id": past.items, "weight": 1.0, "datetime": in_order})
    return model, Dataset.construct(rows), [0]


def lists_of(past: Past, scores: Scores, k: int, masked: bool) -> list[list[int]]:
    seen, lists = past.recent(np.inf), []
    for places in np.array_split(np.arange(len(past.asked)), len(past.asked) // _USERS_AT_ONCE + 1):
        found = scores(places)
        if masked:
            found[seen[places].nonzero()] = -np.inf
        best = np.argpartition(-found, k, axis=1)[:, :k]
        lists += np.take_along_axis(best, np.argsort(-np.take_along_axis(found, best, 1), axis=1), 1).tolist()
    return lists


if __name__ == "__main__":
    given, rows = json.loads(sys.argv[2]), Past(np.load("pairs.npz"))
    peer = globals()[sys.argv[1]]
    results = [lists_of(rows, peer(rows, **settings), given["k"], given["masked"]) for settings in given["grid"]]
    Path("result.json").write_text(json.dumps(results))
