"""Visits: each user is shown their first few rows of a period, and what they went on to like is to be found."""

import numpy as np

from distrib.data import rows_by_user
from distrib.data.history import History
from distrib.data.user_histories import UserHistories
from distrib.evaluation.truth import Pairs, Truth
from distrib.kernels import randomness

ROWS_SHOWN = 3
_MOST_SHOWN_TO_FIT = 8


class Visits(Truth):
    """Of at most `limit` users, fixed by hash. Each is shown up to `ROWS_SHOWN` liked rows, and has a hit after them.

    Visits to fit on are given `is_known`, by item. Only such items are shown, and a user who then has no row is left
    out. They are cut anywhere in their first few rows, or the weights would not hold for longer visits.
    """

    def __init__(self, truth: Truth, limit: int, is_known: np.ndarray | None = None) -> None:
        dataset, users = truth.dataset, truth.users()
        assert dataset.has_periods
        super().__init__(dataset, truth.split, truth.values)
        # A history does not say which of a pair's rows were hits, so under `hits=` no shown item is scored again.
        # The fit counts it, or it would learn that nobody buys what they have just viewed.
        self.shown_can_recur = dataset.repeats and (is_known is not None or not dataset.manifest["options"].get("hits"))
        users = randomness.sample(users[self._index.user_counts[users] > 1], limit)
        rows = History(dataset, self.learnt).with_ties_shuffled(rows_by_user.liked(dataset, (self.split,), users))
        owners, keys = rows.owners, users[rows.owners] << 32 | rows.items
        counts = np.minimum(rows.lengths - 1, ROWS_SHOWN if is_known is None else _MOST_SHOWN_TO_FIT)
        if is_known is not None:
            counts = np.ceil(counts * (1 - randomness.uniform(randomness.key_of("cut"), users, 1)[:, 0])).astype(int)
        is_first = np.arange(len(keys)) - rows.offsets[owners] < counts[owners]
        self._first = keys[is_first]
        self._later = keys[~is_first] if self.shown_can_recur else np.setdiff1d(keys[~is_first], self._first)
        is_shown = is_first if is_known is None else is_first & is_known[rows.items]
        pairs = self.pairs(users)
        kept = np.intersect1d(pairs.rows[pairs.liked], owners[is_shown])
        self._users, self._shown = users[kept], rows.where(is_shown).take(kept)

    def users(self, limit: int | None = None, below: int | None = None) -> np.ndarray:
        assert limit is None and below is None
        return self._users

    def pairs(self, users: np.ndarray) -> Pairs:
        pairs = super().pairs(users)
        keys = users[pairs.rows] << 32 | pairs.items
        return pairs._replace(repeated=pairs.repeated | np.isin(keys, self._first)).where(np.isin(keys, self._later))

    def shown(self, users: np.ndarray) -> UserHistories:
        return self._shown.take(self._users.searchsorted(users))

    def left_out(self, users: np.ndarray) -> UserHistories | None:
        """What cannot be a hit for having been shown, and so is kept out of their lists."""
        return None if self.shown_can_recur else self.shown(users)
