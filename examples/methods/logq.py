"""Softmax over the batch's own items, with the logQ correction.

In-batch negatives come in proportion to their counts, which pushes popular items down. Taking the log of that
proportion off each logit undoes it:

    logit(u, i) = cos(u, i) / τ − w·log n_i
    L = −log softmax of the positive's logit among the unseen negatives'
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from distrib.data.stream import Rows
from distrib.models import negatives
from distrib.models.batch import Batch, Draw
from distrib.models.method import CosineMethod, EmbeddingOptions
from distrib.options import option


@dataclass(kw_only=True)
class LogQOptions(EmbeddingOptions):
    temperature: float = option("The softmax's τ.", 0.2, above=0)
    correction: float = option("w: 1 corrects in full, and 0 not at all.", 1.0, minimum=0)


class LogQ(CosineMethod):
    Options = LogQOptions

    def draw(self, rows: Rows) -> Draw:
        log_counts = np.log(self.history.item_counts[rows.items], dtype=np.float32)
        return negatives.shared(rows, self.history, rows.items) | {"log_count": log_counts}

    def loss(self, batch: Batch) -> Tensor:
        users = normalize(batch.vectors("user", "user"), dim=2)  # [G, g, D]
        items = normalize(batch.vectors("item", "item"), dim=2)
        correction = self.options.correction * batch["log_count"].unsqueeze(1)
        logits = users @ items.mT / self.options.temperature - correction  # [G, g, g]
        positives = logits.diagonal(dim1=1, dim2=2)
        rivals = torch.cat([positives.unsqueeze(2), logits.masked_fill(batch["seen"], -torch.inf)], dim=2)
        return batch.mean(rivals.logsumexp(2) - positives)
