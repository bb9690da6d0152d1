"""DICE (Zheng et al. 2021): a click is interest plus conformity, each with its own half of the vector.

With s = s_int + s_con, and m = 1 where the negative is the more popular item:

    L = BPR(s) + α·[m·BPR(s_int) + m·BPR(−s_con) + (1 − m)·BPR(s_con)] + β·[dCor of users + dCor of items] + L2

A negative is clearly more popular than the positive (n_j > n_i + margin) or clearly less (n_j < n_i / 2). α and the
margin decay each epoch. Ranking is by s.

A side with fewer than `pool` items gives way to the other, and if both have, negatives are uniform. dCor is estimated
on the distinct users and positives of some groups, as InvCF's is, and not on the whole batch.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distrib.data.dataset import SIDES
from distrib.data.rows import Rows
from distrib.kernels.distance_correlation import Samples, distance_correlation
from distrib.kernels.index import Index
from distrib.models import dependence, negatives
from distrib.models.batch import Batch, Draw
from distrib.models.losses import bpr
from distrib.models.method import PairwiseMethod, PairwiseOptions
from distrib.models.scoring import ItemTerms, Read
from distrib.models.table import Table
from distrib.options import option

_HALVES = ("interest_", "conformity_")


@dataclass(kw_only=True)
class DICEOptions(PairwiseOptions):
    negatives: int = option("Negatives for each row, drawn by popularity.", 4, minimum=1, maximum=1024)
    alpha: float = option("α, the first epoch's weight of each half's own loss.", 0.1, minimum=0)
    beta: float = option("β, the weight of the distance correlation between the halves.", 0.01, minimum=0)
    margin: float = option("In the first epoch, a more popular negative has over this many more rows.", 40, minimum=0)
    pool: int = option("Negatives come from a side only if it has this many items.", 40, minimum=1)
    decay: float = option("Multiplies α and the margin each epoch.", 0.9, above=0, maximum=1)


class DICE(PairwiseMethod):
    Options = DICEOptions

    def tables(self) -> list[Table]:
        return [table for half in _HALVES for table in self.encoder(half, dim=math.ceil(self.options.dim / 2))]

    def draw(self, rows: Rows) -> Draw:
        drawn = self._negatives(rows)
        more_popular = self.item_counts[drawn] > self.item_counts[rows.items].unsqueeze(2)
        return negatives.per_row(rows, self.history, drawn) | dependence.probe(rows) | {"more_popular": more_popular}

    def loss(self, batch: Batch) -> Tensor:
        options, unseen, more_popular = self.options, batch["unseen"], batch["more_popular"]  # [G, g, K]
        (s_int, l2_int), (s_con, l2_con) = (self.dots_and_penalty(batch, half) for half in _HALVES)
        above, below = unseen * more_popular, unseen * ~more_popular
        halves = bpr(s_int, above) + bpr(-s_con, above) + bpr(s_con, below)
        alpha = options.alpha * options.decay**batch.epoch
        loss = batch.mean(bpr(s_int + s_con, unseen) + alpha * halves + l2_int + l2_con)
        if options.beta and len(batch["probe_weights"]):
            samples = [_distinct_halves(batch, side) for side in SIDES]
            loss = loss + distance_correlation(samples, options.beta * batch["probe_weights"])
        return loss

    def user_vectors(self, read: Read, users: np.ndarray, mode: str) -> Tensor:
        return torch.cat([read(half + "user") for half in _HALVES], dim=1)

    def item_terms(self, read: Read, items: np.ndarray, mode: str) -> ItemTerms:
        return ItemTerms(torch.cat([read(half + "item") for half in _HALVES], dim=1))

    def _negatives(self, rows: Rows) -> Tensor:
        """[G, g, K]. A side with too few items gives way to the other, and two such sides to all items."""
        options, (ascending, ordered_counts) = self.options, self._by_count
        counts = self.item_counts[rows.items].unsqueeze(2)
        # The slack keeps a whole number whole, however a device rounds the power.
        margin = (options.margin * options.decay ** rows.epoch.double() + 1e-9).clamp(max=self.history.num_rows).long()
        commoner = len(ascending) - ordered_counts.search(counts + margin, right=True)
        rarer = ordered_counts.search((counts + 1) // 2)
        coin = rows.uniform_per_row("side", options.negatives) < 0.5
        upward = (coin | (rarer < options.pool)) & (commoner >= options.pool)
        start = upward * (len(ascending) - commoner)
        size = torch.where(upward, commoner, rarer.where(rarer >= options.pool, len(ascending)))
        return ascending[start + (rows.uniform_per_row("negatives", options.negatives) * size).long()]

    @cached_property
    def _by_count(self) -> tuple[Index, Index]:
        """The items from rarest to commonest, and their counts."""
        ascending = self.history.item_counts.argsort(kind="stable")
        return Index(ascending), Index(self.history.item_counts[ascending])


def _distinct_halves(batch: Batch, side: str) -> Samples:
    ids = f"probed_{side}"
    is_repeat = (batch[ids].unsqueeze(2) == batch[ids].unsqueeze(1)).tril(-1).any(2)
    return Samples(batch.pick(_HALVES[0] + side, ids), batch.pick(_HALVES[1] + side, ids), ~is_repeat)
