"""Why an item is in a list: the signal that added most to its score, and the user's item that it would miss most.

An item's own values count from those of a typical sale. From 0, popularity would explain nearly every list.
A user's item is credited with what the score would lose without it, to first order. So it must do more for the listed
item than the rest of the history does: a cosine and a share both give back what the item took up.
"""

from itertools import accumulate

import numpy as np
from torch import Tensor

from distrib.kernels.cpu import listed as kernels
from distrib.kernels.cpu.strongest import read_only
from distrib.kernels.strongest import SparseTable
from distrib.models.scoring import PairTerms, Pick
from distrib.models.signals.blend import Blend
from distrib.models.signals.counts import CountedSignal
from distrib.models.signals.history_rows import HistoryRows
from distrib.models.signals.signal import ItemSignal, Signal, VectorSignal

# A smaller credit could be outweighed by the weights' own change with the history.
_LEAST_CREDIT = 0.02


class Explainer:
    """It works on the host, with the items' `vectors` of `Blend.item_terms`, whose rows are called columns."""

    def __init__(self, blend: Blend, pick: Pick, vectors: np.ndarray, columns: np.ndarray, sales: np.ndarray) -> None:
        self._blend, self._pick, self._vectors, self._columns = blend, pick, vectors, columns
        self.reasons = list(dict.fromkeys(blend.signal_of_term))
        self._reason_of_term = [self.reasons.index(name) for name in blend.signal_of_term]
        self._vector_signals = [signal for signal in blend if isinstance(signal, VectorSignal)]
        spaces = {signal.name: signal.width() for signal in self._vector_signals if not signal.shares}
        self._firsts = dict(zip(spaces, accumulate(spaces.values(), initial=0), strict=False))
        self._of_items = []
        for signal, values in zip((s for s in blend if isinstance(s, ItemSignal)), blend.item_values, strict=True):
            typical = np.average(values[: len(sales)], axis=0, weights=sales + 1e-30)
            self._of_items.append((self._terms(signal), values - typical.astype(np.float32)))

    def explain(self, rows: HistoryRows, terms: list[PairTerms], listed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each user's items [users, k]: the place in `reasons`, and the user's own item or −1.

        `terms` are those of `Blend.user_terms`, on the host.
        """
        blend, (count, k) = self._blend, listed.shape
        weights, columns, bounds = _host(blend.weights_of(rows)), self._columns[listed], np.arange(count + 1) * k
        parts, found = np.zeros((len(self.reasons), count, k), np.float32), np.empty((count, k), np.float32)
        for term, signal in enumerate(self._vector_signals):
            own = _host(signal.user_vectors(self._pick, rows)) * weights[:, term, None], self._vectors
            kernels.run(kernels.dots, count, bounds, columns.ravel(), *own, self._first(signal), found.ravel())
            parts[self._reason_of_term[term]] += found
        for at, values in self._of_items:
            parts[self._reason_of_term[at.start]] += (values.take(listed, 0, mode="clip") @ weights[:, at, None])[
                ..., 0
            ]

        # An item's credit stands at its first row. The kernels take the listed items in fours.
        credits, of_itself = np.zeros((len(rows.items), -(-k // 4) * 4), np.float32), np.zeros_like(found)
        offsets, items, counted = _host(rows.offsets), _host(rows.items), self._counted(rows)
        for (at, pairs), weighted in zip(blend.pairs(rows), terms, strict=True):
            part = terms_at(bounds, listed.ravel(), [weighted], len(self._columns)).reshape(count, k).astype(np.float32)
            parts[self._reason_of_term[at.start]] += part
            if pairs.items.ndim == 1:
                of_itself += part
            elif at.start in counted:
                weight = weights[:, at]
                slopes = -np.expm1(np.divide(-part, weight, out=np.zeros_like(part), where=weight != 0)) * weight
                self._credit_shares(*counted[at.start], offsets, items, listed, slopes, credits)
        self._credit_cosines(rows, weights, columns, credits)
        most, because = np.full((count, k), _LEAST_CREDIT, np.float32), np.full((count, k), -1)
        kernels.run(kernels.most_credited, count, offsets, items, credits, listed, of_itself, most, because)
        return parts.argmax(0), because

    def _counted(self, rows: HistoryRows) -> dict[int, tuple[SparseTable, np.ndarray]]:
        """By term: its table, and each row's share in the sum."""
        found = {}
        for signal in (each for each in self._blend if isinstance(each, CountedSignal)):
            shares = _host(rows.sums_by_pair(signal.row_weights(rows) * signal.by_source[rows.items]))
            for term, (table, _) in enumerate(signal.sparse_tables):
                found[self._terms(signal).start + term] = table, shares[term]
        return found

    def _credit_shares(self, table: SparseTable, shares: np.ndarray, *given: np.ndarray) -> None:
        offsets, items, listed, *rest = given
        (count, k), longest = listed.shape, np.diff(offsets).max()
        layers = [(*map(read_only, own[:4]), own.mask) for own in (layer.ranges(items) for layer in table.layers)]

        def scratch() -> tuple[np.ndarray, ...]:
            places = np.full(len(self._columns) + 1, k, np.uint32)
            return places, np.empty(k + 1, np.int64), np.empty((longest + 1, k + 1), np.float32)

        both = (layers[0], layers[-1]), len(layers)
        kernels.run(kernels.credit_shares, count, offsets, shares, *both, listed, *rest, scratch=scratch)

    def _credit_cosines(self, rows: HistoryRows, weights: np.ndarray, columns: np.ndarray, credits: np.ndarray) -> None:
        """Every signal that reads a table for the history's items is taken to be a cosine with their sum `by_place`."""
        shares, signals = _host(rows.sums_by_pair(rows.by_place[None]))[0], self._vector_signals
        for name in dict.fromkeys(signal.reads[0] for signal in signals if signal.reads):
            firsts = np.array([self._first(signal) if signal.reads[:1] == (name,) else -1 for signal in signals])
            spaces = np.unique(firsts[firsts >= 0])
            by_space = weights[:, : len(signals)] @ (firsts[:, None] == spaces).astype(np.float32)
            table, places = self._pick(name, rows.items)
            table, at = (table, _host(places)) if table.is_cpu else (table[places], np.arange(len(places)))
            shape = credits.shape[1], table.shape[1]
            kernels.run(
                kernels.credit_cosines,
                len(columns),
                *(_host(rows.offsets), shares, _host(table), at, columns, self._vectors, spaces, by_space, credits),
                scratch=lambda shape=shape: (np.empty(shape[1], np.float32), np.zeros(shape, np.float32)),  # type: ignore[misc]
            )

    def _first(self, signal: VectorSignal) -> int:
        return self._firsts[signal.shares or signal.name]

    def _terms(self, signal: Signal) -> slice:
        first = self._blend.terms.index(signal.terms[0])
        return slice(first, first + len(signal.terms))


def terms_at(bounds: np.ndarray, listed: np.ndarray, terms: list[PairTerms], num_items: int) -> np.ndarray:
    """The sums of the terms at user u's items [bounds[u], bounds[u + 1]) of `listed`, which are distinct."""
    found = np.zeros(len(listed))
    for offsets, items, values in terms:
        own = read_only(offsets), read_only(items.astype(np.int32, copy=False)), read_only(values), found
        kernels.run(
            kernels.add_terms, len(bounds) - 1, bounds, listed, *own, scratch=lambda: (np.full(num_items + 1, -1),)
        )
    return found


def _host(values: Tensor) -> np.ndarray:
    return values.contiguous().cpu().numpy()
