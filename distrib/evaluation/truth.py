"""What a held-out split says that each user went on to like."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.kernels import randomness

_USERS_AT_ONCE = 100_000


class Pairs(NamedTuple):
    """Held-out pairs of some users, sorted by (row, item)."""

    rows: np.ndarray  # the user's place among those asked for
    items: np.ndarray
    liked: np.ndarray
    repeated: np.ndarray  # the user had the item before the split
    ratings: np.ndarray | None

    def where(self, kept: np.ndarray) -> "Pairs":
        return Pairs(*(None if column is None else column[kept] for column in self))  # type: ignore[arg-type]


class Truth:
    def __init__(self, dataset: Dataset, split: str) -> None:
        self.dataset, self.split = dataset, split
        self._before = History(dataset, dataset.known_before(split))
        self.masked = () if dataset.repeats else self._before.splits

    def pairs(self, users: np.ndarray) -> Pairs:
        """Without those that the user already had, unless the dataset keeps repeats."""
        pairs = self._all_pairs(users)
        return pairs if self.dataset.repeats else pairs.where(~pairs.repeated)

    def users(self, limit: int | None = None, below: int | None = None) -> np.ndarray:
        """Those with something to find and a code under `below`; past `limit`, a sample fixed by hash."""
        users = self._survey[0] if below is None else self._survey[0][: self._survey[0].searchsorted(below)]
        return users if limit is None else randomness.sample(users, limit)

    @property
    def dropped_repeats(self) -> int:
        return self._survey[1]

    @cached_property
    def _survey(self) -> tuple[np.ndarray, int]:
        present = np.flatnonzero(np.diff(self.dataset.indexes[self.split].user_offsets))
        found, dropped = [], 0
        for users in np.array_split(present, len(present) // _USERS_AT_ONCE + 1):
            pairs = self._all_pairs(users)
            kept = pairs.liked & (self.dataset.repeats | ~pairs.repeated)
            dropped += int(pairs.liked.sum() - kept.sum())
            found.append(users[np.bincount(pairs.rows[kept], minlength=len(users)) > 0])
        return np.concatenate(found), dropped

    def _all_pairs(self, users: np.ndarray) -> Pairs:
        index = self.dataset.indexes[self.split]
        rows, places = index.pairs_of(users)
        items = index.items[places].astype(np.int64)
        repeated = self._before.seen_own(users[rows], items[:, None])[:, 0]
        return Pairs(
            rows, items, index.liked[places], repeated, None if index.ratings is None else index.ratings[places]
        )
