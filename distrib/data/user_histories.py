"""Each user's liked rows, oldest first."""

from dataclasses import dataclass

import numpy as np

from distrib.data.blocks import offsets_of, spread


@dataclass(frozen=True, eq=False)
class UserHistories:
    """User u's rows are [offsets[u], offsets[u + 1])."""

    offsets: np.ndarray  # int64 [users + 1]
    items: np.ndarray  # int32 [rows]
    times: np.ndarray | None = None  # int64 [rows]
    weights: np.ndarray | None = None  # float32 [rows]

    @classmethod
    def of_pairs(cls, owners: np.ndarray, items: np.ndarray, count: int) -> "UserHistories":
        """Each of `count` users' distinct items, ascending. A pair with a −1 is left out."""
        keys = np.unique((owners.astype(np.int64) << 32 | items)[(owners >= 0) & (items >= 0)])
        return cls(keys.searchsorted(np.arange(count + 1) << 32), keys.astype(np.int32))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def owners(self) -> np.ndarray:
        """Each row's user."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def take(self, users: np.ndarray) -> "UserHistories":
        """Those users', in that order. −1, or any other user who is not here, has an empty one."""
        known = (users >= 0) & (users < len(self))
        return self._cut(self.offsets[users * known], self.offsets[(users + 1) * known])

    def between(self, start: int, stop: int) -> "UserHistories":
        """Those users', with no copy."""
        rows = slice(self.offsets[start], self.offsets[stop])
        times, weights = (None if column is None else column[rows] for column in (self.times, self.weights))
        return UserHistories(self.offsets[start : stop + 1] - rows.start, self.items[rows], times, weights)

    def where(self, kept: np.ndarray) -> "UserHistories":
        """The same users, with only the rows that are marked."""
        if kept.all():
            return self
        times, weights = (None if column is None else column[kept] for column in (self.times, self.weights))
        return UserHistories(offsets_of(kept)[self.offsets], self.items[kept], times, weights)

    def latest(self, count: int) -> "UserHistories":
        return self._cut(np.maximum(self.offsets[:-1], self.offsets[1:] - count), self.offsets[1:])

    def followed_by(self, newer: "UserHistories") -> "UserHistories":
        """Both hold the same users. Times are kept if both have them, and a row with no weight has 1."""
        assert len(newer) == len(self)
        order = np.concatenate([self.owners, newer.owners]).argsort(kind="stable")

        def both(old: np.ndarray | None, new: np.ndarray | None) -> np.ndarray | None:
            return None if old is None or new is None else np.concatenate([old, new], dtype=old.dtype)[order]

        weights = None
        if self.weights is not None or newer.weights is not None:
            weights = both(self.weights_or_ones, newer.weights_or_ones)
        items = np.concatenate([self.items, newer.items], dtype=np.int32)[order]
        return UserHistories(self.offsets + newer.offsets, items, both(self.times, newer.times), weights)

    @property
    def weights_or_ones(self) -> np.ndarray:
        return np.ones(len(self.items), np.float32) if self.weights is None else self.weights

    def _cut(self, starts: np.ndarray, stops: np.ndarray) -> "UserHistories":
        places = spread(starts, stops - starts)[1]
        times, weights = (None if column is None else column[places] for column in (self.times, self.weights))
        return UserHistories(offsets_of(stops - starts), self.items[places], times, weights)
