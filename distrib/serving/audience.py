"""The users who are most likely to want an item, among those who do not have it.

A model's scores rank one user's items, and say nothing between users. So an audience goes by

    0.7 · log(how many items the user has taken up) + log(the item's share of those that they would take next)
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from distrib import console
from distrib.data.dataset import NANOSECONDS
from distrib.data.history import History
from distrib.ranking.ranker import blocks
from distrib.serving.pairs import NO_PAIRS, best_of, pairs_table, ranks_of
from distrib.serving.served import Served

# The user's best items stand for all of them in the share.
_BEST = 300
# Busy users calm down and quiet ones wake up, so the power is below 1. The half-life is a share of the log's span.
_ACTIVITY_POWER, _HALF_LIFE = 0.7, 0.5


def audience_table(served: Served, items: Sequence[str], k: int) -> pa.Table:
    """Whole on every rank."""
    ranker, everything = served.ranker(None, 0.0, served.allowed(items, None, None)), served.ranker(None, 0.0)
    world, count, had = served.world, ranker.history.num_users, served.dataset.splits
    best, floors = NO_PAIRS, np.full(served.dataset.num_items, -np.inf)
    sized = ((each.stop - each.start, each) for each in blocks(count, max(len(ranker.items), _BEST)))
    for block in console.counted("Scoring", count, "user", sized):
        users = np.arange(block.start, block.stop)
        lists, top = ranker.top(users, len(ranker.items), had), everything.top(users, _BEST, had)
        users, totals = world.share(users), np.logaddexp.reduce(everything.as_logs(top.scores), axis=1)
        levels = _ACTIVITY_POWER * np.log(_activity(ranker.history, users)) - np.nan_to_num(totals, neginf=0)
        scores = ranker.as_logs(lists.scores) + levels[:, None]
        rows, places = np.nonzero(scores > floors[lists.items])
        best = best_of([best, (lists.items[rows, places], users[rows], scores[rows, places])], k)
        is_last = ranks_of(best[0]) == k
        floors[best[0][is_last]] = best[2][is_last]
    return pairs_table(best_of(world.gather(best), k), served.item_ids, "user_id", served.user_ids)


def _activity(history: History, users: np.ndarray) -> np.ndarray:
    """Each of the user's items counts once, and fades from their first row of it."""
    own = history.of_users(users)
    firsts, weights = np.unique(own.owners << 32 | own.items, return_index=True)[1], None
    if own.times is not None and history.span_seconds:
        ages = (history.end_time - own.times[firsts]).view(np.uint64) / NANOSECONDS
        weights = np.exp2(-ages / (_HALF_LIFE * history.span_seconds))
    return np.bincount(own.owners[firsts], weights, len(users)).clip(1e-9)
