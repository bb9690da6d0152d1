"""Counted tables over a walk. They are sparse and never trained, and only ranking reads them.

They have a base, and one layer for all the rows since. So a night writes little, and links the base.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from distrib.data.history import History
from distrib.data.sharing import Sharing
from distrib.kernels.index import Index
from distrib.kernels.strongest import SparseRows, SparseTable
from distrib.models.signals import cooccurrence
from distrib.models.signals.arrays import at_least, library_of
from distrib.models.signals.cooccurrence import Counting
from distrib.models.signals.history_rows import HistoryRows
from distrib.models.signals.signal import Pairs, PairSignal, Signal
from distrib.models.signals.tallies import TalliedSignal, Tally

# A base is cut to its strongest entries and scaled by the counts of its day. Past this growth it is counted anew.
_MOST_GROWTH = 0.15
# A term is log(1 + this × the item's share of the sum).
_SHARE_SCALE = 75


@dataclass(frozen=True)
class Layer:
    name: str  # of its folder in a run
    tables: Mapping[str, SparseRows]
    tallies: Mapping[str, np.ndarray]  # by signal, of this layer and those under it
    num_rows: int  # of the history that it brings the tables up to
    end_time: int
    stored: Any = field(default=None, compare=False)  # where it was read from

    @classmethod
    def of(cls, history: History, tables: Mapping[str, SparseRows], tallies: Mapping[str, np.ndarray]) -> "Layer":
        digest = hashlib.sha256(repr((history.dataset.fingerprint, history.splits)).encode()).hexdigest()
        return cls(digest[:16], tables, tallies, history.num_rows, history.end_time)


@dataclass(frozen=True)
class Counts:
    splits: tuple[str, ...]  # whose rows they hold
    layers: tuple[Layer, ...]


class CountedSignal(PairSignal):
    """Each term sums a table's rows over the history, and keeps the sum's strongest entries."""

    def counting(self) -> Counting:
        """Its tables, in the order of its terms."""
        raise NotImplementedError

    def row_weights(self, rows: HistoryRows) -> Tensor:
        """[terms, rows]: how much each row of a history counts."""
        raise NotImplementedError

    def open(self, counts: Counts) -> None:
        counting, history = self.counting(), self.history
        self.sparse_tables = [
            (SparseTable([layer.tables[window.name] for layer in counts.layers], history.num_items), window.limit)
            for window in counting.windows
        ]
        self.by_source = Index(np.pad(counting.by_source(history), (0, history.dataset.num_items - history.num_items)))

    def pairs(self, rows: HistoryRows) -> list[Pairs]:
        weights, with_own = self.row_weights(rows) * self.by_source[rows.items], self.history.dataset.lists_own_items
        found = []
        for (table, limit), own in zip(self.sparse_tables, weights, strict=True):
            items, sums = table.strongest(rows.offsets, rows.owners, rows.items, own, limit, with_own)
            shares = sums * (_SHARE_SCALE / at_least(sums.sum(1)[:, None], 1e-30))
            found.append(Pairs(items, library_of(shares).log1p(shares)[..., None]))
        return found


def brought_up(counts: Counts | None, signals: Sequence[Signal], history: History, ranks: Sharing) -> Counts:
    """Without earlier counts it gives what a walk from the first split would have, so a run need not store them all."""
    dataset, splits = history.dataset, history.splits
    counted = [signal for signal in signals if isinstance(signal, CountedSignal)]
    tallied = [signal for signal in signals if isinstance(signal, TalliedSignal)]

    def up_to(stop: int) -> History:
        return history if stop == len(splits) else History(dataset, splits[:stop])

    known = len(counts.splits) if counts else 0
    base_rows, anew = counts.layers[0].num_rows if counts else 0, 0
    for stop in range(known + 1, len(splits) + 1):
        num_rows = sum(int(index.user_counts.sum()) for index in history.indexes[:stop])
        if not (dataset.is_walked and num_rows <= base_rows * (1 + _MOST_GROWTH)):
            base_rows, anew = num_rows, stop
    layers = counts.layers if counts else ()
    for stop in range(anew or known + 1, len(splits) + 1):
        reached, tables = up_to(stop), dict[str, SparseRows]()
        with reached.divided(history.sharing):
            for counting in (signal.counting() for signal in counted):
                if stop == anew:
                    tables |= cooccurrence.count_all(counting, reached, ranks)
                else:
                    earlier = layers[1].tables if len(layers) > 1 else {}
                    tables |= cooccurrence.count_last_split(counting, reached, ranks, layers[0].end_time, earlier)
            under, tallies = layers if stop != anew else (), {}
            for each in tallied:
                before = [Tally(layer.tallies[each.name], layer.end_time) for layer in under]
                tallies[each.name] = each.tally(reached, tables, before, ranks).astype(np.float32)
        layers = (*under[:1], Layer.of(reached, tables, tallies))
    counts = Counts(splits, layers)
    for signal in counted:
        signal.open(counts)
    for each in tallied:
        each.tallied = layers[-1].tallies[each.name]
    return counts
