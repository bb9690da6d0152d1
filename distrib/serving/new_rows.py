"""Rows that a run has not seen, as `history=` gives them. Nothing of one user's rows touches another's."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distrib.data.blocks import order_by, take
from distrib.data.dataset import scaled_weights
from distrib.data.history import History
from distrib.data.preparation import returns
from distrib.data.preparation.pairs import is_dislike, merge_pairs
from distrib.data.user_histories import UserHistories


class NewRows(NamedTuple):
    """Of the users who are served, in their order."""

    liked: UserHistories
    seen: UserHistories

    @classmethod
    def of_log(cls, history: History, log: pa.Table, owners: np.ndarray, items: np.ndarray, count: int) -> "NewRows":
        """Each row of `log` has its user's place among the `count` served, and its item's code, or −1."""
        dataset, names = history.dataset, set(log.column_names) - {"user_id", "item_id"}
        rows = {name: log[name].to_numpy() for name in names} | {"user": owners, "item": items}
        rows = take(rows | {"line": np.arange(len(log))}, (owners >= 0) & (items >= 0))
        in_order = ["time", "line"] if "time" in rows else ["line"]
        rows = take(rows, order_by(*(rows[name] for name in ("user", "item", *in_order))))
        rows = returns.undo(rows | {"split": np.zeros(len(rows["user"]), np.int8)}, dataset.repeats)
        if not dataset.repeats:
            rows = merge_pairs(rows, is_dislike(rows, dataset.min_rating if "rating" in rows else None))
        rows = take(rows, order_by(*(rows[name] for name in ("user", *in_order))))
        liked, seen, users = take(rows, rows["liked"]), take(rows, rows["seen"]), np.arange(count + 1)
        return cls(
            histories_of(history, liked["user"].searchsorted(users), liked["item"], liked.get("time"), liked["weight"]),
            UserHistories(seen["user"].searchsorted(users), seen["item"]),
        )

    def take(self, users: np.ndarray) -> "NewRows":
        return NewRows(self.liked.take(users), self.seen.take(users))


def history_of(history: History, items: list[int]) -> UserHistories:
    """One user's liked items, oldest first."""
    codes = np.array(items if history.dataset.repeats else list(dict.fromkeys(items[::-1]))[::-1], np.int32)
    return histories_of(history, np.array([0, len(codes)]), codes, None, np.ones(len(codes), np.float32))


def histories_of(
    history: History, offsets: np.ndarray, items: np.ndarray, times: np.ndarray | None, weights: np.ndarray
) -> UserHistories:
    dataset = history.dataset
    if times is None and dataset.has_times:
        # They follow the log's end, one after another.
        times = history.end_time + 1 + np.arange(len(items)) - offsets[:-1].repeat(offsets[1:] - offsets[:-1])
    scaled = scaled_weights(weights, dataset.manifest["weights"]) if dataset.has_weights else None
    return UserHistories(offsets, items.astype(np.int32, copy=False), times if dataset.has_times else None, scaled)
