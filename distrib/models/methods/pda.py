"""Popularity-bias deconfounding and adjusting (Zhang et al. 2021): popularity explains part of each click.

The training period is cut into equal stages, the last being T. m_i^t is an item's count in stage t over the stage's
largest, and g = elu + 1.

    ŷ(u, i, t) = g(s_ui) · (m_i^t)^γ
    L = BPR(ŷ(u, i, t), ŷ(u, j, t)) + L2

The mode `pda` ranks by g(s)·m̃^γ, with the forecast m̃ = max(0, m^T + a·(m^T − m^(T−1))), and `pd` by g(s) alone.

The defaults of γ and a are those that TIDE's authors used for PDA on Ciao. For PD they trained with γ = 0.02.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import elu

from distrib.data.rows import Rows
from distrib.kernels.index import Index
from distrib.models import negatives
from distrib.models.batch import Batch, Draw
from distrib.models.losses import bpr
from distrib.models.method import PairwiseMethod, PairwiseOptions
from distrib.models.scoring import ItemTerms, Link, Read
from distrib.options import option

_CLICKS_AT_ONCE = 1 << 20


@dataclass(kw_only=True)
class PDAOptions(PairwiseOptions):
    gamma: float = option("γ, the power of popularity in the score.", 0.14, minimum=0, maximum=10)
    trend: float = option("a, how far the forecast carries on the last stage's change.", 0.2, minimum=0)
    stages: int = option("Equal stages of the training period.", 9, minimum=2, maximum=100)


class PDA(PairwiseMethod):
    Options = PDAOptions
    modes = ("pda", "pd")
    needs_times = True

    def draw(self, rows: Rows) -> Draw:
        drawn = super().draw(rows)
        assert rows.times is not None
        bounds, pulls = self._pulls
        stages = bounds.search(rows.times, right=True).unsqueeze(2)
        return drawn | {"pull": pulls[stages * self.history.num_items + negatives.codes(drawn, "items")]}

    def loss(self, batch: Batch) -> Tensor:
        dots, penalty = self.dots_and_penalty(batch)  # [G, g, 1 + K]
        return batch.mean(bpr((elu(dots) + 1) * batch["pull"], batch["unseen"]) + penalty)

    def link(self, mode: str) -> Link:
        return "elu_plus_one"

    def item_terms(self, read: Read, items: np.ndarray, mode: str) -> ItemTerms:
        return ItemTerms(read("item"), scale=self._forecast(items) ** self.options.gamma if mode == "pda" else None)

    def user_free_scores(self, read: Read, items: np.ndarray, mode: str) -> Tensor | None:
        # Before the power, which keeps the order but would tie every item at γ = 0.
        return self._forecast(items) if mode == "pda" else None

    def _forecast(self, items: np.ndarray) -> Tensor:
        previous, last = torch.from_numpy(self._popularity[-2:, items]).double()
        return (last + self.options.trend * (last - previous)).clamp(min=0)

    @cached_property
    def _bounds(self) -> np.ndarray:
        """When each stage but the first starts."""
        # In Python's integers, as the span times the stages can pass 64 bits.
        start, stages = self.history.start_time, self.options.stages
        span = self.history.end_time - start
        return np.array([start - (-span * stage // stages) for stage in range(1, stages)])

    @cached_property
    def _pulls(self) -> tuple[Index, Index]:
        """The bounds, and m^γ by stage and item."""
        return Index(self._bounds), Index((self._popularity**self.options.gamma).ravel())

    @cached_property
    def _popularity(self) -> np.ndarray:
        """m [stages, items]"""
        counts = np.zeros((self.options.stages, self.history.num_items))
        for index in self.history.indexes:
            assert index.times is not None
            for start in range(0, len(index.times), _CLICKS_AT_ONCE):
                clicks = slice(start, start + _CLICKS_AT_ONCE)
                times, weights = index.times[clicks], 1 if index.time_weights is None else index.time_weights[clicks]
                items = index.item_offsets.searchsorted(np.arange(start, start + len(times)), "right") - 1
                np.add.at(counts, (self._bounds.searchsorted(times, "right"), items), weights)
        return np.divide(counts, np.maximum(counts.max(1, keepdims=True), 1e-30), dtype=np.float32)
