"""Sampling and regularisation (Boratto et al. 2021): an item's lead over a negative should not follow its count.

Half of the negatives are less popular than the positive and half are more. With ρ the Pearson correlation between n_i
and s_ui − s_uj over the whole batch:

    L = (1 − λ)·BPR(s_ui, s_uj) + λ·ρ² + L2

The version in InvCF's code correlates with σ(s_ui − s_uj), and scales L2 by 1 − λ.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from distrib.data.rows import Rows
from distrib.kernels.index import Index
from distrib.models import negatives
from distrib.models.batch import Batch, Draw
from distrib.models.losses import bpr
from distrib.models.method import PairwiseMethod, PairwiseOptions
from distrib.options import option

# Added to the variances, so that ρ is 0 where the counts or the leads are all equal.
_TINY_COUNT_VARIANCE, _TINY_LEAD_VARIANCE = 1e-9, 1e-18


@dataclass(kw_only=True)
class SamRegOptions(PairwiseOptions):
    correlation_weight: float = option("λ, the share of the loss that is ρ².", 0.05, minimum=0, maximum=1)


class SamReg(PairwiseMethod):
    Options = SamRegOptions

    def draw(self, rows: Rows) -> Draw:
        ascending, num_rarer, num_commoner = self._by_count
        count, device = self.options.negatives, rows.items.device
        rarer, commoner = num_rarer[rows.items].unsqueeze(2), num_commoner[rows.items].unsqueeze(2)
        # Rows and columns alternate between the sides. An empty side gives way to the other, and two to all items.
        turns = torch.arange(rows.layout.group_size, device=device).unsqueeze(1) + torch.arange(count, device=device)
        upward = ((turns % 2 == 1) | (rarer == 0)) & (commoner > 0)
        start = upward * (len(ascending) - commoner)
        size = torch.where(upward, commoner, rarer.where(rarer > 0, len(ascending)))
        drawn = ascending[start + (rows.uniform_per_row("negatives", count) * size).long()]
        return negatives.per_row(rows, self.history, drawn) | {"count": self.item_counts[rows.items]}

    def loss(self, batch: Batch) -> Tensor:
        dots, penalty = self.dots_and_penalty(batch)  # [G, g, 1 + K]
        weight = self.options.correlation_weight
        ranking = batch.mean((1 - weight) * bpr(dots, batch["unseen"]) + penalty)
        return ranking + weight * _squared_correlation(batch, dots[..., :1] - dots[..., 1:])

    @cached_property
    def _by_count(self) -> tuple[Index, Index, Index]:
        """The items from rarest to commonest, and for each item how many are rarer and how many commoner."""
        counts = self.history.item_counts
        ascending = counts.argsort(kind="stable")
        ordered = counts[ascending]
        rarer, commoner = ordered.searchsorted(counts), len(counts) - ordered.searchsorted(counts, "right")
        return Index(ascending), Index(rarer), Index(commoner)


def _squared_correlation(batch: Batch, leads: Tensor) -> Tensor:
    """This rank's part of ρ² between the counts and the leads [G, g, K] over unseen negatives."""
    x, y = batch["count"].unsqueeze(2).double(), leads.double()
    w = (batch.weights.unsqueeze(2) * batch["unseen"]).double()
    wx, wy = w * x, w * y
    own = torch.stack([each.sum() for each in (batch.weights.double(), w, wx, wy, wx * x, wy * y, wx * y)])
    # The whole batch's sums, with the gradient of this rank's part of them.
    sums = batch.total(own) + (own - own.detach())
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = sums[2:] / sums[1].detach().clamp(min=1e-30)
    variance_x = (mean_xx - mean_x**2).clamp(min=0) + _TINY_COUNT_VARIANCE
    variance_y = (mean_yy - mean_y**2).clamp(min=0) + _TINY_LEAD_VARIANCE
    squared = (mean_xy - mean_x * mean_y) ** 2 / (variance_x * variance_y)
    # The gradient is that of the whole batch's term; the value is this rank's rows' share of it.
    return (squared * sums[0] - squared.detach() * (sums[0] - own[0])).to(leads.dtype)
