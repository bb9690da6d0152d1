"""Model-agnostic counterfactual reasoning (Wei et al. 2021): what an item would score with no match is taken off.

    y_i = w_I·e_i,   y_u = w_U·e_u,   ŷ = s_ui·σ(y_i)·σ(y_u)
    L = BCE(ŷ) + α·BCE(y_i) + β·BCE(y_u) + L2

Ranking is by (s_ui − c)·σ(y_i)·σ(y_u).

The published c of 30 to 40 belongs to code that broadcasts ŷ to a batch × batch matrix. c moves the ranking away from
popular items only if σ(y_i) follows popularity. On Yahoo!R3's training split (one seed, 15 epochs) their Spearman
correlation was −0.49 at the paper's α of 0.001, 0.17 at 0.1, and 1.00 at 1.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from distrib.data.history import History
from distrib.models.batch import Batch
from distrib.models.method import PairwiseMethod, PairwiseOptions
from distrib.models.scoring import ItemTerms, Read
from distrib.options import option


@dataclass(kw_only=True)
class MACROptions(PairwiseOptions):
    alpha: float = option("α, the weight of the item branch's own loss.", 0.001, minimum=0)
    beta: float = option("β, the weight of the user branch's own loss.", 0.001, minimum=0)
    c: float = option("The reference score that ranking takes off; 0 ranks by ŷ.", 1.0, minimum=0)
    dense_rate: float = option("Adagrad's learning rate for w_I and w_U.", 0.02, above=0)


class MACR(PairwiseMethod):
    Options = MACROptions

    def __init__(self, options: MACROptions, history: History) -> None:
        super().__init__(options, history)
        self.item_branch = torch.nn.Linear(options.dim, 1, bias=False)
        self.user_branch = torch.nn.Linear(options.dim, 1, bias=False)

    def loss(self, batch: Batch) -> Tensor:
        dots, penalty = self.dots_and_penalty(batch)  # [G, g, 1 + K]
        y_i = batch.map(self.item_branch, "items", "item").squeeze(-1)
        y_u = batch.map(self.user_branch, "user", "user").expand_as(dots)

        def bce(logits: Tensor) -> Tensor:
            return softplus(-logits[..., 0]) + (softplus(logits[..., 1:]) * batch["unseen"]).mean(-1)

        branches = self.options.alpha * bce(y_i) + self.options.beta * bce(y_u)
        return batch.mean(bce(dots * y_i.sigmoid() * y_u.sigmoid()) + branches + penalty)

    # s − c is the dot product of e_u‖1 and e_i‖−c.
    def user_vectors(self, read: Read, users: np.ndarray, mode: str) -> Tensor:
        vectors = read("user")
        return pad(vectors, (0, 1), value=1.0) * self.user_branch(vectors).sigmoid()

    def item_terms(self, read: Read, items: np.ndarray, mode: str) -> ItemTerms:
        vectors = read("item")
        return ItemTerms(pad(vectors, (0, 1), value=-self.options.c) * self.item_branch(vectors).sigmoid())
