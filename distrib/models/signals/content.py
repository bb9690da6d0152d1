"""`taste` for a second vector of each item, from its catalogue entry, so that it also knows items with no liked row.

It is the weighted sum of its features' rows, plus a linear map of any ready-made vector. The table has a row for each
feature, and then one for each column of those. Added into the item's own vector, it would blur that.
"""

import dataclasses
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.kernels.index import Index, upload
from distrib.models.backbones.backbone import VectorSource
from distrib.models.batch import Batch, Draw, Ids
from distrib.models.losses import softmax
from distrib.models.needs import Sizes
from distrib.models.scoring import Pick, Read
from distrib.models.signals.history_rows import HistoryRows
from distrib.models.signals.signal import Term, VectorSignal

TABLE = "feature"
# The user is a few features of each of a few of their drawn items. The noise keeps the features from being memorised.
_FEATURES_DRAWN, _MOST_ITEMS = 2, 12
# Features are shared by many items and are learned quickly, so half of a group's rows are enough.
_ROWS_APART = 2
# As a share of τ. Features cannot memorise, so their softmax can be sharper.
_TEMPERATURE = 0.6


class _OfEntries(VectorSignal):
    reads, takes_arrays = ("content",), True

    @classmethod
    def applies(cls, history: History) -> bool:
        return history.catalog is not None

    def item_vectors(self, read: Read, items: np.ndarray) -> Tensor:
        return normalize(read("content"))

    def user_vectors(self, pick: Pick, rows: HistoryRows) -> Tensor:
        return rows.direction(pick, "content")


class NewContent(_OfEntries):
    """The same again for an item with no liked row, which has no `taste`."""

    name = "new_content"
    terms = (Term("new_content", 3.0, 3.0, 3.0, is_positive=True),)

    def item_vectors(self, read: Read, items: np.ndarray) -> Tensor:
        vectors = super().item_vectors(read, items)
        return vectors * upload(items[:, None] >= self.history.num_items, vectors.device)


class Content(_OfEntries):
    name = "content"
    terms = (Term("content", 1.0, 1.0, 1.0, is_positive=True),)

    def __init__(self, method: Any) -> None:
        super().__init__(method)
        catalog = self.history.catalog
        assert catalog is not None
        # The compiler cannot follow a mapped array, so a draw reads no shape from one.
        self._catalog, self._width, self._num_features = catalog, catalog.features.shape[1], catalog.num_features
        self._stride = -(-self.options.context // _MOST_ITEMS)
        self._vector_size = 0 if catalog.vectors is None else catalog.vectors.shape[1]

    def tables(self) -> dict[str, int]:
        return {TABLE: max(1, self._num_features + self._vector_size)}

    def lookups(self, sizes: Sizes) -> dict[str, int]:
        for_a_row = self._width + len(range(0, self.options.context, self._stride)) * _FEATURES_DRAWN
        return {TABLE: sizes.rows // _ROWS_APART * for_a_row + self._vector_size}

    def draw(self, rows: Rows, drawn: Mapping[str, Any]) -> Draw:
        some = _some(rows.items.shape[1])
        items, few = rows.items[:, some], (slice(None), some, slice(None, None, self._stride))
        context, context_weights = drawn["context"].codes[few], drawn["is_other"][few]
        features, weights, sizes = self._indexes
        width, counts = self._width, sizes[context].unsqueeze(3)
        # Evenly spaced through an item's features, from a random start.
        start = rows.uniform("features", *context.shape[1:], 1).float()
        shares = (start + torch.arange(_FEATURES_DRAWN, device=start.device)) / _FEATURES_DRAWN
        places = (shares * counts).long().clamp_(max=width - 1).add_(context.unsqueeze(3) * width)
        chosen, chosen_weights = (each.on(places.device).take(places) for each in (features, weights))
        draw: Draw = {
            "features": Ids(None, features[items].long(), (TABLE,)),
            "feature_weights": weights[items],
            "context_features": Ids(None, chosen.long().flatten(2), (TABLE,)),
            "context_feature_weights": (
                chosen_weights * (context_weights.unsqueeze(3) * counts / _FEATURES_DRAWN)
            ).flatten(2),
        }
        if self._vector_size:
            columns = self._num_features + torch.arange(self._vector_size, device=start.device)
            pooled = (normalize(self._vectors[context], dim=3) * context_weights.unsqueeze(3)).sum(2)
            ready = normalize(self._vectors[items], dim=2)
            draw |= {"columns": Ids(None, columns, (TABLE,)), "ready": ready, "context_ready": pooled}
        return draw

    def loss(self, batch: Batch) -> Tensor:
        some, offsets = _some(batch.weights.shape[1]), batch["offsets"]
        weights = batch.weights[:, some] * batch["is_other"][:, some].amax(2)
        temperature = self.options.temperature * _TEMPERATURE
        users, items = (
            batch.bag(TABLE, f"{side}features", batch[f"{side}feature_weights"]) for side in ("context_", "")
        )
        if self._vector_size:
            columns = batch.vectors(TABLE, "columns")
            users, items = users + batch["context_ready"] @ columns, items + batch["ready"] @ columns
        user_has, item_has = (torch.linalg.vector_norm(vectors.detach(), dim=2) > 0 for vectors in (users, items))
        seen = batch["seen"][:, some, some] | ~item_has.unsqueeze(1)
        part = dataclasses.replace(batch, weights=weights * (user_has & item_has), drawn={"seen": seen})
        return softmax(users, items, items).mean(part, temperature, negative_offsets=offsets[:, some, some])

    def refine(self, sources: Mapping[str, VectorSource]) -> Mapping[str, VectorSource]:
        def own(items: np.ndarray) -> Tensor:
            is_warm = items < self.history.num_items
            vectors = sources["item"](items * is_warm)
            return vectors * upload(is_warm[:, None], vectors.device)

        return {"item": own, "content": partial(self._described, sources[TABLE])}

    def _described(self, read: VectorSource, items: np.ndarray) -> Tensor:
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
