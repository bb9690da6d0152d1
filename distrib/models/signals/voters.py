"""Popularity among users, where `popularity` counts rows. A few busy users can make most of a log's recent rows.

Here a user has one vote for each stretch of time, which their rows in it share.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from distrib.data import rows_by_user
from distrib.data.blocks import ranges_of, run_starts
from distrib.data.dataset import NANOSECONDS
from distrib.data.history import History
from distrib.data.sharing import Sharing
from distrib.kernels.strongest import SparseRows
from distrib.models.signals.counts import Addends, Layer, TalliedSignal
from distrib.models.signals.popularity import ITEM_PRIOR, centred_log, has_trends
from distrib.models.signals.signal import Term
from distrib.resources import on_cores

# In time scales.
_STRETCH, _HALF_LIVES = 20, np.array([5.0, 64.0])
_FLOORS = 20.0, 5.0  # in rows


class Voters(TalliedSignal):
    name = "popularity.voters"
    terms = Term("trend.users", 0.1, 0.1, prior_hits=ITEM_PRIOR), Term("trend.users.slow", 0.05, prior_hits=ITEM_PRIOR)

    @classmethod
    def applies(cls, history: History) -> bool:
        return has_trends(history)

    def tally(
        self, history: History, tables: Mapping[str, SparseRows], earlier: Sequence[Layer], ranks: Sharing
    ) -> np.ndarray:
        """What a user added before is taken out again, so a later layer has what a new count would."""
        users = np.flatnonzero(history.indexes[-1].user_counts if earlier else history.user_counts)
        users = users[ranks.span(history.user_counts[users])]
        parts = [users[some] for some in ranges_of(history.user_counts[users])]

        def sums_of(splits: tuple[str, ...]) -> np.ndarray:
            return self.summed(on_cores(partial(self._addends, history, splits), parts), (history.num_items, 2), ranks)

        sums = sums_of(history.splits)
        if earlier:
            sums -= sums_of(history.splits[:-1])
            before = earlier[-1].tallies[self.name]
            fading = self._fading(np.array([history.end_time - float(earlier[-1].end_time)]))
            sums[: len(before)] += before * fading.T
        return sums.clip(min=0)

    def of_items(self) -> np.ndarray:
        votes = zip(self.tallied.T.astype(np.float64), _FLOORS, strict=True)
        return np.stack([centred_log(self.history, own, floor) for own, floor in votes], 1, dtype=np.float32)

    def _addends(self, history: History, splits: tuple[str, ...], users: np.ndarray) -> Addends:
        rows = rows_by_user.liked(history.dataset, splits, users)
        assert rows.times is not None
        owners, times = rows.owners, rows.times.astype(np.float64)
        stretches = np.floor((times - times[rows.offsets[owners]]) / (_STRETCH * NANOSECONDS * self.options.time_scale))
        sizes = np.diff(run_starts(owners, stretches), append=len(stretches))
        shares = rows.weights_or_ones / sizes.repeat(sizes)
        return rows.items, [*self._fading(history.end_time - times) * shares]

    def _fading(self, nanoseconds: np.ndarray) -> np.ndarray:
        return np.exp2(nanoseconds / (-NANOSECONDS * self.options.time_scale * _HALF_LIVES[:, None]))
