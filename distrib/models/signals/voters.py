"""Popularity among users, where `popularity` counts rows. A few busy users can make most of a log's recent rows.

Here a user has one vote for each stretch of time, which their rows in it share.
"""

import numpy as np

from distrib.data.blocks import run_starts
from distrib.data.dataset import NANOSECONDS
from distrib.data.history import History
from distrib.data.user_histories import UserHistories
from distrib.models.signals.popularity import ITEM_PRIOR, centred_log
from distrib.models.signals.signal import ItemSignal, Term
from distrib.models.signals.tallies import Addends, TalliedByUser

# In time scales.
_STRETCH, _HALF_LIVES = 20, np.array([5.0, 64.0])
_FLOORS = 20.0, 5.0  # in rows


class Voters(TalliedByUser, ItemSignal):
    name, needs_times = "popularity.voters", True
    terms = Term("trend.users", 0.1, 0.1, prior_hits=ITEM_PRIOR), Term("trend.users.slow", 0.05, prior_hits=ITEM_PRIOR)

    @classmethod
    def applies(cls, history: History) -> bool:
        return not history.dataset.is_per_user

    def of_items(self) -> np.ndarray:
        votes = zip(self.tallied.T.astype(np.float64), _FLOORS, strict=True)
        return np.stack([centred_log(self.history, own, floor) for own, floor in votes], 1, dtype=np.float32)

    def addends(self, rows: UserHistories, history: History) -> Addends:
        assert rows.times is not None
        owners, times = rows.owners, rows.times.astype(np.float64)
        stretches = np.floor((times - times[rows.offsets[owners]]) / (_STRETCH * NANOSECONDS * self.options.time_scale))
        sizes = np.diff(run_starts(owners, stretches), append=len(stretches))
        shares = rows.weights_or_ones / sizes.repeat(sizes)
        return rows.items, [*self.fading(history.end_time - times) * shares]

    def fading(self, nanoseconds: np.ndarray) -> np.ndarray:
        return np.exp2(nanoseconds / (-NANOSECONDS * self.options.time_scale * _HALF_LIVES[:, None]))
