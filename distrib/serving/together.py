"""What is bought with an item j.

    score(i) = log(baskets with both + 100 · p) + 0.2 · log(p · i's recent count) − a penalty for a near-copy

p is the model's chance of i for a visitor who has only j, so it decides where j is in few baskets.
"""

import numpy as np
import torch
from scipy import sparse

from distrib.data.blocks import joined, offsets_of, ranges_of, run_starts
from distrib.data.dataset import NANOSECONDS
from distrib.data.user_histories import UserHistories
from distrib.kernels.cpu import strongest
from distrib.ranking.ranker import Ranker
from distrib.serving.new_rows import histories_of
from distrib.serving.pairs import Pairs, best_of

_PRIOR_BASKETS, _POWER, _SHORTEST_POOL = 100, 0.2, 100
# For each unit by which two items' catalogue features have a cosine above that of mere relatives.
_COPY_PENALTY, _RELATIVES = 4.0, 0.4
# A basket is a user's rows with no longer gap between them. A larger one is cut, as its pairs grow with its square.
_GAP_SECONDS, _LARGEST_BASKET = 1800, 200
# As a share of the log's span.
_HALF_LIFE = 0.25
# One user adds at most this many baskets to a pair.
_MOST_BASKETS = 5


class Together:
    def __init__(self, ranker: Ranker) -> None:
        """It offers the ranker's items."""
        self._ranker, self._history = ranker, ranker.history
        count, history = ranker.history.dataset.num_items, ranker.history
        users = (np.arange(some.start, some.stop) for some in ranges_of(history.user_counts))
        rows = joined([self._baskets(history.of_users(some)) for some in users])
        offsets, is_offered = np.append(np.flatnonzero(rows["opens"]), len(rows["item"])), np.zeros(count, bool)
        self._by_item = sparse.csr_array(
            (rows["weight"] * rows["recency"], rows["item"], offsets), (len(offsets) - 1, count)
        ).tocsc()
        is_offered[ranker.items] = True
        kept = is_offered[rows["item"]]
        self._offsets, self._items, self._weights = offsets_of(kept)[offsets], rows["item"][kept], rows["weight"][kept]
        recent = ranker.scorer.recent_counts
        self._recent = np.log(np.pad(recent, (0, count - len(recent))) + 0.1)

    def pairs(self, items: np.ndarray, k: int) -> Pairs:
        """For this rank's share of the items."""
        ranker, depth = self._ranker, min(max(_SHORTEST_POOL, 2 * k), len(self._ranker.items))
        alone = histories_of(self._history, np.arange(len(items) + 1), items, None, np.ones(len(items), np.float32))
        expected = ranker.top(np.full(len(items), -1), depth, (), alone, alone)
        items = ranker.world.share(items)
        logs = ranker.as_logs(torch.from_numpy(expected.scores)).clamp(min=-1e30).log_softmax(1).numpy()
        chances, counts = self._matrix(expected.items, np.exp(logs) + 1e-30), self._matrix(*self._counts(items, depth))
        both = (counts + _PRIOR_BASKETS * chances).tocoo()
        # An item outside the model's list is taken to be as likely as the last in it.
        lowest = np.exp(logs.min(1, where=expected.items >= 0, initial=0))
        chance = np.maximum(chances[both.row, both.col], lowest[both.row]) if both.nnz else both.data
        scores = np.log(both.data) + _POWER * (np.log(chance) + self._recent[both.col])
        scores -= _COPY_PENALTY * (self._likeness(items[both.row], both.col) - _RELATIVES).clip(0)
        return best_of([(items[both.row], both.col, scores)], k)

    def _baskets(self, histories: UserHistories) -> dict[str, np.ndarray]:
        """A row for each basket and item in it."""
        history, owners = self._history, histories.owners
        times = np.full(len(owners), history.end_time) if histories.times is None else histories.times
        visits = run_starts(owners, np.cumsum(np.diff(times, prepend=0) > _GAP_SECONDS * NANOSECONDS))
        places = np.arange(len(owners)) - visits.repeat(np.diff(visits, append=len(owners)))
        keys, firsts = np.unique(np.cumsum(places % _LARGEST_BASKET == 0) << 32 | histories.items, return_index=True)
        _, pairs, repeats = np.unique((owners << 32 | histories.items)[firsts], return_inverse=True, return_counts=True)
        ages = (history.end_time - times[firsts]).view(np.uint64) / NANOSECONDS
        return {
            "opens": np.diff(keys >> 32, prepend=0) > 0,
            "item": histories.items[firsts],
            "weight": np.sqrt(_MOST_BASKETS / repeats.clip(_MOST_BASKETS), dtype=np.float32)[pairs],
            "recency": np.exp2(-ages / (_HALF_LIFE * history.span_seconds or 1), dtype=np.float32),
        }

    def _counts(self, items: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        own = self._by_item[:, items]
        starts, stops = self._offsets[own.indices], self._offsets[own.indices + 1]
        baskets = strongest.Ranges(self._items, self._weights, starts, stops)
        left_out = items.repeat(np.diff(own.indptr))
        return strongest.sums(own.indptr.astype(np.int64), own.data, left_out, [baskets], len(self._recent), depth)

    def _matrix(self, items: np.ndarray, values: np.ndarray) -> sparse.csr_array:
        rows, places = np.nonzero(items >= 0)
        return sparse.csr_array((values[rows, places], (rows, items[rows, places])), (len(items), len(self._recent)))

    def _likeness(self, items: np.ndarray, others: np.ndarray) -> np.ndarray:
        if (catalog := self._history.catalog) is None:
            return np.zeros(len(items))
        rows, places = np.nonzero(catalog.feature_weights)
        cells = catalog.feature_weights[rows, places], (rows, catalog.features[rows, places])
        features = sparse.csr_array(cells, (len(catalog.features), catalog.num_features))
        return (features[items] * features[others]).sum(1)
