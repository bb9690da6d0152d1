"""Bayesian personalised ranking (Rendle et al. 2009): L = BPR(s_ui, s_uj) + L2."""

from torch import Tensor

from distrib.models.batch import Batch
from distrib.models.losses import bpr
from distrib.models.method import PairwiseMethod, PairwiseOptions


class BPR(PairwiseMethod):
    Options = PairwiseOptions

    def loss(self, batch: Batch) -> Tensor:
        dots, penalty = self.dots_and_penalty(batch)
        return batch.mean(bpr(dots, batch["unseen"]) + penalty)
