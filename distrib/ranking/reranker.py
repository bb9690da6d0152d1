"""Lists that obey a shop's rules, and their explanations. They are picked from a longer list of the ranker's."""

from collections.abc import Sequence

import numpy as np
import torch

from distrib.data.blocks import ranges_of, run_starts
from distrib.data.history import History
from distrib.data.user_histories import UserHistories
from distrib.kernels.cpu import picks
from distrib.models.scoring import PairTerms
from distrib.ranking.ranker import Lists, Ranker, masks_of, taken
from distrib.ranking.rules import Caps, Rules
from distrib.ranking.user_scores import UserScores

# How many times longer than the list its pool is, and the least. Diversity chooses within the pool.
_DEPTH, _SHORTEST_POOL = 3, 60
# A user's vectors and pair terms take as much memory as so many rows of a history.
_ROWS_A_USER = 200


class Reranker:
    """All ranks call its functions together, with the same users, and each works on its own share of them."""

    def __init__(
        self, ranker: Ranker, rules: Rules, caps: Caps, known: History, candidates: UserHistories | None = None
    ) -> None:
        """`ranker` has the boost in its scores. `known` says what each user has had. `candidates` are by user code."""
        self.history, self.world, self.items = ranker.history, ranker.world, ranker.items
        self._ranker, self._rules, self._known, self._candidates = ranker.alone(), rules, known, candidates
        self._caps = caps.groups.take(self.items, 0), caps.limits
        self._directions = ranker.directions.host_vectors if rules.diversity else np.empty((0, 0), np.float32)

    def top(
        self,
        users: np.ndarray,
        k: int,
        masked: Sequence[str],
        extra: UserHistories | None = None,
        left_out: UserHistories | None = None,
    ) -> Lists:
        """As `Ranker.top`."""
        among = None if self._candidates is None else self._candidates.take(users)
        return self.explained(users, k, masked, extra, left_out, among, explain=False)[0]

    def explained(
        self,
        users: np.ndarray,
        k: int,
        masked: Sequence[str],
        extra: UserHistories | None,
        left_out: UserHistories | None,
        among: UserHistories | None,
        explain: bool,
    ) -> tuple[Lists, np.ndarray]:
        """With `among`, each user's list has only their items of it.

        The array [2, users, k] is that of `Explainer.explain`, and −1 wherever nothing is explained.
        """
        ranker, k, own = self._ranker, min(k, len(self.items)), self.world.share(np.arange(len(users)))
        users, extra, left_out, among = users[own], taken(extra, own), taken(left_out, own), taken(among, own)
        personal, extra = ranker.personal(users, extra)
        lists = Lists(np.empty((len(users), k), np.int64), np.empty((len(users), k)), ~personal)
        why, explain = np.full((2, len(users), k * explain), -1), explain and ranker.scorer.blend is not None
        lengths = self.history.user_counts.take(users, mode="clip") + (0 if extra is None else extra.lengths)
        sizes = (lengths * max(k // 20, 1) + _ROWS_A_USER) // (2 * torch.get_num_threads()) + 1
        for is_personal in (True, False):
            group = np.flatnonzero(personal == is_personal)
            for rows in (group[part] for part in ranges_of(sizes[group]) if len(group)):
                new_rows = taken(extra, rows)
                masks = masks_of(self.history, users[rows], masked, taken(left_out, rows))
                masks += self._had(users[rows], new_rows) if self._rules.only == "new" else []
                scores = UserScores(ranker, users[rows], new_rows, masks, is_personal, explain)
                columns, lists.scores[rows] = self._lists(scores, k, self._only(users[rows], new_rows, among, rows))
                lists.items[rows] = items = np.where(columns >= 0, self.items[columns], -1).astype(np.int64)
                if explain and is_personal:
                    why[:, rows] = scores.why(items)
        return lists, why

    def _lists(self, scores: UserScores, k: int, among: UserHistories | None) -> tuple[np.ndarray, np.ndarray]:
        """Columns and scores [users, k]."""
        is_picked, count = self._rules.at_most or self._rules.diversity, len(self.items)
        depth = min(max(_DEPTH * k, _SHORTEST_POOL), count) if is_picked else k

        def picked(offsets: np.ndarray, columns: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rules = self._caps, self._directions, float(self._rules.diversity)
            return picks.picked(offsets, columns.ravel(), found.ravel(), k, depth, *rules)

        if among is not None:
            return picked(among.offsets, among.items, scores.at(among.offsets, among.items))
        pool = scores.best(depth)
        if not is_picked:
            return pool
        lists = picked(np.arange(len(pool[0]) + 1) * depth, *pool)
        # A list can be short only because the caps have closed all of its pool.
        short = np.flatnonzero((lists[0][:, -1] < 0) & (pool[0][:, -1] >= 0) & (depth < count))
        for rows, found in scores.of_all(short, torch.float64):
            again = picked(np.arange(len(rows) + 1) * count, np.arange(count), found.cpu().numpy())
            lists[0][rows], lists[1][rows] = again
        return lists

    def _had(self, users: np.ndarray, extra: UserHistories | None) -> list[PairTerms]:
        """Every item that each user has a row of, liked or not."""
        found = [UserHistories(index.user_offsets, index.items).take(users) for index in self._known.indexes]
        return [PairTerms.masking(each.offsets, each.items) for each in (*found, *filter(None, [extra]))]

    def _only(
        self, users: np.ndarray, extra: UserHistories | None, candidates: UserHistories | None, rows: np.ndarray
    ) -> UserHistories | None:
        """The only columns that each user may have, ascending."""
        keys = None if candidates is None else self._keys([candidates.take(rows)])
        if self._rules.only == "again":
            own = self._keys([self._known.of_users(users), *filter(None, [extra])])
            keys = own if keys is None else np.intersect1d(keys, own, assume_unique=True)
        return None if keys is None else UserHistories(keys.searchsorted(np.arange(len(users) + 1) << 32), keys % 2**32)

    def _keys(self, lists: Sequence[UserHistories]) -> np.ndarray:
        """Of the distinct pairs of a user's place and a column. A column of −1 makes a key negative."""
        keys = np.sort(np.concatenate([each.owners << 32 | self._ranker.columns[each.items] for each in lists]))
        return keys[keys >= 0][run_starts(keys[keys >= 0])]
