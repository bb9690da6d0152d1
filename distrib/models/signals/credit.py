"""Why an item is in a list: the signal that added most to its score, and the user's item that it would miss most.

An item's own values count from those of a typical sale. From 0, popularity would explain nearly every list.
A user's item is credited with what the score would lose without it, to first order. So it must do more for the listed
item than the rest of the history does: a cosine and a share both give back what the item took up.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from distrib.kernels.cpu.entries import add_entries
from distrib.kernels.cpu.pair_dots import dots_at
from distrib.kernels.strongest import SparseTable
from distrib.models.scoring import Pick, ReadAt
from distrib.models.signals.blend import Blend
from distrib.models.signals.counts import CountedSignal
from distrib.models.signals.habit import Habit
from distrib.models.signals.history_rows import HistoryRows
from distrib.models.signals.signal import ItemSignal, Signal, VectorSignal

# A smaller credit could be outweighed by the weights' own change with the history.
_LEAST_CREDIT = 0.02


def typical_values(blend: Blend, sales: np.ndarray) -> Tensor:
    """[terms]: the mean of the items' own values, over each warm item's `sales`."""
    typical = torch.zeros(len(blend.terms))
    for signal in blend:
        if isinstance(signal, ItemSignal):
            means = np.average(signal.of_items()[: len(sales)], axis=0, weights=sales + 1e-30)
            typical[_terms_of(blend, [signal])] = torch.tensor(means).float()
    return typical


def explain(
    blend: Blend, typical: Tensor, read_at: ReadAt, pick: Pick, rows: HistoryRows, listed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each user's items [users, k]: the signal's place in `blend.signal_of_term`, and the user's item or −1."""
    values, weights = blend.values(read_at, pick, rows, listed).cpu(), blend.weights_of(rows).cpu()
    parts = (values - typical) * weights.unsqueeze(1)
    own = _OwnItems(rows, listed)
    credits = torch.zeros(len(own.items), listed.shape[1])
    for signal in blend:
        terms = _terms_of(blend, [signal])
        if isinstance(signal, VectorSignal) and signal.reads and not signal.shares:
            # Those that share its vectors are taken to be the same cosine.
            alike = _terms_of(
                blend, [each for each in blend if signal.name in (each.name, getattr(each, "shares", None))]
            )
            vectors, at = pick(signal.reads[0], own.items.to(rows.items.device))
            vectors = vectors.index_select(0, at).cpu()
            credits += own.of_cosine(
                vectors, own.dots(vectors, signal, read_at), rows.by_place, weights[:, alike].sum(1)
            )
        elif isinstance(signal, CountedSignal):
            by_row = signal.row_weights(rows) * signal.by_source[rows.items]
            for term, (table, _), row_weights in zip(terms, signal.sparse_tables, by_row, strict=True):
                slopes = -(-values[..., term]).expm1() * weights[:, term, None]
                credits += own.of_share(table, row_weights, slopes)
        elif isinstance(signal, Habit):
            credits += parts[..., terms].sum(2)[own.owners] * (
                own.items[:, None] == torch.from_numpy(listed)[own.owners]
            )
    most = torch.full(listed.shape, _LEAST_CREDIT)
    most.scatter_reduce_(0, own.owners[:, None].expand_as(credits), credits, "amax")
    winners, places = (credits == most[own.owners]).numpy().nonzero()
    because = np.full(listed.shape, -1)
    because[own.owners.numpy()[winners], places] = own.items.numpy()[winners]
    # Each term stands for the sum of its signal's.
    same = torch.tensor([[one == other for one in blend.signal_of_term] for other in blend.signal_of_term])
    return (parts @ same.float()).argmax(2).numpy(), because


def _terms_of(blend: Blend, signals: Sequence[Signal]) -> list[int]:
    return [blend.terms.index(term) for signal in signals for term in signal.terms]


class _OwnItems:
    """Each user's distinct items, on the host. Credits are [own items, k]."""

    def __init__(self, rows: HistoryRows, listed: np.ndarray) -> None:
        firsts, self._item_of_row = rows.firsts.cpu().unique(return_inverse=True)
        self.owners, self.items, self._listed = rows.owners.cpu()[firsts], rows.items.cpu()[firsts], listed
        self._offsets = torch.searchsorted(self.owners, torch.arange(len(listed) + 1))
        # A user's only item has no others to be compared with.
        self._has_others = self._offsets.diff()[self.owners] > 1

    def dots(self, vectors: Tensor, signal: VectorSignal, read_at: ReadAt) -> Tensor:
        distinct, places = np.unique(self._listed.clip(min=0), return_inverse=True)
        listed = signal.item_vectors(lambda table: read_at(table, distinct), distinct).cpu()
        return dots_at(vectors, torch.arange(len(vectors)), listed, torch.from_numpy(places)[self.owners])[0]

    def _entries(self, table: SparseTable, is_read: np.ndarray) -> Tensor:
        """[own items, k + 1]: each one's row of the table at the listed items, and then the sum of the rest of it."""
        count, offsets = self._listed.shape[1], self._offsets.numpy()
        found = np.zeros((len(self.items), count + 1), np.float32)
        places = np.full(max(table.num_ids, self._listed.max() + 1) + 1, count, np.int32)
        for layer in table.layers:
            ids, values, starts, stops, mask = layer.ranges(self.items.numpy())
            add_entries(ids, values, starts, stops * is_read, mask, offsets, self._listed, places, found)
        return torch.from_numpy(found)

    def of_cosine(self, vectors: Tensor, dots: Tensor, row_weights: Tensor, weights: Tensor) -> Tensor:
        shares = self._by_item(row_weights)
        vectors, dots = vectors * shares, dots * shares
        sums = self._of_owner(vectors)
        squares = sums.square().sum(1, keepdim=True).clamp(min=1e-30)
        taken = (vectors * sums).sum(1, keepdim=True) / squares * self._has_others[:, None]
        return (dots - taken * self._of_owner(dots)) * (weights[self.owners, None] * squares.rsqrt())

    def of_share(self, table: SparseTable, row_weights: Tensor, slopes: Tensor) -> Tensor:
        """`slopes` [users, k] are those of the score by the log of each listed item's share."""
        shares = self._by_item(row_weights)
        entries = self._entries(table, shares.numpy()[:, 0] > 0).mul_(shares)
        entries[:, -1] = entries.sum(1)
        given = entries / self._of_owner(entries).clamp(min=1e-30)
        taken = given[:, -1:] * self._has_others[:, None]
        return (given[:, :-1] - taken) / (1 - taken).clamp(min=0.05) * slopes[self.owners]

    def _by_item(self, row_weights: Tensor) -> Tensor:
        return torch.zeros(len(self.items)).index_add_(0, self._item_of_row, row_weights.cpu())[:, None]

    def _of_owner(self, values: Tensor) -> Tensor:
        """The sum over the items of each one's user."""
        sums = embedding_bag(torch.arange(len(values)), values, self._offsets[:-1], mode="sum")
        return sums.index_select(0, self.owners)
