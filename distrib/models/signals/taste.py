"""The cosine between the item's vector and the sum of the history's.

L = SM(Σ_j v_j, v_i) over a few of the user's other items j
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from distrib.kernels.index import upload
from distrib.models.batch import Batch
from distrib.models.losses import softmax
from distrib.models.scoring import Pick, Read
from distrib.models.signals.arrays import like, unit
from distrib.models.signals.history_rows import HistoryRows
from distrib.models.signals.signal import Term, VectorSignal, mean_of_some

_ITEMS_SAMPLED, _RIDGE = 8192, 0.02


class Taste(VectorSignal):
    name, reads, takes_arrays = "taste", ("item",), True
    terms = (Term("taste", 2.7, 1.2, 2.7, is_positive=True),)

    def loss(self, batch: Batch) -> Tensor:
        is_other = batch["is_other"]
        users, some = batch.bag("item", "context", is_other), slice(is_other.shape[1])
        loss = softmax(users, batch.pick("item", "context_of"), batch.pick("item", "item"))
        # A row with no other item has no loss, and serves only as a negative.
        return mean_of_some(loss, batch, some, is_other.amax(2), self.options.temperature)

    def item_vectors(self, read: Read, items: np.ndarray) -> Tensor:
        return normalize(read("item"))

    def user_vectors(self, pick: Pick, rows: HistoryRows) -> Tensor:
        return rows.direction(pick, "item")


class DistinctTaste(VectorSignal):
    """`taste`, with the directions that many items share turned down, as a regression on the items would have them."""

    name, shares, reads, takes_arrays = "taste.distinct", "taste", ("item",), True
    terms = (Term("taste.distinct", 0.0, 0.0, 1.0),)
    _whitening: Tensor | None = None

    def reset(self) -> None:
        self._whitening = None

    def user_vectors(self, pick: Pick, rows: HistoryRows) -> Tensor:
        if self._whitening is None:
            self._whitening = self._inverse_covariance(pick, torch.device(rows.items.device))
        return unit(rows.direction(pick, "item") @ like(rows.items, self._whitening))

    def _inverse_covariance(self, pick: Pick, device: torch.device) -> Tensor:
        """Of a sample of the items' directions, each at the root of its count."""
        history, keys = self.history, self.history.keys("item")
        order = np.arange(history.num_items) if keys is None else keys[: history.num_items]
        items = np.flatnonzero(order % (history.num_items // _ITEMS_SAMPLED + 1) == 0)
        vectors, places = pick("item", upload(items, device))
        scaled = normalize(vectors[places]) * upload(history.item_counts[items, None] ** 0.25, device)
        covariance = scaled.T @ scaled
        ridge = torch.eye(len(covariance), device=device) * (_RIDGE * covariance.diagonal().mean() + 1e-30)
        return torch.linalg.inv((covariance + ridge) / (covariance + ridge).trace()).float()
