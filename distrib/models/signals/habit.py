"""The user's own rows of an item, where such items may be listed: whether, how often and how lately."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrib.data.history import History
from distrib.models.signals.history_rows import HistoryRows, place_profiles
from distrib.models.signals.signal import Pairs, PairSignal, Term

# How much each earlier row counts in `habit.last` and in `habit.latest`.
_RATES, _REACH = (0.05, 0.6), 10
# Of `habit.fast` and `habit.slow`, in time scales.
_HALF_LIVES = (8.0, 64.0)


class Habit(PairSignal):
    name = "habit"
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
        self.terms = self.terms if self.history.dataset.has_times else self.terms[:2]
        self.register_buffer("_profiles", place_profiles(_RATES, _REACH), persistent=False)
        rates = -np.log(2) / (self.options.time_scale or 1) / torch.tensor(_HALF_LIVES).unsqueeze(1)
        self.register_buffer("_rates", rates, persistent=False)

    @classmethod
    def applies(cls, history: History) -> bool:
        return history.dataset.lists_own_items

    def pairs(self, rows: HistoryRows) -> list[Pairs]:
        counted = rows.weights.unsqueeze(0)
        if self.history.dataset.has_times:
            # Under split=last the present is the user's latest row.
            now = rows.latest_ages[rows.owners] if self.history.dataset.is_per_user else 0
            by_age = ((rows.ages - now).relu() * self._rates).clamp(min=-30).exp() * rows.weights
            counted = torch.cat([counted, rows.weighted(self._profiles), by_age])
        # A pair's sums gather at its first row.
        sums = torch.zeros_like(counted).scatter_add_(1, rows.firsts.expand_as(counted), counted).log1p()
        had = (rows.firsts == torch.ones_like(rows.firsts).cumsum(0) - 1).float()
        return [Pairs(rows.items, torch.cat([had.unsqueeze(0), sums]).T)]
