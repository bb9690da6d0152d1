"""Softmax over the batch's own items, with the logQ correction.

In-batch negatives come in proportion to their counts, which pushes popular items down. Taking the log of that
proportion off each logit undoes it:

    logit(u, i) = cos(u, i) / τ − w·log n_i
    L = −log softmax of the positive's logit among the unseen negatives'
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from distrib.data.rows import Rows
from distrib.kernels.index import Index
from distrib.models import negatives
from distrib.models.batch import Batch, Draw
from distrib.models.losses import softmax
from distrib.models.method import CosineMethod, EmbeddingOptions
from distrib.options import option


@dataclass(kw_only=True)
class LogQOptions(EmbeddingOptions):
    temperature: float = option("The softmax's τ.", 0.2, above=0)
    correction: float = option("w: 1 corrects in full, and 0 not at all.", 1.0, minimum=0)


class LogQ(CosineMethod):
    Options = LogQOptions

    @cached_property
    def log_counts(self) -> Index:
        return Index(np.log(self.history.item_counts, dtype=np.float32))

    def draw(self, rows: Rows) -> Draw:
        return negatives.shared(rows, self.history, rows.items) | {"log_count": self.log_counts[rows.items]}

    def loss(self, batch: Batch) -> Tensor:
        users, items = batch.vectors("user", "user"), batch.vectors("item", "item")  # [G, g, D]
        offsets = -self.options.correction * batch["log_count"]  # [G, g]
        loss = softmax(users, items, negatives=items)
        return loss.mean(batch, self.options.temperature, item_offsets=offsets, negative_offsets=offsets)
