"""A run's served model in the log's own ids, for `recommend`, `export` and the Python API."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrib.console import logger
from distrib.data.history import History
from distrib.data.ids import TEXT, codes_of, exact_codes, first_text_id, unwrapped
from distrib.data.user_histories import UserHistories
from distrib.errors import UserError
from distrib.evaluation.baselines import POPULAR
from distrib.parallel.world import World
from distrib.ranking.ranker import Lists, Ranker, blocks, taken
from distrib.ranking.reranker import Reranker
from distrib.ranking.rules import Caps, Rules, candidates_of
from distrib.runs.run import Run
from distrib.serving.new_rows import NewRows

_IDS_SHOWN, _CAPS_KEPT = 5, 8


class Users(NamedTuple):
    """Those who are served."""

    ids: pa.Array
    codes: np.ndarray  # −1 for one that the log lacks
    new_rows: NewRows | None = None
    candidates: UserHistories | None = None


class Served:
    """All ranks call its functions together."""

    def __init__(self, run: Run, world: World) -> None:
        self.run, self.dataset, self.world = run, run.dataset, world
        self.scorer = run.scorer("served", world)
        self._caps = lru_cache(_CAPS_KEPT)(lambda *limits: Caps.of(run.dataset, dict(limits)))

    @cached_property
    def user_ids(self) -> pa.Array:
        return self.dataset.ids("user")

    @cached_property
    def item_ids(self) -> pa.Array:
        return self.dataset.ids("item")

    @cached_property
    def whole_log(self) -> History:
        """With `refit=false` it has more than the model has learnt."""
        return History(self.dataset, self.dataset.splits)

    def ranker(
        self,
        mode: str | None,
        popularity: float,
        allowed: np.ndarray | None = None,
        boost: str | None = None,
        whole: bool = False,
    ) -> Ranker:
        return Ranker(self.scorer, mode, allowed, whole).dialed(self.run.dial + popularity).boosted(boost)

    def lists(
        self,
        ranker: Ranker,
        rules: Rules,
        explain: bool,
        users: np.ndarray,
        k: int,
        masked: Sequence[str],
        extra: UserHistories | None,
        left_out: UserHistories | None,
        among: UserHistories | None,
    ) -> tuple[Lists, dict[str, pa.Array]]:
        """For this rank's share of the users. With `explain`, also its columns, which have each listed item's entry."""
        if not (rules.need_reranking or explain):
            return ranker.top(users, k, masked, extra, left_out), {}
        reranker = Reranker(ranker, rules, self._caps(*(rules.at_most or {}).items()), self.whole_log)
        lists, why = reranker.explained(users, k, masked, extra, left_out, among, explain)
        if not explain:
            return lists, {}
        # A method that cannot say gives nulls.
        names = [*ranker.explainer.reasons, POPULAR] if self.scorer.blend else []
        why[0, lists.fallback] = len(names) - 1
        reasons, because = (pa.array(each, mask=each < 0) for each in why[:, lists.items >= 0])
        return lists, {"reason": pa.array(names, pa.string()).take(reasons), "because_of": self.item_ids.take(because)}

    def allowed(
        self, items: Sequence[str] | None, exclude_items: Sequence[str] | None, items_where: str | None
    ) -> np.ndarray | None:
        """Which of the dataset's items pass every filter; None without one."""
        filters = {"items=": items, "exclude_items=": exclude_items, "items_where=": items_where}
        if not (given := [name for name, value in filters.items() if value is not None]):
            return None
        allowed, is_rankable = np.full(self.dataset.num_items, items is None), self.scorer.is_rankable[:-1]
        if items is not None:
            allowed[self._known_items("items", items)] = True
            if cold := np.count_nonzero(allowed & ~is_rankable):
                logger.info(f"items: {cold:,} have no liked row that the model trained on, so they are not ranked.")
        if exclude_items is not None:
            allowed[self.excluded(exclude_items)] = False
        if items_where is not None:
            if self.dataset.catalog is None:
                raise UserError("items_where= chooses by the catalogue, and this run has none; train with catalog=")
            allowed &= self.dataset.catalog.where(items_where)
        if not (allowed & is_rankable).any():
            raise UserError(f"no item that the model can rank is left after {' and '.join(given)}")
        return allowed

    def excluded(self, ids: Sequence[str]) -> np.ndarray:
        """Serving an item that was meant to be left out is the worse mistake, so these ids are matched loosely."""
        return self._known_items("exclude_items", ids, loosely=True)

    def masked(self, exclude: Sequence[str] | None, rules: Rules) -> Sequence[str]:
        """The splits whose items a user is not offered again."""
        splits = self.dataset.splits
        if exclude is None:
            return () if self.dataset.repeats or rules.only == "again" or rules.candidates else splits
        exclude = [exclude] if isinstance(exclude, str) else exclude
        for split in exclude:
            if split not in splits:
                raise UserError(f"exclude= names {split}, and this run's splits are {', '.join(splits)}")
        return tuple(dict.fromkeys(exclude))

    def read(self, log: Any) -> pa.Table:
        """More rows, from a path or a table, read as the run's own log was."""
        # DuckDB is slow to load, and nothing else here needs it.
        from distrib.data.logs.carried import read_more
        from distrib.data.tables import arrow_of

        source = os.fspath(log) if isinstance(log, str | os.PathLike) else arrow_of(log)
        return self.world.on_first(lambda: read_more(self.dataset, source), patient=True)

    def users(self, ids: Sequence[str] | None, log: pa.Table | None = None, candidates: Any = None) -> Users:
        """Each of `ids` once; or those of `candidates`; or of `log`, whose rows the run has not seen; or else all."""
        pairs = None
        if candidates is not None:
            from distrib.evaluation.external_file import read_pairs

            pairs = self.world.on_first(lambda: read_pairs(candidates, self.dataset), patient=True)
        option, table = ("history", log) if pairs is None else ("candidates", pairs)
        if ids is not None:
            users = self._named(ids, "users")
        elif table is not None:
            users = self._named(table["user_id"].unique().to_pylist(), option)
        else:
            return Users(self.user_ids, np.arange(len(self.user_ids)))
        if pairs is not None:
            users = users._replace(candidates=candidates_of(*self._coded(users, pairs, "candidates"), len(users.ids)))
        if log is None:
            return users
        new_rows = NewRows.of_log(self.scorer.history, log, *self._coded(users, log, "history"), len(users.ids))
        return users._replace(new_rows=new_rows)

    def _coded(self, users: Users, log: pa.Table, option: str) -> tuple[np.ndarray, np.ndarray]:
        """Each row's place among the users, and its item's code; −1 for one that is not served or not ranked."""
        owners, items = codes_of(users.ids, log["user_id"]), codes_of(self.item_ids, log["item_id"])
        items[~self.scorer.is_rankable[items]] = -1
        if len(skipped := np.flatnonzero((owners >= 0) & (items < 0))):
            shown = _shown(log["item_id"].take(skipped).unique()[: _IDS_SHOWN + 1].to_pylist())
            total = np.count_nonzero(owners >= 0)
            logger.info(f"{option}: skipped {len(skipped):,} of {total:,} rows, whose items are unknown ({shown}).")
        return owners, items

    def tables(
        self, ranker: Ranker, rules: Rules, users: Users, k: int, masked: Sequence[str], explain: bool
    ) -> Iterator[tuple[Lists, pa.Table]]:
        """Block by block, the lists of this rank's share of the users, and the same as rows."""
        k, with_seen = min(k, len(ranker.items)), masked or rules.only == "new"
        for block in list(blocks(len(users.codes), k)) or [slice(0, 0)]:
            places = np.arange(block.start, block.stop)
            liked, seen = (None, None) if users.new_rows is None else users.new_rows.take(places)
            given = liked, seen if with_seen else None, taken(users.candidates, places)
            lists, why = self.lists(ranker, rules, explain, users.codes[block], k, masked, *given)
            listed = lists.items >= 0
            rows, ranks = np.nonzero(listed)
            ids = [users.ids.take(self.world.share(places)[rows]), self.item_ids.take(lists.items[listed])]
            values = [(ranks + 1).astype(np.int32), lists.scores[listed], lists.fallback[rows], *why.values()]
            yield lists, pa.table(ids + values, schema=self.schema(users.ids, explain))

    def schema(self, user_ids: pa.Array, explain: bool = False) -> pa.Schema:
        ids = {"user_id": user_ids.type, "item_id": self.item_ids.type}
        why = {"reason": pa.string(), "because_of": self.item_ids.type} if explain else {}
        return pa.schema(ids | {"rank": pa.int32(), "score": pa.float64(), "fallback": pa.bool_()} | why)

    def _named(self, ids: Sequence[str], option: str) -> Users:
        """A known user gets the log's own id, in whatever form it was asked for."""
        asked, is_integer = pa.array(ids, TEXT), pa.types.is_integer(self.user_ids.type)
        own = self.user_ids.cast(TEXT)
        codes = codes_of(own, asked)
        known = own.take(pa.array(codes, mask=codes < 0))
        spelt = pc.coalesce(known, unwrapped(asked) if is_integer else asked).unique()
        codes = exact_codes(own, spelt)
        if option == "users":
            _report_unknown(option, spelt.to_pylist(), codes)
        if is_integer and (text := first_text_id(spelt)) is not None:
            logger.info(f"user_id is written as text, not as this run's int64, because {option}= has {text!r}.")
            return Users(spelt, codes)
        return Users(spelt.cast(self.user_ids.type), codes)

    def _known_items(self, option: str, ids: Sequence[str], loosely: bool = False) -> np.ndarray:
        distinct = list(dict.fromkeys(ids))
        codes = codes_of(self.item_ids, distinct, loosely)
        _report_unknown(option, distinct, codes)
        return codes[codes >= 0]


def _shown(ids: Sequence[str]) -> str:
    return ", ".join(map(repr, ids[:_IDS_SHOWN])) + ", …" * (len(ids) > _IDS_SHOWN)


def _report_unknown(option: str, ids: Sequence[str], codes: np.ndarray) -> None:
    if unknown := [ids[place] for place in np.flatnonzero(codes < 0).tolist()]:
        verb = "is" if len(unknown) == 1 else "are"
        logger.info(f"{option}: {len(unknown):,} of {len(ids):,} ids {verb} not in the log ({_shown(unknown)}).")
