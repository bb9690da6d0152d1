"""Sums by item that take a pass over the rows or over a counted table, and so are kept with the counts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from distrib.data.blocks import ranges_of
from distrib.data.history import History
from distrib.data.rows_by_user import liked
from distrib.data.sharing import Sharing
from distrib.data.user_histories import UserHistories
from distrib.kernels.strongest import SparseRows
from distrib.models.signals.signal import Signal
from distrib.resources import on_cores

# Items, and what they add to each of the two sums.
Addends = tuple[np.ndarray, Sequence[np.ndarray]]


class Tally(NamedTuple):
    sums: np.ndarray  # [warm items, 2]
    end_time: int


class TalliedSignal(Signal):
    tallied: np.ndarray  # the latest sums

    def tally(
        self, history: History, tables: Mapping[str, SparseRows], earlier: Sequence[Tally], ranks: Sharing
    ) -> np.ndarray:
        """The sums, given a new layer's tables. Any `earlier` ones, by layer, lack only the last split."""
        raise NotImplementedError

    def summed(self, parts: Iterable[Addends], num_items: int, ranks: Sharing) -> np.ndarray:
        """Of all ranks' parts."""
        sums = np.zeros((2, num_items))
        for items, columns in parts:
            for own, column in zip(sums, columns, strict=True):
                np.add.at(own, items, column.astype(np.float64, copy=False))
        return ranks.sum(sums).T


class TalliedByUser(TalliedSignal):
    """What a user added before is taken out when they come back, so a later layer has what a new count would."""

    def addends(self, rows: UserHistories, history: History) -> Addends:
        raise NotImplementedError

    def fading(self, nanoseconds: np.ndarray) -> np.ndarray:
        """[2, n]: what is left of each sum after those times."""
        return np.ones((2, len(nanoseconds)))

    def tally(
        self, history: History, tables: Mapping[str, SparseRows], earlier: Sequence[Tally], ranks: Sharing
    ) -> np.ndarray:
        # A row that is not liked may take a like back.
        has_rows = np.diff(history.indexes[-1].user_offsets)[: history.num_users] if earlier else history.user_counts
        users = np.flatnonzero(has_rows)
        users = users[ranks.span(history.user_counts[users])]
        parts = [users[some] for some in ranges_of(history.user_counts[users])]

        def sums_of(splits: tuple[str, ...]) -> np.ndarray:
            added = on_cores(lambda some: self.addends(liked(history.dataset, splits, some), history), parts)
            return self.summed(added, history.num_items, ranks)

        sums = sums_of(history.splits)
        if earlier:
            before, passed = earlier[-1].sums, history.end_time - float(earlier[-1].end_time)
            sums -= sums_of(history.splits[:-1])
            sums[: len(before)] += before * self.fading(np.array([passed])).T
        return sums.clip(min=0)
