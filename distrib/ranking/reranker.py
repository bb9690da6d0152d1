"""Lists that obey a shop's rules. They are picked, one place at a time, from a longer list of the ranker's."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distrib.data.blocks import offsets_of, run_starts
from distrib.data.history import History
from distrib.data.user_histories import UserHistories
from distrib.ranking.ranker import Lists, Ranker, masks_of
from distrib.ranking.rules import Caps, Rules

# How many times longer than the list its pool is, and the least. Diversity chooses within the pool.
_DEPTH, _SHORTEST_POOL = 3, 60
# So many numbers stay in a core's cache while a pool's vectors are compared.
_CACHED_NUMBERS, _SCORES_AT_ONCE = 1 << 20, 1 << 23


class _Asked(NamedTuple):
    users: np.ndarray
    extra: UserHistories | None
    left_out: UserHistories | None
    among: UserHistories | None  # each user's only items

    def take(self, rows: np.ndarray) -> "_Asked":
        return _Asked(self.users[rows], *(None if each is None else each.take(rows) for each in self[1:]))

    def without(self, more: UserHistories) -> "_Asked":
        return self._replace(left_out=more if self.left_out is None else self.left_out.followed_by(more))


class Reranker:
    """All ranks call its functions together, with the same users, and each works on its own share of them."""

    def __init__(
        self, ranker: Ranker, rules: Rules, caps: Caps | None, known: History, candidates: UserHistories | None = None
    ) -> None:
        """`ranker` has the boost in its scores. `known` says what each user has had. `candidates` are by user code."""
        self._candidates = candidates
        self.history, self.world, self.items = ranker.history, ranker.world, ranker.items
        self._ranker, self._rules, self._caps, self._known = ranker.alone(), rules, caps, known
        self._directions = ranker.directions if rules.diversity else None

    def top(
        self,
        users: np.ndarray,
        k: int,
        masked: Sequence[str],
        extra: UserHistories | None = None,
        left_out: UserHistories | None = None,
        among: UserHistories | None = None,
    ) -> Lists:
        """As `Ranker.top`. With `among`, each user's list has only their items of it."""
        among = among if self._candidates is None else self._candidates.take(users)
        k, asked = min(k, len(self.items)), _Asked(users, extra, left_out, among)
        if self.world.size > 1:
            asked = asked.take(self.world.share(np.arange(len(users))))
        asked = self._only(asked)
        if not (self._caps or self._rules.diversity) or not len(asked.users):
            return self._pool(asked, k, masked)
        depth = min(max(_DEPTH * k, _SHORTEST_POOL), len(self.items))
        pool = self._pool(asked, depth, masked)
        lists = self._picked(pool, k)
        # A list can be short only because the caps have closed all of its pool.
        short = np.flatnonzero((lists.items[:, -1] < 0) & (pool.items[:, -1] >= 0) & (depth < len(self.items)))
        longest = len(self.items) if asked.among is None else int(asked.among.lengths.max())
        for rows in _chunks(short, _SCORES_AT_ONCE // max(longest, 1)):
            self._fill(lists, rows, asked.take(rows), masked, longest)
        return lists

    def _fill(self, lists: Lists, rows: np.ndarray, asked: _Asked, masked: Sequence[str], longest: int) -> None:
        """Goes on with these lists, by score alone, from all the items that their users may have."""
        assert self._caps
        if asked.among is None:
            scores = self._ranker.all_scores(asked.users, masked, asked.extra, asked.left_out).cpu().numpy()
            members = self._caps.members(self.items)
            pools = [(self.items, own, members) for own in scores]
        else:
            found = self._pool(asked, longest, masked)
            pools = [(items, own, self._caps.members(items)) for items, own in zip(*found[:2], strict=True)]
        for row, pool in zip(rows, pools, strict=True):
            self._caps.fill(lists.items[row], lists.scores[row], *pool)

    def _only(self, asked: _Asked) -> _Asked:
        if self._rules.only == "new":
            asked = asked.without(_pairs_of(self._known, asked.users))
            return asked if asked.extra is None else asked.without(asked.extra)
        if self._rules.only == "again":
            own = self._known.of_users(asked.users)
            own = own if asked.extra is None else own.followed_by(asked.extra)
            return asked._replace(among=own if asked.among is None else _common(own, asked.among))
        return asked

    def _pool(self, asked: _Asked, k: int, masked: Sequence[str]) -> Lists:
        ranker, (users, extra, left_out, among) = self._ranker, asked
        if among is None:
            return ranker.top(users, k, masked, extra, left_out)
        keys = np.sort(_keys(among))
        keys = keys[run_starts(keys)]
        for mask in masks_of(self.history, users, masked, left_out):
            keys = keys[~_is_among(keys, _keys(UserHistories(mask.offsets, mask.items)))]
        rows, items = np.divmod(keys, 1 << 32)
        scores = ranker.pair_scores(users, rows, items, extra)
        order = np.lexsort((ranker.scorer.places[items], -scores, rows))
        places = np.arange(len(rows)) - rows.searchsorted(rows)
        kept = (places < k) & (scores[order] > -np.inf)
        lists = Lists(
            np.full((len(users), k), -1), np.full((len(users), k), -np.inf), ~ranker.personal(users, extra)[0]
        )
        lists.items[rows[kept], places[kept]], lists.scores[rows[kept], places[kept]] = (
            items[order[kept]],
            scores[order[kept]],
        )
        return lists

    def _picked(self, pool: Lists, k: int) -> Lists:
        width = 16 if self._directions is None else self._directions.vectors.shape[1]
        chunks = _chunks(np.arange(len(pool.items)), _CACHED_NUMBERS // (pool.items.shape[1] * width))
        places = np.concatenate([self._places(pool.items[rows], pool.scores[rows], k) for rows in chunks])
        items, scores = np.take_along_axis(pool.items, places, 1), np.take_along_axis(pool.scores, places, 1)
        return Lists(np.where(places >= 0, items, -1), np.where(places >= 0, scores, -np.inf), pool.fallback)

    def _places(self, items: np.ndarray, scores: np.ndarray, k: int) -> np.ndarray:
        """Each next place goes to the highest (1 − d) · score − d · likeness that the caps allow.

        The score runs from 0 to 1 over the pool, and the likeness is the highest cosine with an item above.
        """
        rows, is_item, diversity = np.arange(len(items)), items >= 0, self._rules.diversity
        gains, likeness = np.where(is_item, -np.arange(items.shape[1]), -np.inf), np.zeros(items.shape, np.float32)
        if self._directions is not None:
            lowest = scores.min(1, keepdims=True, where=is_item, initial=np.inf)
            above = np.subtract(scores, lowest, out=np.zeros(items.shape), where=is_item)
            gains[is_item] = ((1 - diversity) * above / above.max(1, keepdims=True).clip(1e-30))[is_item]
            vectors = self._directions.vectors[self._directions.column_of_item[items]].cpu().numpy()
        if self._caps:
            groups = self._caps.groups[items]
            room = self._caps.limits[groups]
        places = np.full((len(items), k), -1)
        for place in range(k):
            best = (gains - diversity * likeness).argmax(1)
            places[:, place] = np.where(gains[rows, best] > -np.inf, best, -1)
            gains[rows, best] = -np.inf
            if self._caps:
                for group in groups[rows, best].T:
                    room -= groups == group[:, None, None]
                gains[(room <= 0).any(2)] = -np.inf
            if self._directions is not None:
                np.maximum(likeness, (vectors @ vectors[rows, best, :, None])[..., 0], out=likeness)
        return places


def _chunks(rows: np.ndarray, size: int) -> list[np.ndarray]:
    size = max(size, 1)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _pairs_of(history: History, users: np.ndarray) -> UserHistories:
    """Every item that each user has a row of, liked or not."""
    found = [UserHistories(index.user_offsets, index.items).take(users) for index in history.indexes]
    return functools.reduce(UserHistories.followed_by, found)


def _keys(lists: UserHistories) -> np.ndarray:
    return lists.owners << 32 | lists.items


def _is_among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.isin` takes ten times as long."""
    others = np.sort(np.append(others, 2**62))
    return others[others.searchsorted(keys)] == keys


def _common(left: UserHistories, right: UserHistories) -> UserHistories:
    kept = _is_among(_keys(left), _keys(right))
    return UserHistories(offsets_of(kept)[left.offsets], left.items[kept])
