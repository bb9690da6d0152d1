"""Sampled softmax on cosines: L = SM(u, i)."""

from torch import Tensor

from distrib.models.batch import Batch
from distrib.models.losses import cosine_softmax
from distrib.models.method import CosineMethod, CosineOptions


class Softmax(CosineMethod):
    Options = CosineOptions

    def loss(self, batch: Batch) -> Tensor:
        users, items = batch.vectors("user", "user"), batch.vectors("item", "item")
        negatives = batch.vectors("item", "negative")
        return batch.mean(cosine_softmax(users, items, negatives, batch["seen"], self.options.temperature))
