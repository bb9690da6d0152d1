"""Predicts a user's next item from their latest few, of which the k-th from the end counts 1/k.

h = Σ_k s_k / k        L = −log softmax of cos(h, v_i) / τ, where s is a second table of the items
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from distrib.data.rows import Rows
from distrib.data.user_histories import UserHistories
from distrib.models.batch import Batch, Draw, Ids
from distrib.models.losses import softmax
from distrib.models.method import CosineMethod, CosineOptions
from distrib.models.scoring import ReadAt
from distrib.models.table import Table
from distrib.options import option


@dataclass(kw_only=True)
class RecentOptions(CosineOptions):
    window: int = option("How many of the latest items stand for the user.", 5, minimum=1)


class Recent(CosineMethod):
    Options = RecentOptions
    needs_times = ranks_by_history = True

    def tables(self) -> list[Table]:
        return [self.table("item", "item"), self.table("source", "item", by_name=True)]

    def draw(self, rows: Rows) -> Draw:
        earlier, is_real = self.sequences.before(rows, self.options.window)  # [G, g, L], the latest first
        shares = is_real / torch.arange(1, self.options.window + 1, device=is_real.device)
        return super().draw(rows) | {"earlier": Ids("item", earlier, tables=("source",)), "shares": shares}

    def loss(self, batch: Batch) -> Tensor:
        users = batch.bag("source", "earlier", batch["shares"])  # [G, g, D]
        loss = softmax(users, batch.pick("item", "item"), batch.pick("item", "negative"))
        # A user's first row has nothing before it, so it gets no weight.
        return loss.mean(batch, self.options.temperature, weights=batch.weights * batch["shares"][..., 0])

    def history_vectors(self, read_at: ReadAt, users: np.ndarray, histories: UserHistories, mode: str) -> Tensor:
        latest = histories.latest(self.options.window)
        vectors = read_at("source", latest.items.astype(np.int64))  # [rows, D]
        owners = torch.as_tensor(latest.owners, device=vectors.device)
        from_end = vectors.new_tensor(latest.offsets[latest.owners + 1] - np.arange(len(vectors)))
        sums = vectors.new_zeros(len(users), vectors.shape[1]).index_add_(0, owners, vectors / from_end[:, None])
        return normalize(sums) / self.options.temperature  # [users, D]
