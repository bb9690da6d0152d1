"""A loaded run, for Python callers."""

import bisect
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor
from torch.nn.functional import normalize

from distrib import files
from distrib.data.user_histories import UserHistories
from distrib.errors import UserError
from distrib.models.scoring import PairTerms
from distrib.options import build
from distrib.parallel.world import World, choose_device
from distrib.ranking.ranker import Ranker
from distrib.ranking.topk import ItemIndex
from distrib.runs.run import Run
from distrib.serving.options import RankingOptions
from distrib.serving.served import Served

Id = str | int
Filter = tuple[str, ...] | None
# Each holds a copy of the item vectors.
_RANKERS_KEPT = 4


@dataclass(frozen=True)
class Ranking:
    """Items with the log's own ids, best first."""

    items: list[Id]
    scores: list[float]
    fallback: bool = False  # the model never trained on the user, so the list is not personal


class Recommender:
    """Gives the lists of `popshift recommend`, and takes its options. Ids are the log's: 7 is "7" but not "007"."""

    def __init__(self, run: str | os.PathLike[str], device: str = "cpu") -> None:
        device = build(RankingOptions, {"device": device}).device
        self.path = files.location_of(run)
        finished = Run.finished(self.path)
        self.method: str = finished.options.method.name
        self.metrics: dict[str, Any] = finished.metrics
        self._served = Served(finished, World(choose_device(device)))
        self.modes: tuple[str, ...] = self._served.scorer.method.modes
        self._users, self._items = _Codes(self._served.user_ids), _Codes(self._served.item_ids)
        self._item_ids = self._served.item_ids.to_numpy(zero_copy_only=False)
        self._ranker = lru_cache(_RANKERS_KEPT)(self._make_ranker)
        self._denied = lru_cache(_RANKERS_KEPT)(self._make_denied)
        self._directions = lru_cache(1)(self._make_directions)

    def __repr__(self) -> str:
        dataset = self._served.dataset
        return f"<Recommender {self.method}: {dataset.num_users:,} users, {dataset.num_items:,} items, {self.path}>"

    def recommend(
        self,
        user: Id,
        k: int = 20,
        *,
        mode: str | None = None,
        popularity: float = 0.0,
        items: Iterable[Id] | None = None,
        exclude_items: Iterable[Id] | None = None,
        exclude: Sequence[str] | None = None,
    ) -> Ranking:
        """One user's top items. The first call with a mode or a dial prepares it, and later ones are fast."""
        filters = _texts("items", items), _texts("exclude_items", exclude_items)
        code, k, masked = self._users.find(user), _checked(k), self._served.masked(exclude)
        denied = self._denied(*filters)
        left_out = UserHistories(np.array([0, len(denied)]), denied)
        lists = self._ranker(mode, popularity, None, None).top(np.array([code]), k, masked, None, left_out)
        listed = lists.items[0] >= 0
        return self._ranking(lists.items[0, listed], lists.scores[0, listed], bool(lists.fallback[0]))

    def recommend_many(
        self,
        users: Iterable[Id] | None = None,
        k: int = 20,
        *,
        mode: str | None = None,
        popularity: float = 0.0,
        items: Iterable[Id] | None = None,
        exclude_items: Iterable[Id] | None = None,
        exclude: Sequence[str] | None = None,
    ) -> pa.Table:
        """The columns user_id, item_id, rank, score and fallback, for these users or for all of the log's."""
        served = self._served
        ranker = self._ranker(mode, popularity, _texts("items", items), _texts("exclude_items", exclude_items))
        ids, codes = served.find_users(_texts("users", users))
        tables = [table for _, table in served.tables(ranker, ids, codes, _checked(k), served.masked(exclude))]
        return pa.concat_tables(tables) if tables else served.schema(ids).empty_table()

    def similar_items(
        self, item: Id, k: int = 20, *, items: Iterable[Id] | None = None, exclude_items: Iterable[Id] | None = None
    ) -> Ranking:
        """The other items whose vectors have the highest cosine with this one's."""
        directions, code = self._directions(), self._items.find(item)
        vectors = directions.vectors
        if not 0 <= code < len(vectors):
            reason = "is not in the log" if code < 0 else "has no liked row that the model trained on"
            raise UserError(f"the item {item!r} {reason}, so it has no vector")
        left_out = np.append(self._denied(_texts("items", items), _texts("exclude_items", exclude_items)), code)
        return self._best(directions, vectors[code : code + 1], _checked(k), left_out, [])

    def _make_ranker(self, mode: str | None, popularity: float, items: Filter, exclude_items: Filter) -> Ranker:
        popularity = build(RankingOptions, {"popularity": float(popularity)}).popularity
        return self._served.ranker(mode, popularity, self._served.allowed(items, exclude_items))

    def _make_directions(self) -> ItemIndex:
        item_index = self._ranker(None, 0.0, None, None).item_index
        if item_index is None:
            raise UserError(f"method={self.method} has no item vectors to compare")
        return replace(item_index, vectors=normalize(item_index.vectors), link="identity", scale=None, bias=None)

    def _make_denied(self, items: Filter, exclude_items: Filter) -> np.ndarray:
        allowed = self._served.allowed(items, exclude_items)
        return np.empty(0, np.int64) if allowed is None else np.flatnonzero(~allowed)

    def _best(self, index: ItemIndex, vector: Tensor, k: int, denied: np.ndarray, masks: list[PairTerms]) -> Ranking:
        masks = [*masks, PairTerms.masking(np.array([0, len(denied)]), denied)]
        columns, scores = (each.cpu().numpy()[0] for each in index.best(vector, min(k, len(index.vectors)), masks))
        return self._ranking(columns[columns >= 0], scores[columns >= 0])

    def _ranking(self, items: np.ndarray, scores: np.ndarray, fallback: bool = False) -> Ranking:
        return Ranking(self._item_ids[items].tolist(), scores.tolist(), fallback)


class _Codes:
    """Finds one id by bisection; a dict of every id would take gigabytes on a large log."""

    def __init__(self, ids: pa.Array) -> None:
        text = ids.cast(pa.large_string())
        self._order = pc.sort_indices(text).to_numpy()
        _, offsets, characters = text.take(self._order).buffers()
        self._offsets, self._characters = memoryview(offsets).cast("q"), characters.to_pybytes()

    def find(self, id: Id) -> int:
        """Its code, or −1."""
        wanted, count = _text(id).encode(), len(self._order)
        place = bisect.bisect_left(range(count), wanted, key=self._at)
        return int(self._order[place]) if place < count and self._at(place) == wanted else -1

    def _at(self, place: int) -> bytes:
        return self._characters[self._offsets[place] : self._offsets[place + 1]]


def _text(id: Any) -> str:
    # Anything else, such as 7.0 or a list, would pass for an unknown id and get the fallback.
    if isinstance(id, pa.Scalar):
        id = id.as_py()
    if isinstance(id, bool) or not isinstance(id, str | int | np.integer):
        raise UserError(f"an id is text or a whole number, not a {type(id).__name__}")
    return str(id)


def _texts(name: str, ids: Iterable[Id] | None) -> Filter:
    if ids is not None and (isinstance(ids, str) or not isinstance(ids, Iterable)):
        raise UserError(f"{name}= takes a list of ids, such as [{ids!r}]")
    return None if ids is None else tuple(map(_text, ids))


def _checked(k: int) -> int:
    if not isinstance(k, int | np.integer) or k < 1:
        raise UserError(f"k={k!r} must be a whole number of at least 1")
    return int(k)
