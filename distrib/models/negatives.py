"""Negative items. One that the user has is masked, never redrawn."""

import torch
from torch import Tensor

from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.models.batch import Draw, Ids


def shared(rows: Rows, history: History, negatives: Tensor) -> Draw:
    """For softmax losses: `negative` [G, N] serves a whole group, and `seen` is [G, g, N]."""
    return {
        "user": Ids("user", rows.users),
        "item": Ids("item", rows.items),
        "negative": Ids("item", negatives),
        "seen": history.pairs.shared(rows.users, negatives),
    }


def per_row(rows: Rows, history: History, negatives: Tensor) -> Draw:
    """For pairwise losses: `items` [G, g, 1 + K] is the positive and its negatives, and `unseen` is [G, g, K]."""
    return {
        "user": Ids("user", rows.users),
        "items": Ids("item", torch.cat([rows.items.unsqueeze(2), negatives], dim=2)),
        "unseen": (~history.pairs.own(rows.users, negatives)).float(),
    }


def uniform_shared(rows: Rows, history: History, count: int) -> Tensor:
    return _uniform(rows.uniform("negatives", count), history)


def uniform_per_row(rows: Rows, history: History, count: int) -> Tensor:
    return _uniform(rows.uniform_per_row("negatives", count), history)


def _uniform(draws: Tensor, history: History) -> Tensor:
    slots = history.item_slots
    return (draws * history.num_items).long() if slots is None else slots[(draws * len(slots)).long()].long()


def codes(draw: Draw, name: str) -> Tensor:
    """Those of the drawn ids with that name."""
    ids = draw[name]
    assert isinstance(ids, Ids)
    return ids.codes
