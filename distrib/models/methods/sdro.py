"""Streaming distributionally robust optimisation (Wen et al. 2022): weight moves to the users who are served worst.

Users fall in three cohorts g by the share of their items that are among the most popular fifth. With L_g a cohort's
mean SM over the whole batch, each step does

    L̃_g ← (1 − a)·L̃_g + a·L_g   for the cohorts present
    ω ← softmax(log ω + η·L̃)
    L = Σ ω_g·L_g               with no gradient through ω
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.kernels.index import Index
from distrib.models.batch import Batch, Draw
from distrib.models.losses import softmax
from distrib.models.method import CosineMethod, CosineOptions
from distrib.options import option

_COHORT_BOUNDS = (0.6, 0.8)
_NUM_COHORTS = len(_COHORT_BOUNDS) + 1
_USERS_AT_ONCE = 16384


@dataclass(kw_only=True)
class SDROOptions(CosineOptions):
    step_size: float = option("η, how fast weight moves to the cohort with the highest loss.", 0.001, minimum=0)
    smoothing: float = option("a, a step's share in a cohort's running loss.", 0.01, above=0, maximum=1)


class SDRO(CosineMethod):
    Options = SDROOptions
    running_losses: Tensor
    log_weights: Tensor

    def __init__(self, options: SDROOptions, history: History) -> None:
        super().__init__(options, history)
        self.register_buffer("running_losses", torch.zeros(_NUM_COHORTS))
        self.register_buffer("log_weights", torch.full((_NUM_COHORTS,), -math.log(_NUM_COHORTS)))

    def draw(self, rows: Rows) -> Draw:
        return super().draw(rows) | {"in_cohort": self._in_cohort[rows.users]}

    def loss(self, batch: Batch) -> Tensor:
        options = self.options
        loss = softmax(batch.pick("user", "user"), batch.pick("item", "item"), batch.pick("item", "negative"))
        weights = batch.weights.unsqueeze(2) * batch["in_cohort"]  # [G, g, 3]
        own_sums = (weights * loss.of_rows(batch, options.temperature).unsqueeze(2)).sum((0, 1))
        sums, masses = batch.total(torch.stack([own_sums, weights.sum((0, 1))]))
        present = masses > 0
        divisors = masses.where(present, 1)
        self.running_losses.add_(options.smoothing * present * (sums / divisors - self.running_losses))
        self.log_weights.copy_((self.log_weights + options.step_size * self.running_losses).log_softmax(0))
        # The masses add up to 1, or to less on an epoch's last batch, which every method weighs by its rows.
        shares = self.log_weights.exp() / divisors * masses.sum()
        return loss.mean(batch, options.temperature, weights=(weights * shares).sum(2))

    @cached_property
    def _in_cohort(self) -> Index:
        """[users, 3]"""
        history = self.history
        is_popular = np.zeros(history.dataset.num_items, bool)
        is_popular[np.argsort(-history.item_counts, kind="stable")[: math.ceil(history.num_items / 5)]] = True
        cohorts = np.empty(history.num_users, np.int8)
        for users in np.array_split(np.arange(history.num_users), math.ceil(history.num_users / _USERS_AT_ONCE)):
            liked, popular = np.zeros((2, len(users)))
            for index in history.indexes:
                owners, pairs = index.pairs_of(users)
                liked += np.bincount(owners, index.liked[pairs], len(users))
                popular += np.bincount(owners, index.liked[pairs] & is_popular[index.items[pairs]], len(users))
            cohorts[users] = np.digitize(popular / np.maximum(liked, 1), _COHORT_BOUNDS)
        return Index(cohorts[:, None] == np.arange(_NUM_COHORTS))
