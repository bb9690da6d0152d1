"""Some users' scores of all of a ranker's items. Their side is worked out once, however often they are asked for."""

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce

import numpy as np
import torch
from torch import Tensor

from distrib.data.user_histories import UserHistories
from distrib.kernels.cpu import listed
from distrib.models.scoring import PairTerms
from distrib.models.signals.credit import terms_at
from distrib.ranking.ranker import Ranker
from distrib.ranking.topk import ItemIndex, linked

_SCORES_AT_ONCE = 1 << 22


class UserScores:
    """An item's column is its place in `ranker.items`. The ranker must be `alone`."""

    def __init__(
        self,
        ranker: Ranker,
        users: np.ndarray,
        extra: UserHistories | None,
        masks: Sequence[PairTerms],
        is_personal: bool,
        explained: bool = False,
    ) -> None:
        """Where they are not `personal`, these are the fallback's scores."""
        self._ranker, self._users, self._masks, scorer = ranker, users, list(masks), ranker.scorer
        self._own_index = ranker.item_index if is_personal else None
        self._rows = scorer.history_rows(users, extra) if explained and self._own_index else None
        self._vectors, self._terms = torch.zeros(len(users), 1, device=ranker.world.device), list[PairTerms]()
        if self._own_index:
            self._vectors, self._terms = scorer.user_terms(users, ranker.mode, extra, self._rows)

    def best(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Columns and scores [users, k], padded with −1 and −inf."""
        if self._own_index:
            columns, scores = self._own_index.best(self._vectors, k, self._terms + self._masks)
            return columns.cpu().numpy(), scores.cpu().numpy()
        masks = [UserHistories(each.offsets, each.items) for each in self._masks]
        lists = self._ranker.fallback.lists_for(
            self._users, k, (), reduce(UserHistories.followed_by, masks) if masks else None
        )
        return np.where(lists.items >= 0, self._ranker.columns[lists.items], -1), lists.scores

    def at(self, bounds: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Of user u's distinct `columns` [bounds[u], bounds[u + 1])."""
        index, dots = self._index, np.empty(len(columns))
        vectors = self._vectors.contiguous().cpu().numpy(), index.host_vectors
        listed.run(listed.dots, len(self._users), bounds, columns, *vectors, 0, dots)
        (scale, bias), items = index.host_terms, self._ranker.items[columns].astype(np.int64)
        terms = terms_at(bounds, items, self._host_terms + self._masks, len(index.column_of_item))
        return scale[columns] * linked(torch.from_numpy(dots), index.link).numpy() + bias[columns] + terms

    def of_all(self, rows: np.ndarray, dtype: torch.dtype) -> Iterator[tuple[np.ndarray, Tensor]]:
        """In turn, some of these users' places and their scores [users, columns]."""
        step = max(_SCORES_AT_ONCE // len(self._ranker.items), 1)
        for some in (rows[start : start + step] for start in range(0, len(rows), step)):
            lists = (
                UserHistories(*each[:2], weights=each.values).take(some) for each in self._host_terms + self._masks
            )
            terms = [PairTerms(each.offsets, each.items, each.weights) for each in lists]
            yield some, self._index.all_scores(self._vectors[some], terms, dtype)

    @torch.no_grad()
    def why(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`Explainer.explain`. They must be personal and `explained`."""
        assert self._rows is not None
        return self._ranker.explainer.explain(self._rows, self._host_terms, items)

    @cached_property
    def _index(self) -> ItemIndex:
        if self._own_index:
            return self._own_index
        ranker, items = self._ranker, self._ranker.items
        scores = ranker.fallback.pair_scores(items, items, items)
        return ItemIndex(self._vectors.new_zeros(len(items), 1), "identity", None, scores, ranker.columns)

    @cached_property
    def _host_terms(self) -> list[PairTerms]:
        return [each.on_host() for each in self._terms]
