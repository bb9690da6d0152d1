"""Sampled softmax on cosines: L = SM(u, i)."""

from torch import Tensor

from distrib.models.batch import Batch
from distrib.models.joint_softmax import PLAIN, joint_softmax
from distrib.models.method import CosineMethod, CosineOptions


class Softmax(CosineMethod):
    Options = CosineOptions

    def loss(self, batch: Batch) -> Tensor:
        return joint_softmax(batch, [PLAIN], self.options.temperature)
