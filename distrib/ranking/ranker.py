"""The one top-k, for evaluation and serving alike: each rank scores its own items, and the lists merge."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.errors import UserError
from distrib.parallel.world import World
from distrib.ranking import topk
from distrib.ranking.scorer import Scorer

_PLACES_AT_ONCE = 1 << 20
_MOST_USERS_AT_ONCE = 8192


class Lists(NamedTuple):
    """Ranked items for this rank's share of some users."""

    items: np.ndarray  # [n, at most k] codes; −1 pads a short list
    scores: np.ndarray  # [n, at most k] float64
    fallback: np.ndarray  # [n]: the user has no training row


def blocks(count: int, k: int) -> Iterator[slice]:
    """Cuts `count` users into blocks whose lists fit in a fixed amount of memory."""
    size = min(_MOST_USERS_AT_ONCE, max(1, _PLACES_AT_ONCE // (k + topk.MARGIN)))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


class FixedRanker:
    """One ranking for everybody, less the items that each user has."""

    def __init__(self, history: History, world: World, items: np.ndarray, scores: np.ndarray) -> None:
        self.history, self.world = history, world
        self._order = items[np.argsort(-scores, kind="stable")]
        self._places = _places_of(self._order, history.dataset)
        # The extra place is for the −1 that pads a list.
        self._scores = np.full(history.dataset.num_items + 1, -np.inf)
        self._scores[items] = scores

    @classmethod
    def popular(cls, history: History, world: World, half_life: float | None) -> "FixedRanker":
        return cls(history, world, np.arange(history.num_items), history.decayed_counts(half_life))

    def top(self, users: np.ndarray, k: int, masked: Sequence[str]) -> Lists:
        return self.lists_for(self.world.share(users), k, masked)

    def lists_for(self, users: np.ndarray, k: int, masked: Sequence[str]) -> Lists:
        rows, places = _seen_pairs(self.history.dataset, users, masked, self._places)
        items = topk.first_unseen(self._order, rows, places, len(users), min(k, len(self._order)))
        return Lists(items, self._scores[items], ~_is_warm(users, self.history))

    def pair_scores(self, users: np.ndarray, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
        return self._scores[items]


class Ranker:
    """All ranks call its functions together, with the same users. A user that the dataset lacks is −1."""

    def __init__(self, scorer: Scorer, mode: str | None = None, allowed: np.ndarray | None = None) -> None:
        self.scorer, self.history, self.world = scorer, scorer.history, scorer.world
        self.mode = mode or scorer.method.modes[0]
        if self.mode not in scorer.method.modes:
            raise UserError(f"mode={mode} is not one of this method's: {', '.join(scorer.method.modes)}")
        warm_items = self.history.num_items
        self.items = np.arange(warm_items) if allowed is None else np.flatnonzero(allowed[:warm_items])
        self.own_items = self.world.share(self.items)
        self._columns = _places_of(self.own_items, self.history.dataset)
        self.item_index = scorer.item_index(self.own_items, self.mode) if scorer.model.specs else None
        self.user_free_scores = scorer.user_free_scores(self.items, self.mode)

    def dialed(self, popularity: float) -> "Ranker":
        """Adds popularity × log(1 + recent count) to the scores, or to their logarithm where the link is positive."""
        if not popularity or self.item_index is None:
            return self
        moved = copy.copy(self)
        moved.__dict__.pop("fallback", None)
        shift = popularity * np.log1p(self.scorer.recent_counts[self.items])
        item_index, own, free = self.item_index, self.world.share(shift), self.user_free_scores
        if item_index.link == "identity":
            moved.item_index = dataclasses.replace(
                item_index, bias=own + (0 if item_index.bias is None else item_index.bias)
            )
            moved.user_free_scores = None if free is None else free + shift
        else:
            scale = np.exp(own) * (1 if item_index.scale is None else item_index.scale)
            moved.item_index = dataclasses.replace(item_index, scale=scale)
            moved.user_free_scores = None if free is None else free * np.exp(shift)
        return moved

    @cached_property
    def fallback(self) -> FixedRanker:
        scores = self.scorer.recent_counts[self.items] if self.user_free_scores is None else self.user_free_scores
        return FixedRanker(self.history, self.world, self.items, scores)

    def top(self, users: np.ndarray, k: int, masked: Sequence[str]) -> Lists:
        """Lists for this rank's share of `users`, without the items that they have in the `masked` splits."""
        if self.item_index is None:
            return self.fallback.top(users, k, masked)
        k = min(k, len(self.items))
        warm = _is_warm(users, self.history)
        own, own_warm = self.world.share(users), self.world.share(warm)
        items, scores = np.empty((len(own), k), np.int64), np.empty((len(own), k))
        if warm.any():
            vectors = self.scorer.user_vectors(users[warm], self.mode)
            seen = _seen_pairs(self.history.dataset, users[warm], masked, self._columns)
            columns, best = self.item_index.best(vectors, k, seen)
            items[own_warm], scores[own_warm] = self._merge(self._item_of_column[columns], best, warm)
        if not own_warm.all():
            items[~own_warm], scores[~own_warm], _ = self.fallback.lists_for(own[~own_warm], k, masked)
        return Lists(items, scores, ~own_warm)

    def pair_scores(self, users: np.ndarray, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
        """On every rank, the score of each (row of `users`, item); −inf for an item that is not ranked."""
        scores = self.fallback.pair_scores(users, rows, items)
        warm = _is_warm(users, self.history)
        if self.item_index is None or not warm.any():
            return scores
        vectors = self.scorer.user_vectors(np.where(warm, users, 0), self.mode)
        personal = warm[rows] & (scores > -np.inf)
        own = personal & (self._columns[items] >= 0)
        found = np.zeros(len(items))
        found[own] = self.item_index.exact_scores(vectors, rows[own], self._columns[items[own]].astype(np.int64))
        return np.where(personal, self.world.sum(found), scores)

    @cached_property
    def _item_of_column(self) -> np.ndarray:
        return np.append(self.own_items, -1)

    def _merge(self, items: np.ndarray, scores: np.ndarray, warm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        world, k = self.world, items.shape[1]
        if world.size == 1:
            return items, scores
        counts = [int(share.sum()) for share in np.array_split(warm, world.size)]
        own = counts[world.rank]

        def from_all_ranks(values: np.ndarray) -> np.ndarray:
            received = world.exchange(torch.from_numpy(values), counts, [own] * world.size).numpy()
            return received.reshape(world.size, own, k).swapaxes(0, 1).reshape(own, world.size * k)

        # Ranks hold ascending ranges of items, so their order breaks ties by item.
        return topk.keep_best(from_all_ranks(items), from_all_ranks(scores), k)


def _is_warm(users: np.ndarray, history: History) -> np.ndarray:
    return (users >= 0) & (users < history.num_users)


def _places_of(items: np.ndarray, dataset: Dataset) -> np.ndarray:
    places = np.full(dataset.num_items, -1, np.int32)
    places[items] = np.arange(len(items))
    return places


def _seen_pairs(
    dataset: Dataset, users: np.ndarray, splits: Sequence[str], place_of_item: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(row of `users`, place) for each item that a user has in those splits and that has a place, sorted by row."""
    known = np.flatnonzero(users >= 0)
    rows, places = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for split in splits:
        index = dataset.indexes[split]
        owners, pairs = index.pairs_of(users[known])
        found = place_of_item[index.items[pairs]]
        rows.append(known[owners[found >= 0]])
        places.append(found[found >= 0])
    all_rows = np.concatenate(rows)
    order = np.argsort(all_rows, kind="stable")
    return all_rows[order], np.concatenate(places)[order]
