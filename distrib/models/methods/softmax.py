"""Sampled softmax on cosines: L = SM(u, i)."""

from torch import Tensor

from distrib.models.batch import Batch
from distrib.models.joint_softmax import Term, joint_softmax
from distrib.models.method import CosineMethod, CosineOptions


class Softmax(CosineMethod):
    Options = CosineOptions

    def loss(self, batch: Batch) -> Tensor:
        plain = Term(1.0, user=(("user", "user"),), item=(("item", "item"),), negative=(("item", "negative"),))
        return joint_softmax(batch, [plain], self.options.temperature)
