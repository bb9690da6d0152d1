"""Bias-aware contrastive loss (Zhang et al. 2022): a pair that popularity does not explain must win by a wider angle.

p_u and p_i embed the counts. They train with their own SM for the first epochs and are then frozen. With θ the angle
between e_u and e_i:

    M = 1 − σ(p_u·p_i)   with no gradient
    L = SM(e_u, e_i) with cos(θ + M) for the positive's cosine  [+ SM(p_u, p_i)]

M is on the unnormalised vectors, as in the released code. Unlike there, the main vectors train from the first step, so
that a short run or an update still learns, and the temperature defaults to the softmax family's and not to 0.07.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from distrib.data.dataset import SIDES
from distrib.models.batch import Batch
from distrib.models.losses import dot, inverse_norm, softmax
from distrib.models.method import CosineMethod, CosineOptions
from distrib.models.table import Table
from distrib.options import option

# The arc cosine's slope is infinite at ±1.
_LARGEST_COSINE = 1 - 1e-6


@dataclass(kw_only=True)
class BCOptions(CosineOptions):
    popularity_temperature: float = option("τ of the count embeddings' softmax.", 0.1, above=0)
    popularity_epochs: int = option("Epochs before the count embeddings are frozen.", 5, minimum=1)


class BC(CosineMethod):
    Options = BCOptions

    @property
    def warm_up_epochs(self) -> int:
        return self.options.popularity_epochs

    def tables(self) -> list[Table]:
        by_count = [self.table(f"popularity_{side}", side, categories=self.history.counts(side)) for side in SIDES]
        return [*self.encoder(), *by_count]

    def loss(self, batch: Batch) -> Tensor:
        options = self.options
        e_u, p_u = batch.vectors("user", "user"), batch.vectors("popularity_user", "user")  # [G, g, D]
        e_i, p_i = batch.vectors("item", "item"), batch.vectors("popularity_item", "item")
        margin = torch.sigmoid(-dot(p_u.detach(), p_i.detach()))
        cosine = dot(e_u, e_i) * inverse_norm(dot(e_u, e_u)) * inverse_norm(dot(e_i, e_i))
        widened = (cosine.clamp(-_LARGEST_COSINE, _LARGEST_COSINE).acos() + margin).cos()
        loss = softmax(e_u, e_i, batch.pick("item", "negative")).mean(
            batch, options.temperature, item_offsets=(widened - cosine) / options.temperature
        )
        p_j, until_frozen = batch.pick("popularity_item", "negative"), batch.epoch < options.popularity_epochs
        return loss + softmax(p_u, p_i, p_j).mean(
            batch, options.popularity_temperature, weights=batch.weights * until_frozen
        )
