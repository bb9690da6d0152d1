"""A loaded run, for Python callers."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, TypedDict, Unpack

import numpy as np
import pyarrow as pa

from distrib import files
from distrib.data.user_histories import UserHistories
from distrib.errors import UserError
from distrib.models.scoring import PairTerms
from distrib.options import build
from distrib.parallel.world import World, choose_device
from distrib.ranking.ranker import Ranker
from distrib.ranking.rules import Rules
from distrib.runs.run import loaded
from distrib.serving.audience import audience_table
from distrib.serving.id_finder import IdFinder
from distrib.serving.new_rows import history_of
from distrib.serving.options import RankingOptions
from distrib.serving.packed import PackedRun
from distrib.serving.related import RelatedChoice, related_tables
from distrib.serving.served import Served

Id = str | int
Filter = tuple[str, ...] | None
# Each holds a copy of the item vectors.
_RANKERS_KEPT = 4
_FILTERS_KEPT, _ITEMS_KEPT = 64, 65536
_NO_RULES = Rules()
_TYPES: dict[str, tuple[Any, str]] = {
    "mode": (str | None, "a name"),
    "popularity": (Hashable, "a number"),
    "items_where": (str | None, "an SQL condition as text"),
    "exclude": (None | Iterable, "a list of splits"),
    "explain": (int | np.bool_, "True or False"),
}


class RuleKeywords(TypedDict, total=False):
    only: Literal["new", "again"] | None
    boost: str | None
    at_most: Mapping[str, int] | None
    diversity: float


@dataclass(frozen=True)
class Ranking:
    """Items with the log's own ids, best first."""

    items: list[Id]
    scores: list[float]
    fallback: bool = False  # the model knows no item that the user liked, so the list is not personal
    skipped: int = 0  # items of `history` that the model does not know
    # With `explain`, for each item:
    reason: list[str | None] | None = None
    because_of: list[Id | None] | None = None


class Recommender:
    """Gives the lists of `popshift recommend`, and takes its options. Ids are the log's: 7 is "7" but not "007"."""

    def __init__(self, run: str | os.PathLike[str] | files.S3Path, device: str = "cpu") -> None:
        device = build(RankingOptions, {"device": device}).device
        self.path, self._device = files.location_of(run), device
        self._served, self.metrics = loaded(
            self.path, lambda own: (Served(own, World(choose_device(device))), own.metrics)
        )
        self.method: str = self._served.run.options.method.name
        self.modes: tuple[str, ...] = self._served.scorer.method.modes
        self._users = IdFinder(self._served.user_ids)
        self._find_item = lru_cache(_ITEMS_KEPT)(IdFinder(self._served.item_ids).find)
        self._item_ids = self._served.item_ids.to_numpy(zero_copy_only=False)
        self._ranker = lru_cache(_RANKERS_KEPT)(self._make_ranker)
        self._outside = lru_cache(_FILTERS_KEPT)(self._make_outside)
        self._excluded = lru_cache(_FILTERS_KEPT)(self._make_excluded)

    def __getstate__(self) -> tuple[PackedRun, files.Location, str]:
        return PackedRun.of(self._served.run), self.path, self._device

    def __setstate__(self, state: tuple[PackedRun, files.Location, str]) -> None:
        packed, path, device = state
        self._folder = packed.unpacked()
        Recommender.__init__(self, self._folder.name if packed.contents else packed.path, device)
        packed.check(self._served.run)
        self.path = path

    def __repr__(self) -> str:
        dataset = self._served.dataset
        return f"<Recommender {self.method}: {dataset.num_users:,} users, {dataset.num_items:,} items, {self.path}>"

    def recommend(
        self,
        user: Id | None = None,
        k: int = 20,
        history: Iterable[Id] | None = None,
        *,
        mode: str | None = None,
        popularity: float = 0.0,
        items: Iterable[Id] | None = None,
        exclude_items: Iterable[Id] | None = None,
        items_where: str | None = None,
        exclude: Sequence[str] | None = None,
        candidates: Iterable[Id] | None = None,
        explain: bool = False,
        **rules: Unpack[RuleKeywords],
    ) -> Ranking:
        """One user's top items. `history` is the items, oldest first, that they liked since the run's log ended.

        The first call with a mode, a dial or a boost prepares it, and later ones are fast.
        """
        _check_types(mode=mode, popularity=popularity, items_where=items_where, exclude=exclude, explain=explain)
        scorer, filters = self._served.scorer, (_texts("items", items), _texts("exclude_items", exclude_items))
        users = np.array([-1 if user is None else self._users.find(_text(user))])
        asked = [self._find_item(item) for item in _texts("history", history) or ()]
        known = [code for code in asked if scorer.is_rankable[code]]
        chosen = _rules_of(rules, candidates)
        liked, masked = history_of(scorer.history, known) if known else None, self._served.masked(exclude, chosen)
        denied = self._denied(*filters, items_where, known if masked else [])
        left_out = UserHistories(np.array([0, len(denied)]), denied) if len(denied) else None
        among = None
        if candidates is not None:
            codes = np.array([self._find_item(item) for item in _texts("candidates", candidates) or ()], np.int32)
            among = UserHistories.of_pairs(np.zeros_like(codes), codes, 1)
        ranker = self._ranker(mode, popularity, None, None, None, chosen.boost)
        if chosen is _NO_RULES and not explain:
            lists = ranker.top_of_one(users.item(), _checked(k), masked, liked, left_out)
        else:
            lists, why = self._served.lists(ranker, chosen, explain, users, _checked(k), masked, liked, left_out, among)
        ranking = self._ranking(lists.items[0], lists.scores[0], bool(lists.fallback[0]), len(asked) - len(known))
        if not ranking.items:
            self._served.allowed(*filters, items_where)  # a filter that leaves nobody anything is a mistake
        if explain:
            return replace(ranking, reason=why["reason"].to_pylist(), because_of=why["because_of"].to_pylist())
        return ranking

    def recommend_many(
        self,
        users: Iterable[Id] | None = None,
        k: int = 20,
        history: Any = None,
        *,
        mode: str | None = None,
        popularity: float = 0.0,
        items: Iterable[Id] | None = None,
        exclude_items: Iterable[Id] | None = None,
        items_where: str | None = None,
        exclude: Sequence[str] | None = None,
        candidates: Any = None,
        explain: bool = False,
        **rules: Unpack[RuleKeywords],
    ) -> pa.Table:
        """The columns user_id, item_id, rank, score and fallback, for these users, or else `history`'s, or else all.

        `history` is a log of rows that the run has not seen: a path, a data frame or a table. So is `candidates`.
        """
        _check_types(mode=mode, popularity=popularity, items_where=items_where, exclude=exclude, explain=explain)
        served, filters = self._served, (_texts("items", items), _texts("exclude_items", exclude_items))
        chosen = _rules_of(rules, candidates)
        ranker = self._ranker(mode, popularity, *filters, items_where, chosen.boost)
        named = served.users(_texts("users", users), None if history is None else served.read(history), candidates)
        tables = served.tables(ranker, chosen, named, _checked(k), served.masked(exclude, chosen), explain)
        return pa.concat_tables(table for _, table in tables)

    def related(
        self,
        kind: str,
        k: int = 20,
        *,
        items: Iterable[Id] | None = None,
        exclude_items: Iterable[Id] | None = None,
        items_where: str | None = None,
    ) -> pa.Table:
        """The table of `popshift related`: the pages of `items`, or of all."""
        choice = build(RelatedChoice, {"kind": kind, "k": k, "items_where": items_where})
        return pa.concat_tables(
            related_tables(self._served, choice, _texts("items", items), _texts("exclude_items", exclude_items))
        )

    def audience(self, items: Iterable[Id], k: int = 100) -> pa.Table:
        """The table of `popshift audience`."""
        return audience_table(self._served, _texts("items", items) or (), _checked(k))

    def similar_items(
        self,
        item: Id,
        k: int = 20,
        *,
        items: Iterable[Id] | None = None,
        exclude_items: Iterable[Id] | None = None,
        items_where: str | None = None,
    ) -> Ranking:
        """The other items whose vectors have the highest cosine with this one's."""
        _check_types(items_where=items_where)
        ranker, code = self._ranker(None, 0.0, None, None, None, None), self._find_item(_text(item))
        index = ranker.directions
        if code < 0 or (column := index.column_of_item[code]) < 0:
            reason = "is not in the log" if code < 0 else "has no liked row that the model trained on"
            raise UserError(f"the item {item!r} {reason}, so it has no vector")
        denied = self._denied(_texts("items", items), _texts("exclude_items", exclude_items), items_where, [code])
        mask = PairTerms.masking(np.array([0, len(denied)]), denied)
        found, cosines = ranker.nearest(index.vectors[column : column + 1], _checked(k), mask)
        return self._ranking(found[0], cosines[0])

    def _make_ranker(
        self,
        mode: str | None,
        popularity: float,
        items: Filter,
        exclude_items: Filter,
        items_where: str | None,
        boost: str | None,
    ) -> Ranker:
        popularity = build(RankingOptions, {"popularity": popularity}).popularity
        return self._served.ranker(mode, popularity, self._served.allowed(items, exclude_items, items_where), boost)

    def _denied(self, items: Filter, exclude_items: Filter, items_where: str | None, others: list[int]) -> np.ndarray:
        """Masking them, unlike a ranker for each filter, copies no vector."""
        if items is exclude_items is items_where is None:
            return np.array(others, np.int32)
        parts = self._outside(items, items_where), self._excluded(exclude_items), np.array(others, np.int32)
        return np.concatenate(parts)

    def _make_outside(self, items: Filter, items_where: str | None) -> np.ndarray:
        allowed = self._served.allowed(items, None, items_where)
        return np.flatnonzero([] if allowed is None else ~allowed).astype(np.int32)

    def _make_excluded(self, ids: Filter) -> np.ndarray:
        codes = np.array([self._find_item(id) for id in ids or ()], np.int32)
        return self._served.excluded(ids).astype(np.int32) if ids and codes.min() < 0 else codes

    def _ranking(self, items: np.ndarray, scores: np.ndarray, fallback: bool = False, skipped: int = 0) -> Ranking:
        count = np.count_nonzero(items >= 0)
        return Ranking(self._item_ids[items[:count]].tolist(), scores[:count].tolist(), fallback, skipped)


def _rules_of(given: RuleKeywords, candidates: Any) -> Rules:
    if candidates is not None:
        return build(Rules, {**given, "candidates": "given"})
    return build(Rules, given) if given else _NO_RULES


def _check_types(**given: Any) -> None:
    """`options.build` would take longer than a request."""
    for name, value in given.items():
        if not isinstance(value, _TYPES[name][0]):
            raise UserError(f"{name}= takes {_TYPES[name][1]}, not {value!r:.80}")


def _text(id: Any) -> str:
    if type(id) in (str, int):
        return str(id)
    # Anything else, such as 7.0 or a list, would pass for an unknown id and get the fallback.
    if isinstance(id, pa.Scalar):
        id = id.as_py()
    if isinstance(id, bool) or not isinstance(id, str | int | np.integer):
        raise UserError(f"an id is text or a whole number, not a {type(id).__name__}")
    return str(id)


def _texts(name: str, ids: Iterable[Id] | None) -> Filter:
    if ids is not None and (isinstance(ids, str | bytes) or not isinstance(ids, Iterable)):
        raise UserError(f"{name}= takes a list of ids, such as [{ids!r}]")
    if hasattr(ids, "columns"):
        raise UserError(f"{name}= takes a list of ids, not a table; give one of its columns")
    return None if ids is None else tuple(map(_text, ids))


def _checked(k: int) -> int:
    if not isinstance(k, int | np.integer) or k < 1:
        raise UserError(f"k={k!r} must be a whole number of at least 1")
    return int(k)
