"""Co-training disentangled domain adaptation (Chen et al. 2022), as InvCF's comparison has it.

An item's vector splits into content a = f1(e_i) and popularity b = f2(e_i). With p an embedding of its count and
z = f3(a‖p), all three maps linear:

    L = SM(e_u, a) + SM(e_u, z) + λ·[1 − cos(b, p) + Σ_d (a_d·b_d)²]

The last sum is on unit vectors. Ranking is by the cosine of e_u and a.

The original paper's MMD and contrastive terms are left out.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from distrib.data.history import History
from distrib.models.batch import Batch
from distrib.models.losses import dot, inverse_norm, softmax
from distrib.models.method import CosineMethod, CosineOptions
from distrib.models.scoring import ItemTerms, Read
from distrib.models.table import Table
from distrib.options import option


@dataclass(kw_only=True)
class CD2ANOptions(CosineOptions):
    disentangling: float = option("λ, the weight of the terms that part content from popularity.", 0.1, minimum=0)
    dense_rate: float = option("Adagrad's learning rate for the three maps.", 0.003, above=0)


class CD2AN(CosineMethod):
    Options = CD2ANOptions

    def __init__(self, options: CD2ANOptions, history: History) -> None:
        super().__init__(options, history)
        dim = options.dim
        self.content = torch.nn.Linear(dim, dim, bias=False)
        self.popularity = torch.nn.Linear(dim, dim, bias=False)
        self.combined = torch.nn.Linear(2 * dim, dim, bias=False)
        # a and z start as e_i and e_i + p, so that the backbone's geometry reaches the softmax from the first step.
        with torch.no_grad():
            self.content.weight.copy_(torch.eye(dim))
            self.combined.weight.copy_(torch.eye(dim).repeat(1, 2))

    def tables(self) -> list[Table]:
        return [*self.encoder(), self.table("popularity_item", "item", categories=self.history.item_counts)]

    def loss(self, batch: Batch) -> Tensor:
        options, e_u = self.options, batch.pick("user", "user")
        e_i, p_i = batch.vectors("item", "item"), batch.vectors("popularity_item", "item")  # [G, g, D]
        e_j, p_j = batch.vectors("item", "negative"), batch.vectors("popularity_item", "negative")  # [G, N, D]
        a_i, a_j, b_i = self.content(e_i), self.content(e_j), self.popularity(e_i)
        z_i, z_j = self.combined(torch.cat([a_i, p_i], 2)), self.combined(torch.cat([a_j, p_j], 2))
        by_a, by_b, by_p = (inverse_norm(dot(vectors, vectors)) for vectors in (a_i, b_i, p_i))
        products = a_i * b_i
        entanglement = 1 - dot(b_i, p_i) * by_b * by_p + dot(products, products) * (by_a * by_b).square()
        ranking = (softmax(e_u, a_i, a_j) + softmax(e_u, z_i, z_j)).mean(batch, options.temperature)
        return ranking + options.disentangling * batch.mean(entanglement)

    def item_terms(self, read: Read, items: np.ndarray, mode: str) -> ItemTerms:
        return ItemTerms(normalize(self.content(read("item"))))
