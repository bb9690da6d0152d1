"""The user-item graph of a history's liked pairs. Â has 1 / √(degree × degree) for each pair."""

from typing import Any, NamedTuple

import numpy as np

from distrib.data.dataset import Side
from distrib.data.history import History
from distrib.kernels.cpu.graph import normalised_rows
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
        pairs = _liked_pairs(history)
        self.lists: dict[Side, Adjacency] = {"user": _lists_of(pairs), "item": _lists_of(pairs.tocsc())}
        # A warm node has no pair if it took back every like.
        self.scales = {
            side: (np.diff(lists.offsets).clip(1) ** -0.5).astype(np.float32) for side, lists in self.lists.items()
        }

    def rows(self, side: Side, nodes: np.ndarray) -> Sparse:
        """Those nodes' rows of Â. Its columns are the other side's codes."""
        scales = self.scales[side], self.scales[OTHER[side]]
        return Sparse.of(*normalised_rows(*self.lists[side], *scales, nodes.astype(np.int64)))


def _liked_pairs(history: History) -> Any:
    """[users, items] of the warm ones, in CSR."""
    # Importing it is slow, and only this backbone needs it.
    from scipy.sparse import csr_array

    matrices, shape = [], (history.num_users, history.dataset.num_items)
    for index in history.indexes:
        # SciPy would widen the items to the offsets' type, and so copy them.
        offsets = index.user_offsets[: shape[0] + 1].astype(np.int32 if len(index.items) < 2**31 else np.int64)
        matrices.append(csr_array((index.liked, index.items, offsets), shape))
    # The dataset's own index is mapped, so the ranks of a node share it. A sum drops the pairs that are not liked.
    is_whole = len(matrices) == 1 and history.indexes[0].liked.all()
    pairs = matrices[0] if is_whole else sum(matrices, csr_array(shape, dtype=bool))
    return csr_array((pairs.data, pairs.indices, pairs.indptr), (history.num_users, history.num_items))


def _lists_of(matrix: Any) -> Adjacency:
    offsets, neighbours = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False)
    # Mapped arrays are read-only, and a kernel is compiled again for ones that are not.
    offsets.flags.writeable = neighbours.flags.writeable = False
    return Adjacency(offsets, neighbours)
