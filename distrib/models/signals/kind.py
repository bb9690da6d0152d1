"""Counts by catalogue feature, so that an item with no liked row ranks with its kind.

    Σ_f share_f · [log(everyone's recent count of f / the items with f) + log(1 + the user's count / everyone's)]

The first part is the same for all users. The second is 0 for the features that the user has not met.
"""

from functools import cached_property

import numpy as np

from distrib.data.blocks import offsets_of
from distrib.data.history import History
from distrib.kernels.index import Index
from distrib.kernels.strongest import SparseRows, SparseTable
from distrib.models.signals.arrays import at_least, library_of
from distrib.models.signals.history_rows import HistoryRows
from distrib.models.signals.signal import ItemSignal, Pairs, PairSignal, Signal, Term

_HALF_LIFE = 50  # in time scales
# A user keeps so many features and so many new items. A feature of more new items than that says little of any.
_FEATURES_KEPT, _ITEMS_KEPT, _MOST_ITEMS = 160, 384, 384
# Everyone's counts weigh as much as this many rows of the user's own.
_PRIOR_ROWS = 5.0


class _OfFeatures(Signal):
    @classmethod
    def applies(cls, history: History) -> bool:
        return history.catalog is not None

    @cached_property
    def _shares(self) -> tuple[np.ndarray, np.ndarray, int]:
        """Each item's features and their shares [items, F], which add up to 1; and the number of features."""
        catalog = self.history.catalog
        assert catalog is not None
        return catalog.features, np.square(catalog.feature_weights), catalog.num_features

    def _by_feature(self, items: np.ndarray | slice, counts: np.ndarray) -> np.ndarray:
        features, shares, num_features = self._shares
        return np.bincount(features[items].ravel(), ((shares[items] > 0) * counts[:, None]).ravel(), num_features)

    @cached_property
    def _recent(self) -> np.ndarray:
        """The share of everyone's recent rows that have each feature."""
        history, scale = self.history, self.time_scale
        counts = history.decayed_counts(scale and scale * _HALF_LIFE)
        return (self._by_feature(slice(history.num_items), counts) + counts.mean() / 2) / counts.sum()


class Kind(_OfFeatures, ItemSignal):
    name = "kind"
    terms = Term("kind"), Term("kind.new", 0.4, 0.4, 0.4), Term("new", prior_hits=2)

    def of_items(self) -> np.ndarray:
        """`new` has a weak prior, so that new items' selling little lowers them all and does not blur their order."""
        (features, shares, _), rankable = self._shares, self.history.rankable
        holders = self._by_feature(rankable, np.ones(len(rankable))) + 0.5
        demand = (np.log(self._recent * len(rankable) / holders)[features] * shares).sum(1)
        is_new = np.arange(len(demand)) >= self.history.num_items
        return np.stack([demand * ~is_new, demand * is_new, is_new], 1, dtype=np.float32)


class OwnKind(_OfFeatures, PairSignal):
    name, takes_arrays = "kind.own", True
    terms = (Term("kind.own", 2.0, 2.0, 2.0),)

    @cached_property
    def _tables(self) -> tuple[SparseTable, SparseTable]:
        """Each item's features, and each feature's new items."""
        (features, shares, num_features), history = self._shares, self.history
        has = shares > 0
        of_items = SparseRows(offsets_of(has.sum(1)), features[has], np.ones(has.sum(), np.float32))
        new = np.sort(history.rankable[history.num_items :])
        items, places = np.nonzero(has[new])
        items, features, shares = new[items], features[new[items], places], shares[new[items], places]
        sizes = np.bincount(features, minlength=num_features)
        order = features.argsort(kind="stable")
        order, sizes = order[sizes[features[order]] <= _MOST_ITEMS], sizes * (sizes <= _MOST_ITEMS)
        of_features = SparseRows(offsets_of(sizes), items[order].astype(np.int32), shares[order])
        return SparseTable([of_items], num_features), SparseTable([of_features], history.dataset.num_items)

    @cached_property
    def _by_own_count(self) -> Index:
        return Index((1 / (_PRIOR_ROWS * self._recent)).astype(np.float32))

    def pairs(self, rows: HistoryRows) -> list[Pairs]:
        of_items, of_features = self._tables
        features, counts = of_items.strongest(rows.offsets, rows.owners, rows.items, rows.by_place, _FEATURES_KEPT)
        xp, features = library_of(counts), at_least(features.flatten(), 0)
        weights = xp.log1p(counts.flatten() * self._by_own_count[features])
        places = xp.arange(len(features) + 1, device=features.device)
        offsets, owners = places[::_FEATURES_KEPT], places[:-1] // _FEATURES_KEPT
        items, values = of_features.strongest(offsets, owners, features, weights, _ITEMS_KEPT)
        return [Pairs(items, values[..., None])]
