"""An item's vector from its catalogue entry: the weighted sum of its features' rows, plus any ready-made vector's.

The table has a row for each feature, and then one for each column of the ready-made vectors.
"""

import dataclasses
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from distrib.data.catalog.catalog import Catalog
from distrib.data.rows import Rows
from distrib.kernels.index import Index
from distrib.models.batch import Batch, Draw, Ids
from distrib.models.losses import softmax

TABLE = "feature"
# The user is this many features of each of their drawn items. The noise keeps the features from being memorised.
_FEATURES_DRAWN = 2
# Features are shared by many items and are learned quickly, so half of a group's rows are enough.
_ROWS_APART = 2


class Content:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._vector_size = 0 if catalog.vectors is None else catalog.vectors.shape[1]
        self.num_rows = max(1, catalog.num_features + self._vector_size)

    def lookups(self, rows: int, context: int) -> int:
        return rows // _ROWS_APART * (self._catalog.features.shape[1] + context * _FEATURES_DRAWN) + self._vector_size

    def draw(self, rows: Rows, context: Tensor, context_weights: Tensor) -> Draw:
        """`context` and its weights are [G, g, L]."""
        some = _some(rows.items.shape[1])
        items, context, context_weights = rows.items[:, some], context[:, some], context_weights[:, some]
        features, weights, sizes = self._indexes
        width, counts = self._catalog.features.shape[1], sizes[context].unsqueeze(3)
        # Evenly spaced through an item's features, from a random start.
        start = rows.uniform("features", *context.shape[1:], 1).float()
        shares = (start + torch.arange(_FEATURES_DRAWN, device=start.device)) / _FEATURES_DRAWN
        places = (shares * counts).long().clamp_(max=width - 1).add_(context.unsqueeze(3) * width)
        drawn, drawn_weights = (each.on(places.device).take(places) for each in (features, weights))
        draw: Draw = {
            "features": Ids(None, features[items].long(), (TABLE,)),
            "feature_weights": weights[items],
            "context_features": Ids(None, drawn.long().flatten(2), (TABLE,)),
            "context_feature_weights": (
                drawn_weights * (context_weights.unsqueeze(3) * counts / _FEATURES_DRAWN)
            ).flatten(2),
        }
        if self._vector_size:
            columns = self._catalog.num_features + torch.arange(self._vector_size, device=start.device)
            pooled = (normalize(self._vectors[context], dim=3) * context_weights.unsqueeze(3)).sum(2)
            ready = normalize(self._vectors[items], dim=2)
            draw |= {"columns": Ids(None, columns, (TABLE,)), "ready": ready, "context_ready": pooled}
        return draw

    def loss(self, batch: Batch, weights: Tensor, offsets: Tensor, temperature: float) -> Tensor:
        """The same softmax as for the items' own vectors, with its weights [G, g] and offsets [G, 1 or g, g]."""
        users, items = (
            batch.bag(TABLE, f"{side}features", batch[f"{side}feature_weights"]) for side in ("context_", "")
        )
        if self._vector_size:
            columns = batch.vectors(TABLE, "columns")
            users, items = users + batch["context_ready"] @ columns, items + batch["ready"] @ columns
        some = _some(weights.shape[1])
        user_has, item_has = (torch.linalg.vector_norm(vectors.detach(), dim=2) > 0 for vectors in (users, items))
        seen = batch["seen"][:, some, some] | ~item_has.unsqueeze(1)
        part = dataclasses.replace(batch, weights=weights[:, some] * (user_has & item_has), drawn={"seen": seen})
        return softmax(users, items, items).mean(part, temperature, negative_offsets=offsets[:, some, some])

    def vectors(self, read: Callable[[np.ndarray], Tensor], items: np.ndarray) -> Tensor:
        """[n, dim], from a source of the table's rows. An item with no entry has zeros."""
        catalog = self._catalog
        features, places = np.unique(catalog.features[items], return_inverse=True)
        rows = read(np.concatenate([features, catalog.num_features + np.arange(self._vector_size)], dtype=np.int64))
        weights = torch.from_numpy(catalog.feature_weights[items]).to(rows.device)
        at = torch.from_numpy(places).view(weights.shape).to(rows.device)
        vectors = embedding_bag(at, rows, mode="sum", per_sample_weights=weights)
        if catalog.vectors is None:
            return vectors
        return vectors + normalize(torch.from_numpy(catalog.vectors[items]).to(rows.device)) @ rows[len(features) :]

    @cached_property
    def _indexes(self) -> tuple[Index, Index, Index]:
        features, weights = self._catalog.features, self._catalog.feature_weights
        sizes = np.count_nonzero(weights, axis=1).astype(np.float32)
        return Index(features), Index(weights), Index(sizes)

    @cached_property
    def _vectors(self) -> Index:
        assert self._catalog.vectors is not None
        return Index(self._catalog.vectors)


def _some(group_size: int) -> slice:
    return slice(-(-group_size // _ROWS_APART))
