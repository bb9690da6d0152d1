"""The users who are most likely to want an item, among those who do not have it.

A model's scores rank one user's items, and say nothing between users. So an audience goes by

    0.7 · log(how many items the user has taken up) + log(the item's share of those that they would take next)
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distrib import console
from distrib.data.dataset import NANOSECONDS
from distrib.data.history import History
from distrib.ranking.ranker import Ranker, masks_of
from distrib.ranking.user_scores import UserScores
from distrib.serving.pairs import NO_PAIRS, best_of, pairs_table, ranks_of
from distrib.serving.served import Served

_USERS_AT_ONCE = 1024
# Busy users calm down and quiet ones wake up, so the power is below 1. The half-life is a share of the log's span.
_ACTIVITY_POWER, _HALF_LIFE = 0.7, 0.5


def audience_table(served: Served, items: Sequence[str], k: int) -> pa.Table:
    """Whole on every rank."""
    ranker, wanted = served.ranker(None, 0.0, whole=True).alone(), served.allowed(items, None, None)
    assert wanted is not None
    columns, own = np.flatnonzero(wanted[ranker.items]), served.world.share(np.arange(ranker.history.num_users))
    best, floors = NO_PAIRS, np.full(len(wanted), -np.inf)
    for users, found in console.counted("Scoring", len(own), "user", _scores(ranker, own)):
        logs = ranker.as_logs(found)
        shares = (logs[:, columns] - logs.logsumexp(1, keepdim=True)).cpu().numpy()
        scores = shares + _ACTIVITY_POWER * np.log(_activity(ranker.history, users))[:, None]
        rows, places = np.nonzero(scores > floors[ranker.items[columns]])
        best = best_of([best, (ranker.items[columns[places]], users[rows], scores[rows, places])], k)
        is_last = ranks_of(best[0]) == k
        floors[best[0][is_last]] = best[2][is_last]
    return pairs_table(best_of(served.world.gather(best), k), served.item_ids, "user_id", served.user_ids)


def _scores(ranker: Ranker, users: np.ndarray) -> Iterator[tuple[int, tuple[np.ndarray, Tensor]]]:
    """In turn: how many users, who they are, and their scores of every item that they do not have."""
    history = ranker.history
    for some in (users[start : start + _USERS_AT_ONCE] for start in range(0, len(users), _USERS_AT_ONCE)):
        scores = UserScores(ranker, some, None, masks_of(history, some, history.dataset.splits, None), True)
        for rows, found in scores.of_all(np.arange(len(some)), torch.float32):
            yield len(rows), (some[rows], found)


def _activity(history: History, users: np.ndarray) -> np.ndarray:
    """Each of the user's items counts once, and fades from their first row of it."""
    own = history.of_users(users)
    firsts, weights = np.unique(own.owners << 32 | own.items, return_index=True)[1], None
    if own.times is not None and history.span_seconds:
        ages = (history.end_time - own.times[firsts]).view(np.uint64) / NANOSECONDS
        weights = np.exp2(-ages / (_HALF_LIFE * history.span_seconds))
    return np.bincount(own.owners[firsts], weights, len(users)).clip(1e-9)
