"""Causal embeddings (Bonner and Vasile 2018): an item has a vector e_i for logged rows and e'_i for uniform exposure.

With no uniformly exposed log at hand, a row counts as one with probability share · mean(n) / n_i.

    L = BPR(s_ui, s_uj) + L2 + λ·|e − e'|²

s and L2 use e' on those rows and e on the rest; the last term is a mean over the row's items. Ranking uses e.

The backbone propagates only e. This is the BPR form of InvCF's comparison, whose code instead normalises each column
over the batch and takes one norm of the whole difference.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from distrib.data.rows import Rows
from distrib.models.batch import Batch, Draw
from distrib.models.losses import bpr
from distrib.models.method import PairwiseMethod, PairwiseOptions
from distrib.models.table import Table
from distrib.options import option


@dataclass(kw_only=True)
class CausEOptions(PairwiseOptions):
    gap_weight: float = option("λ, the weight of the squared distance between an item's two vectors.", 0.05, minimum=0)
    uniform_share: float = option("About this share of the rows count as uniformly exposed.", 0.1, above=0, maximum=1)


class CausE(PairwiseMethod):
    Options = CausEOptions

    def tables(self) -> list[Table]:
        return [*self.encoder(), self.table("uniform_item", "item")]

    def draw(self, rows: Rows) -> Draw:
        history = self.history
        chance = (
            self.options.uniform_share * history.num_rows / history.num_items / self.item_counts[rows.items].double()
        )
        return super().draw(rows) | {"is_uniform": rows.uniform_per_row("exposure", 1).squeeze(2) < chance}

    def loss(self, batch: Batch) -> Tensor:
        logged = batch.dots("user", "user", "item", "items")
        uniform = batch.dots("user", "user", "uniform_item", "items")
        is_uniform = batch["is_uniform"].unsqueeze(2)
        dots, squares = (torch.where(is_uniform, *pair) for pair in zip(uniform, logged, strict=True))  # [G, g, 1 + K]
        gaps = batch.map(_squared_distance, "items", "item", "uniform_item").squeeze(-1)
        penalty = self.options.l2 * squares + self.options.gap_weight * gaps
        return batch.mean(bpr(dots, batch["unseen"]) + penalty.mean(-1))


def _squared_distance(left: Tensor, right: Tensor) -> Tensor:
    return (left - right).square().sum(-1, keepdim=True)
