"""The user's own rows of an item, where such items may be listed: whether, how often and how lately."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrib.data.history import History
from distrib.models.signals.arrays import at_least, library_of, like
from distrib.models.signals.history_rows import HistoryRows, place_profiles
from distrib.models.signals.signal import Pairs, PairSignal, Term

# How much each earlier row counts in `habit.last` and in `habit.latest`.
_RATES, _REACH = (0.05, 0.6), 10
# Of `habit.fast` and `habit.slow`, in time scales.
_HALF_LIVES = (8.0, 64.0)


class Habit(PairSignal):
    name, takes_arrays = "habit", True
    terms: tuple[Term, ...] = (
        Term("had", 0.7, 0.0, 0.7),
        Term("habit", 1.3, 1.0, 1.2),
        Term("habit.last"),
        Term("habit.latest"),
        Term("habit.fast"),
        Term("habit.slow"),
    )
    _profiles: Tensor
    _rates: Tensor

    def __init__(self, method: Any) -> None:
        super().__init__(method)
        self.terms = self.terms if self.time_scale else self.terms[:2]
        self.register_buffer("_profiles", place_profiles(_RATES, _REACH), persistent=False)
        rates = -np.log(2) / (self.time_scale or 1) / torch.tensor(_HALF_LIVES).unsqueeze(1)
        self.register_buffer("_rates", rates, persistent=False)

    @classmethod
    def applies(cls, history: History) -> bool:
        return history.dataset.lists_own_items

    def pairs(self, rows: HistoryRows) -> list[Pairs]:
        xp, counted = library_of(rows.items), rows.weights[None]
        if self.time_scale:
            # Under split=last the present is the user's latest row.
            now = rows.latest_ages[rows.owners] if self.history.dataset.is_per_user else 0
            by_age = xp.exp(at_least(at_least(rows.ages - now, 0) * like(counted, self._rates), -30)) * rows.weights
            counted = xp.concatenate([counted, rows.weighted(self._profiles), by_age])
        had = (rows.firsts == rows.numbers)[None] * 1.0
        return [Pairs(rows.items, xp.concatenate([had, xp.log1p(rows.sums_by_pair(counted))]).T)]
