"""Negative items. One that the user has is masked, never redrawn."""

import numpy as np

from distrib.data.history import History
from distrib.data.stream import Rows
from distrib.models.batch import Draw, Ids


def shared(rows: Rows, history: History, negatives: np.ndarray) -> Draw:
    """For softmax losses: `negative` [G, N] serves a whole group, and `seen` is [G, g, N]."""
    return {
        "user": Ids("user", rows.users),
        "item": Ids("item", rows.items),
        "negative": Ids("item", negatives),
        "seen": history.seen_shared(rows.users, negatives),
    }


def per_row(rows: Rows, history: History, negatives: np.ndarray) -> Draw:
    """For pairwise losses: `items` [G, g, 1 + K] is the positive and its negatives, and `unseen` is [G, g, K]."""
    return {
        "user": Ids("user", rows.users),
        "items": Ids("item", np.concatenate([rows.items[..., None], negatives], axis=2)),
        "unseen": (~history.seen_own(rows.users, negatives)).astype(np.float32),
    }


def uniform_shared(rows: Rows, history: History, count: int) -> np.ndarray:
    return rows.integers("negatives", history.num_items, count)


def uniform_per_row(rows: Rows, history: History, count: int) -> np.ndarray:
    return rows.integers("negatives", history.num_items, rows.layout.group_size, count)
