"""The one top-k, for evaluation and serving alike: each rank scores its own items, and the lists merge."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrib.data.dataset import SplitIndex
from distrib.data.history import History
from distrib.errors import UserError
from distrib.models.scoring import PairTerms
from distrib.parallel.world import World
from distrib.ranking import topk
from distrib.ranking.scorer import Scorer, places_of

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
        self._places = places_of(self._order, history.dataset.num_items + 1)
        # The extra place is for the −1 that pads a list.
        self._scores = np.full(history.dataset.num_items + 1, -np.inf)
        self._scores[items] = scores

    @classmethod
    def popular(cls, history: History, world: World, half_life: float | None) -> "FixedRanker":
        return cls(history, world, np.arange(history.num_items), history.decayed_counts(half_life))

    def top(self, users: np.ndarray, k: int, masked: Sequence[str]) -> Lists:
        return self.lists_for(self.world.share(users), k, masked)

    def lists_for(self, users: np.ndarray, k: int, masked: Sequence[str]) -> Lists:
        k, keys = min(k, len(self._order)), [np.empty(0, np.int64)]
        masks = _masks(self.history, users, masked)
        reach = k + sum(np.diff(mask.offsets) for mask in masks)
        for mask in masks:
            rows, places = np.repeat(np.arange(len(users)), np.diff(mask.offsets)), self._places[mask.items]
            keys.append(((rows << 32) | places)[(places >= 0) & (places < reach[rows])])
        rows, places = np.divmod(np.unique(np.concatenate(keys)), 1 << 32)
        # A masked item moves every place of the list from here on one further down the order.
        first = places - (np.arange(len(rows)) - rows.searchsorted(rows))
        moves = np.bincount((rows * k + first)[first < k], minlength=len(users) * k).reshape(-1, k).cumsum(1)
        places = np.arange(k) + moves
        items = np.where(places < len(self._order), self._order.take(places, mode="clip"), -1)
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
            columns, best = self.item_index.best(vectors, k, _masks(self.history, users[warm], masked))
            merged = self._merge(self._item_of_column[columns], best, warm)
            items[own_warm], scores[own_warm] = (each.cpu().numpy() for each in merged)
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
        columns, found = self.item_index.column_of_item[items], np.zeros(len(items))
        if (own := personal & (columns >= 0)).any():
            pairs = (torch.from_numpy(each[own]).to(vectors.device, torch.int64) for each in (rows, columns))
            found[own] = self.item_index.pair_scores(vectors, *pairs).cpu().numpy()
        return np.where(personal, self.world.sum(found), scores)

    @cached_property
    def _item_of_column(self) -> Tensor:
        return torch.from_numpy(np.append(self.own_items, -1)).to(self.world.device)

    def _merge(self, items: Tensor, scores: Tensor, warm: np.ndarray) -> tuple[Tensor, Tensor]:
        world, k = self.world, items.shape[1]
        if world.size == 1:
            return items, scores
        counts = [int(share.sum()) for share in np.array_split(warm, world.size)]
        own = counts[world.rank]

        def from_all_ranks(values: Tensor) -> Tensor:
            received = world.exchange(values, counts, [own] * world.size)
            return received.reshape(world.size, own, k).swapaxes(0, 1).reshape(own, world.size * k)

        # Ranks hold ascending ranges of items, so their order breaks ties by item.
        return topk.keep_best(from_all_ranks(items), from_all_ranks(scores), k)


def _is_warm(users: np.ndarray, history: History) -> np.ndarray:
    return (users >= 0) & (users < history.num_users)


def _masks(history: History, users: np.ndarray, splits: Sequence[str]) -> list[PairTerms]:
    return [seen_items(history.dataset.indexes[split], users) for split in splits]


def seen_items(index: SplitIndex, users: np.ndarray) -> PairTerms:
    if len(users) and users[0] >= 0 and (len(users) == 1 or (np.diff(users) == 1).all()):
        offsets = index.user_offsets[users[0] : users[-1] + 2]
        return PairTerms.masking(offsets - offsets[0], index.items[offsets[0] : offsets[-1]])
    known = np.flatnonzero(users >= 0)
    owners, pairs = index.pairs_of(users[known])
    return PairTerms.masking(known[owners].searchsorted(np.arange(len(users) + 1)), index.items[pairs])
