"""Sampled softmax on cosines: L = SM(u, i)."""

from torch import Tensor

from distrib.models.batch import Batch
from distrib.models.losses import softmax
from distrib.models.method import CosineMethod, CosineOptions


class Softmax(CosineMethod):
    Options = CosineOptions

    def loss(self, batch: Batch) -> Tensor:
        u, i, j = batch.pick("user", "user"), batch.pick("item", "item"), batch.pick("item", "negative")
        return softmax(u, i, j).mean(batch, self.options.temperature)
