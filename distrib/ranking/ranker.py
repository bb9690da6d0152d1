"""The one top-k, for evaluation and serving alike.

Each rank ranks its own users. Only where the items are too many for one does each score its own items for all users,
and then the lists merge.
"""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from distrib.data.blocks import best_first, offsets_of, spread
from distrib.data.history import History
from distrib.data.sharing import ALONE
from distrib.data.user_histories import UserHistories
from distrib.errors import UserError
from distrib.models.scoring import PairTerms
from distrib.models.signals.credit import Explainer
from distrib.parallel.world import World
from distrib.ranking import rules, topk
from distrib.ranking.scorer import Scorer, places_of

_PLACES_AT_ONCE = 1 << 20
_MOST_USERS_AT_ONCE = 32768
# On a CPU, few enough that their histories' vectors and pair terms are small.
_USERS_FOR_A_THREAD = 1024


class Lists(NamedTuple):
    """Ranked items for this rank's share of some users."""

    items: np.ndarray  # [n, at most k] codes; −1 pads a short list
    scores: np.ndarray  # [n, at most k] float64
    fallback: np.ndarray  # [n]: the user has no liked row, so the list is not personal


def blocks(count: int, k: int) -> Iterator[slice]:
    """Cuts `count` users into blocks whose lists fit in a fixed amount of memory."""
    size = min(_MOST_USERS_AT_ONCE, max(1, _PLACES_AT_ONCE // (k + topk.MARGIN)))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


class FixedRanker:
    """One ranking for everybody, less the items that each user has."""

    def __init__(self, history: History, world: World, items: np.ndarray, scores: np.ndarray) -> None:
        self.history, self.world = history, world
        self._items, self._own_scores = items, scores
        self._sorted = items[:0], items[:0]
        # The extra place is for the −1 that pads a list.
        self._scores = np.full(history.dataset.num_items + 1, -np.inf)
        self._scores[items] = scores

    @classmethod
    def popular(cls, history: History, world: World, half_life: float | None) -> "FixedRanker":
        with history.divided(world.node):
            return cls(history, world, np.arange(history.num_items), history.decayed_counts(half_life))

    def top(self, users: np.ndarray, k: int, masked: Sequence[str]) -> Lists:
        return self.lists_for(self.world.share(users), k, masked)

    def lists_for(
        self, users: np.ndarray, k: int, masked: Sequence[str], left_out: UserHistories | None = None
    ) -> Lists:
        k, keys = min(k, len(self._items)), [np.empty(0, np.int64)]
        masks = masks_of(self.history, users, masked, left_out)
        reach = sum((np.diff(mask.offsets) for mask in masks), np.full(len(users), k))
        order, place_of_item = self._first(int(reach.max(initial=1)))
        for mask in masks:
            rows, places = np.repeat(np.arange(len(users)), np.diff(mask.offsets)), place_of_item[mask.items]
            keys.append(((rows << 32) | places)[(places >= 0) & (places < reach[rows])])
        rows, places = np.divmod(np.unique(np.concatenate(keys)), 1 << 32)
        # A masked item moves every place of the list from here on one further down the order.
        first = places - (np.arange(len(rows)) - rows.searchsorted(rows))
        moves = np.bincount((rows * k + first)[first < k], minlength=len(users) * k).reshape(-1, k).cumsum(1)
        places = np.arange(k) + moves
        items = np.where(places < len(order), order.take(places, mode="clip"), -1)
        return Lists(items, self._scores[items], ~_is_warm(users, self.history))

    def pair_scores(self, users: np.ndarray, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
        return self._scores[items]

    def _first(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """At least that many of the best items in order, and each item's place among them. Few lists reach far."""
        scores, found = self._own_scores, self._sorted
        if len(found[0]) < min(count, len(scores)):
            worst = max(len(scores) - 2 * count, 0)
            chosen = np.flatnonzero(scores >= np.partition(scores, worst)[worst])
            order = self._items[chosen[best_first(scores[chosen])]]
            self._sorted = found = order, places_of(order, len(self._scores))
        return found


class Ranker:
    """All ranks call its functions together, with the same users. A user that the dataset lacks is −1."""

    def __init__(
        self, scorer: Scorer, mode: str | None = None, allowed: np.ndarray | None = None, whole: bool = False
    ) -> None:
        """With `whole`, each rank holds all the items however many they are. The weights must be stored ones."""
        whole = whole or scorer.divides_users
        self.scorer, self.history, self.world = scorer, scorer.history, scorer.world
        self.mode = mode or scorer.method.modes[0]
        if self.mode not in scorer.method.modes:
            raise UserError(f"mode={mode} is not one of this method's: {', '.join(scorer.method.modes)}")
        self.items = scorer.rankable if allowed is None else scorer.rankable[allowed[scorer.rankable]]
        # The ranks among which the items are divided, and those that hold one copy of the same items.
        self._holders = self.world.alone() if whole else self.world
        self._sharing = self.world.node if whole and self.world.device.type == "cpu" else ALONE
        self.own_items = self._holders.share(self.items)
        self.item_index = scorer.item_index(self.own_items, self.mode, self._sharing) if scorer.model.specs else None
        if self.world.size > 1:
            # All ranks count together, but later only some may need the fallback.
            _ = self._recent_counts
        self.user_free_scores = scorer.user_free_scores(self.items, self.mode)

    def dialed(self, popularity: float) -> "Ranker":
        """Adds popularity × log(1 + recent count) to the scores, or to their logarithm where the link is positive."""
        if not popularity or self.item_index is None:
            return self
        moved = copy.copy(self)
        moved.__dict__.pop("fallback", None)
        shift = popularity * np.log1p(self._recent_counts)
        item_index, own, free = self.item_index, self._holders.share(shift), self.user_free_scores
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

    def boosted(self, sql: str | None) -> "Ranker":
        """Adds the rule `boost` to the scores. Counts would drown it, so the fallback adds it to their log."""
        if not sql:
            return self
        boosts = rules.boosts(self.history.dataset, sql)
        moved, index, free = copy.copy(self), self.item_index, self.user_free_scores
        moved.__dict__.pop("fallback", None)
        moved.user_free_scores = boosts[self.items] + (np.log1p(self._recent_counts) if free is None else free)
        if index is not None:
            bias = boosts[self.own_items] + (0 if index.bias is None else index.bias)
            moved.item_index = dataclasses.replace(index, bias=bias)
        return moved

    def alone(self) -> "Ranker":
        """One that this rank calls by itself, with users of its own."""
        if self.world.size == 1:
            return self
        assert self._holders.size == 1
        if self.item_index is not None:
            self.item_index.pack(self._sharing)
        own = copy.copy(self)
        own.world = self._holders
        return own

    def as_logs(self, scores: Tensor) -> Tensor:
        """Personal scores as log-chances, up to a constant for each user. Counts and products are chances already."""
        if self.item_index is not None and self.item_index.link == "identity":
            return scores
        return scores.clamp(min=1e-30).log().where(scores > -torch.inf, -torch.inf)

    @cached_property
    def directions(self) -> topk.ItemIndex:
        """Of this rank's own items, so that a score is a cosine."""
        if self.item_index is None:
            raise UserError("this run's method has no item vectors to compare")
        vectors = normalize(self.item_index.vectors[:, : self.scorer.method.compared_width])
        return dataclasses.replace(self.item_index, vectors=vectors, link="identity", scale=None, bias=None)

    def nearest(self, directions: Tensor, k: int, mask: PairTerms) -> tuple[np.ndarray, np.ndarray]:
        """This rank's items with the highest cosines, and those, padded with −1 and −inf."""
        columns, cosines = self.directions.best(directions, min(k, len(self.own_items)), [mask])
        return self._item_of_column[columns.cpu().numpy()], cosines.cpu().numpy()

    @cached_property
    def columns(self) -> np.ndarray:
        """Each item's place in `items`, or −1. The extra place is for the item −1."""
        return places_of(self.items, len(self.scorer.places))

    @cached_property
    def explainer(self) -> Explainer:
        scorer, index = self.scorer, self.item_index
        assert scorer.blend is not None and index is not None
        return Explainer(scorer.blend, scorer.pick, index.host_vectors, self.columns, scorer.recent_counts)

    @cached_property
    def fallback(self) -> FixedRanker:
        scores = self._recent_counts if self.user_free_scores is None else self.user_free_scores
        return FixedRanker(self.history, self.world, self.items, scores)

    def top(
        self,
        users: np.ndarray,
        k: int,
        masked: Sequence[str],
        extra: UserHistories | None = None,
        left_out: UserHistories | None = None,
    ) -> Lists:
        """Lists for this rank's share of `users`, without what they have seen in the `masked` splits or in `left_out`.

        `extra` has liked rows of theirs that come after the model's own.
        """
        if self.world.size > self._holders.size:
            if self.item_index is not None:
                self.item_index.pack(self._sharing)
            own = self.world.share(np.arange(len(users)))
            users, extra, left_out = users[own], taken(extra, own), taken(left_out, own)
        k, (personal, extra), world = min(k, len(self.items)), self.personal(users, extra), self._holders
        ranked = personal & (self.item_index is not None)
        if 0 < len(rows := ranked.nonzero()[0]) == len(users):
            return Lists(*self._merge(*self._best(users, k, masked, extra, left_out), ranked), ~world.share(personal))
        own = world.share(ranked)
        items, scores = np.empty((len(own), k), np.int64), np.empty((len(own), k))
        if len(rows):
            found = self._best(users[rows], k, masked, taken(extra, rows), taken(left_out, rows))
            items[own], scores[own] = self._merge(*found, ranked)
        rows = world.share(np.arange(len(users)))[~own]
        items[~own], scores[~own], _ = self.fallback.lists_for(users[rows], k, masked, taken(left_out, rows))
        return Lists(items, scores, ~world.share(personal))

    def top_of_one(
        self, user: int, k: int, masked: Sequence[str], extra: UserHistories | None, left_out: UserHistories | None
    ) -> Lists:
        """`top` without what many users and ranks need, which is a fifth of a request. `extra` is of rankable items."""
        users, scorer, index = np.array([user]), self.scorer, self.item_index
        history = extra
        if 0 <= user < self.history.num_users:
            history = self.history.of_users(users).followed_by(extra) if extra else self.history.of_users(users)
        if history is None or not (scorer.takes_arrays and index and index.pack()):
            return self.top(users, k, masked, extra, left_out)
        vectors, terms = scorer.terms_of_one(history)
        terms += masks_of(self.history, users, masked if user >= 0 else (), left_out)
        columns, scores = index.scanned(vectors, min(k, len(self.items)), terms)
        return Lists(self._item_of_column[columns], scores, np.zeros(1, bool))

    def personal(self, users: np.ndarray, extra: UserHistories | None) -> tuple[np.ndarray, UserHistories | None]:
        """Who has a row that the model can use, and those rows of `extra`."""
        if extra is None or self.item_index is None:
            return _is_warm(users, self.history), extra
        extra = extra.where(self.scorer.is_rankable[extra.items])
        return _is_warm(users, self.history) | (extra.offsets[1:] > extra.offsets[:-1]), extra

    def pair_scores(
        self, users: np.ndarray, rows: np.ndarray, items: np.ndarray, extra: UserHistories | None = None
    ) -> np.ndarray:
        """On every rank, the score of each (row of `users`, item); −inf for an item that is not ranked."""
        scores = self.fallback.pair_scores(users, rows, items)
        warm, extra = self.personal(users, extra)
        if self.item_index is None or not warm[rows].any():
            return scores
        personal, found = warm[rows] & (scores > -np.inf), np.zeros(len(items))
        asking = np.unique(rows[warm[rows]])
        if len(asking := self.world.share(asking) if self.scorer.divides_users else asking):
            vectors, terms = self.scorer.user_terms(users[asking], self.mode, taken(extra, asking))
            columns = self.item_index.column_of_item[items]
            if (own := personal & (columns >= 0) & (rows >= asking[0]) & (rows <= asking[-1])).any():
                places = asking.searchsorted(rows[own]), columns[own]
                pairs = (torch.from_numpy(each).to(vectors.device, torch.int64) for each in places)
                found[own] = self.item_index.pair_scores(vectors, next(pairs), next(pairs), terms).cpu().numpy()
        return np.where(personal, self.world.sum(found), scores)

    def _best(
        self,
        users: np.ndarray,
        k: int,
        masked: Sequence[str],
        extra: UserHistories | None,
        left_out: UserHistories | None,
    ) -> tuple[Tensor, Tensor]:
        assert self.item_index is not None
        # Reads are collective, so ranks must cut alike, whatever their numbers of threads.
        step = _USERS_FOR_A_THREAD * (torch.get_num_threads() if self._holders.size == 1 else self._holders.size)
        if len(users) > step and self.world.device.type == "cpu":
            parts = np.split(np.arange(len(users)), range(step, len(users), step))
            found = [self._best(users[part], k, masked, taken(extra, part), taken(left_out, part)) for part in parts]
            return torch.cat([columns for columns, _ in found]), torch.cat([scores for _, scores in found])
        vectors, terms = self.scorer.user_terms(users, self.mode, extra)
        return self.item_index.best(vectors, k, terms + masks_of(self.history, users, masked, left_out))

    @cached_property
    def _recent_counts(self) -> np.ndarray:
        counts = self.scorer.recent_counts
        return np.append(counts, 0)[self.items.clip(max=len(counts))]

    @cached_property
    def _item_of_column(self) -> np.ndarray:
        return np.append(self.own_items, -1)

    def _merge(self, columns: Tensor, scores: Tensor, warm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """On the host, the items and scores of this rank's share of the `warm` users."""
        world, k = self._holders, columns.shape[1]
        if world.size == 1:
            return self._item_of_column.take(columns.cpu().numpy()), scores.cpu().numpy()
        items = torch.from_numpy(self._item_of_column).to(columns.device)[columns]
        counts = [int(share.sum()) for share in np.array_split(warm, world.size)]
        own = counts[world.rank]

        def from_all_ranks(values: Tensor) -> Tensor:
            received = world.exchange(values, counts, [own] * world.size)
            return received.reshape(world.size, own, k).swapaxes(0, 1).reshape(own, world.size * k)

        # Ranks hold successive ranges of `self.items`, so their order breaks ties as one rank would.
        items, scores = topk.keep_best(from_all_ranks(items), from_all_ranks(scores), k)
        return items.cpu().numpy(), scores.cpu().numpy()


def _is_warm(users: np.ndarray, history: History) -> np.ndarray:
    return (users >= 0) & (users < history.num_users)


def taken(histories: UserHistories | None, rows: np.ndarray) -> UserHistories | None:
    return histories if histories is None or len(rows) == len(histories) else histories.take(rows)


def masks_of(
    history: History, users: np.ndarray, splits: Sequence[str], left_out: UserHistories | None
) -> list[PairTerms]:
    masks = [] if left_out is None else [PairTerms.masking(left_out.offsets, left_out.items)]
    if not (len(users) and splits) or (last := users.max()) < 0:
        return masks
    is_range = users[0] >= 0 and (len(users) == 1 or (np.diff(users) == 1).all())
    for split in splits:
        offsets, items = history.dataset.indexes[split].seen_lists
        if is_range:
            offsets = offsets[users[0] : last + 2]
            offsets, items = offsets - offsets[0], items[offsets[0] : offsets[-1]]
        else:
            lengths = (offsets[users + 1] - offsets[users]) * (users >= 0)
            offsets, items = offsets_of(lengths), items[spread(offsets[users], lengths)[1]]
        if len(items):
            masks.append(PairTerms.masking(offsets, items))
    return masks
