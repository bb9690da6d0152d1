"""The user-item graph of a history's liked pairs. Â has 1 / √(degree × degree) for each pair."""

from typing import NamedTuple

import numpy as np

from distrib.data.dataset import Side
from distrib.data.history import History
from distrib.kernels.jit import kernel
from distrib.models.backbones.sparse import Sparse

OTHER: dict[Side, Side] = {"user": "item", "item": "user"}


class Lists(NamedTuple):
    """Each node's neighbours on the other side, ascending."""

    offsets: np.ndarray  # int64 [nodes + 1]
    neighbours: np.ndarray  # int32 [pairs]


class Graph:
    """A pair counts once, however many rows and splits have it."""

    def __init__(self, history: History) -> None:
        self.sizes: dict[Side, int] = {"user": history.num_users, "item": history.num_items}
        by_user = _frozen(*_liked_pairs(history))
        self.lists: dict[Side, Lists] = {"user": by_user, "item": _frozen(*_invert(*by_user, history.num_items))}
        # A warm node has no pair if it took back every like.
        self.scales = {
            side: (np.diff(lists.offsets).clip(1) ** -0.5).astype(np.float32) for side, lists in self.lists.items()
        }

    def rows(self, side: Side, nodes: np.ndarray) -> Sparse:
        """Those nodes' rows of Â. Its columns are the other side's codes."""
        scales = self.scales[side], self.scales[OTHER[side]]
        return Sparse.of(*_rows(*self.lists[side], *scales, nodes.astype(np.int64)))


def _liked_pairs(history: History) -> tuple[np.ndarray, np.ndarray]:
    first = history.indexes[0]
    if len(history.indexes) == 1 and first.liked.all():
        # The dataset's own index is mapped, so the ranks of a node share it.
        return first.user_offsets[: history.num_users + 1], first.items
    offsets, items = np.zeros(history.num_users + 1, np.int64), np.empty(0, np.int32)
    for index in history.indexes:
        room = np.empty(len(items) + np.count_nonzero(index.liked), np.int32)
        offsets = _merge(offsets, items, index.user_offsets, index.items, index.liked, room)
        items = room[: offsets[-1]]
    return offsets, items


def _frozen(offsets: np.ndarray, neighbours: np.ndarray) -> Lists:
    """Mapped arrays are read-only, and a kernel is compiled again for ones that are not."""
    offsets.flags.writeable = neighbours.flags.writeable = False
    return Lists(offsets, neighbours)


@kernel
def _merge(
    offsets: np.ndarray,
    items: np.ndarray,
    split_offsets: np.ndarray,
    split_items: np.ndarray,
    liked: np.ndarray,
    merged: np.ndarray,
) -> np.ndarray:
    """Writes the union of the lists so far and a split's liked pairs, and returns its offsets."""
    merged_offsets = np.zeros(len(offsets), np.int64)
    count = 0
    for user in range(len(offsets) - 1):
        old, stop = offsets[user], offsets[user + 1]
        for pair in range(split_offsets[user], split_offsets[user + 1]):
            while old < stop and items[old] < split_items[pair]:
                merged[count] = items[old]
                old, count = old + 1, count + 1
            if liked[pair] and (old == stop or items[old] != split_items[pair]):
                merged[count] = split_items[pair]
                count += 1
        for rest in range(old, stop):
            merged[count] = items[rest]
            count += 1
        merged_offsets[user + 1] = count
    return merged_offsets


@kernel
def _invert(offsets: np.ndarray, items: np.ndarray, num_items: int) -> tuple[np.ndarray, np.ndarray]:
    cursors = np.zeros(num_items + 2, np.int64)
    for item in items:
        cursors[item + 2] += 1
    for item in range(num_items):
        cursors[item + 2] += cursors[item + 1]
    users = np.empty(len(items), np.int32)
    for user in range(len(offsets) - 1):
        for pair in range(offsets[user], offsets[user + 1]):
            users[cursors[items[pair] + 1]] = user
            cursors[items[pair] + 1] += 1
    return cursors[:-1], users


@kernel
def _rows(
    offsets: np.ndarray, neighbours: np.ndarray, scales: np.ndarray, other_scales: np.ndarray, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    starts = np.zeros(len(nodes) + 1, np.int64)
    for row in range(len(nodes)):
        starts[row + 1] = starts[row] + offsets[nodes[row] + 1] - offsets[nodes[row]]
    columns, weights = np.empty(starts[-1], np.int64), np.empty(starts[-1], np.float32)
    for row in range(len(nodes)):
        shift, scale = offsets[nodes[row]] - starts[row], scales[nodes[row]]
        for entry in range(starts[row], starts[row + 1]):
            columns[entry] = neighbours[entry + shift]
            weights[entry] = scale * other_scales[columns[entry]]
    return starts, columns, weights
