"""Which of the user's own items are of a sort that is had again: milk is, and a kettle is not.

`habit.rebought` is the log of the item's rows for each of its users. `habit.popular` is `habit` times the log of the
item's users, as one row of a rare item says more than one of an item that everybody has.
"""

from functools import cached_property

import numpy as np

from distrib.data.history import History
from distrib.data.user_histories import UserHistories
from distrib.kernels.index import Index
from distrib.models.signals.arrays import floats, library_of
from distrib.models.signals.history_rows import HistoryRows
from distrib.models.signals.signal import Pairs, PairSignal, Term
from distrib.models.signals.tallies import Addends, TalliedByUser

# An item starts from this many users, who had it as often as the log's do.
_PRIOR_USERS = 2


class Rebought(TalliedByUser, PairSignal):
    name, takes_arrays = "habit.items", True
    terms = Term("habit.rebought", 0.5, 0.5, 0.5), Term("habit.popular", -0.15, -0.1, -0.15)

    @classmethod
    def applies(cls, history: History) -> bool:
        return history.dataset.repeats

    def addends(self, rows: UserHistories, history: History) -> Addends:
        is_first = np.zeros(len(rows.items))
        is_first[np.unique(rows.owners << 32 | rows.items, return_index=True)[1]] = 1
        return rows.items, [np.ones_like(is_first), is_first]

    def pairs(self, rows: HistoryRows) -> list[Pairs]:
        xp, had = library_of(rows.items), floats(rows.firsts == rows.numbers)[None]
        own = xp.concatenate([had, xp.log1p(rows.sums_by_pair(rows.weights[None]))]).T
        return [Pairs(rows.items, own * self._by_item[rows.items])]

    @cached_property
    def _by_item(self) -> Index:
        rows, users = self.tallied.T
        rates = (rows + _PRIOR_USERS * rows.sum() / users.sum()) / (users + _PRIOR_USERS)
        logs, values = np.log([rates, users + 1]).T, np.zeros((self.history.dataset.num_items, 2), np.float32)
        values[: len(logs)] = logs - np.average(logs, 0, users)
        return Index(values)
