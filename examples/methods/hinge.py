"""A pairwise hinge loss: a positive must outscore each negative by a margin m.

L = max(0, m − s_ui + s_uj) + L2
"""

from dataclasses import dataclass

from torch import Tensor

from distrib.models.batch import Batch
from distrib.models.method import PairwiseMethod, PairwiseOptions
from distrib.options import option


@dataclass(kw_only=True)
class HingeOptions(PairwiseOptions):
    margin: float = option("m, the lead that ends a pair's loss.", 1.0, above=0)


class Hinge(PairwiseMethod):
    Options = HingeOptions

    def loss(self, batch: Batch) -> Tensor:
        scores, penalty = self.dots_and_penalty(batch)  # [G, g, 1 + K] with the positive first, and [G, g]
        shortfalls = (self.options.margin - scores[..., :1] + scores[..., 1:]).relu()  # [G, g, K]
        return batch.mean((shortfalls * batch["unseen"]).mean(2) + penalty)
