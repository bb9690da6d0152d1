"""The user-item graph of a history's liked pairs. Â has 1 / √(degree × degree) for each pair."""

from typing import NamedTuple

import numpy as np

from distrib.data.dataset import Side
from distrib.data.history import History
from distrib.kernels.cpu.graph import invert, merge, normalised_rows
from distrib.models.backbones.sparse import Sparse

OTHER: dict[Side, Side] = {"user": "item", "item": "user"}


class Adjacency(NamedTuple):
    """Each node's neighbours on the other side, ascending."""

    offsets: np.ndarray  # int64 [nodes + 1]
    neighbours: np.ndarray  # int32 [pairs]


class Graph:
    """A pair counts once, however many rows and splits have it."""

    def __init__(self, history: History) -> None:
        self.sizes: dict[Side, int] = {"user": history.num_users, "item": history.num_items}
        by_user = _frozen(*_liked_pairs(history))
        self.lists: dict[Side, Adjacency] = {"user": by_user, "item": _frozen(*invert(*by_user, history.num_items))}
        # A warm node has no pair if it took back every like.
        self.scales = {
            side: (np.diff(lists.offsets).clip(1) ** -0.5).astype(np.float32) for side, lists in self.lists.items()
        }

    def rows(self, side: Side, nodes: np.ndarray) -> Sparse:
        """Those nodes' rows of Â. Its columns are the other side's codes."""
        scales = self.scales[side], self.scales[OTHER[side]]
        return Sparse.of(*normalised_rows(*self.lists[side], *scales, nodes.astype(np.int64)))


def _liked_pairs(history: History) -> tuple[np.ndarray, np.ndarray]:
    first = history.indexes[0]
    if len(history.indexes) == 1 and first.liked.all():
        # The dataset's own index is mapped, so the ranks of a node share it.
        return first.user_offsets[: history.num_users + 1], first.items
    offsets, items = np.zeros(history.num_users + 1, np.int64), np.empty(0, np.int32)
    for index in history.indexes:
        room = np.empty(len(items) + np.count_nonzero(index.liked), np.int32)
        offsets = merge(offsets, items, index.user_offsets, index.items, index.liked, room)
        items = room[: offsets[-1]]
    return offsets, items


def _frozen(offsets: np.ndarray, neighbours: np.ndarray) -> Adjacency:
    """Mapped arrays are read-only, and a kernel is compiled again for ones that are not."""
    offsets.flags.writeable = neighbours.flags.writeable = False
    return Adjacency(offsets, neighbours)
