"""The items that other users had just after the history's latest: within 2 rows, and within 15."""

from typing import Any

from torch import Tensor

from distrib.models.signals.cooccurrence import Counting, Window
from distrib.models.signals.counts import CountedSignal
from distrib.models.signals.history_rows import HistoryRows, place_profiles
from distrib.models.signals.signal import Term

_WINDOWS = (
    Window("follows.next", ((0, 2, 1.0),), width=32, limit=64),
    Window("follows.soon", ((0, 3, 0.45), (0, 15, 0.35)), width=128, limit=128),
)
# How much each earlier row of a history counts, for each of the tables.
_RATES, _REACH = (0.05, 0.6), 10


class Follows(CountedSignal):
    name, needs_times, takes_arrays = "follows", True, True
    terms = Term("follows.next", 0.0, 0.1), Term("follows.soon", 0.1, 0.7)
    _profiles: Tensor

    def __init__(self, method: Any) -> None:
        super().__init__(method)
        self.register_buffer("_profiles", place_profiles(_RATES, _REACH), persistent=False)

    def counting(self) -> Counting:
        return Counting(_WINDOWS, source_power=0.7, target_power=0.3, smoothing=5)

    def row_weights(self, rows: HistoryRows) -> Tensor:
        return rows.weighted(self._profiles)
