"""A run's served model in the log's own ids, for `recommend`, `export` and the Python API."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from distrib.console import logger
from distrib.data.ids import codes_of
from distrib.errors import UserError
from distrib.parallel.world import World
from distrib.ranking.ranker import Lists, Ranker, blocks
from distrib.runs.run import Run

_IDS_SHOWN = 5


class Served:
    """All ranks call its functions together."""

    def __init__(self, run: Run, world: World) -> None:
        self.run, self.dataset, self.world = run, run.dataset, world
        self.scorer = run.scorer("served", world)

    @cached_property
    def user_ids(self) -> pa.Array:
        return self.dataset.ids("user")

    @cached_property
    def item_ids(self) -> pa.Array:
        return self.dataset.ids("item")

    def ranker(self, mode: str | None, popularity: float, allowed: np.ndarray | None = None) -> Ranker:
        return Ranker(self.scorer, mode, allowed).dialed(self.run.dial + popularity)

    def allowed(self, items: Sequence[str] | None, exclude_items: Sequence[str] | None) -> np.ndarray | None:
        """Which of the dataset's items pass both filters; None without a filter."""
        if items is None and exclude_items is None:
            return None
        allowed = np.full(self.dataset.num_items, items is None)
        warm = self.scorer.history.num_items
        if items is not None:
            allowed[self._known_items("items", items)] = True
            if cold := np.count_nonzero(allowed[warm:]):
                logger.info(f"items: {cold:,} have no liked row that the model trained on, so they are not ranked.")
        if exclude_items is not None:
            allowed[self._known_items("exclude_items", exclude_items)] = False
        if not allowed[:warm].any():
            given = [name for name, ids in (("items=", items), ("exclude_items=", exclude_items)) if ids is not None]
            raise UserError(f"no item that the model can rank is left after {' and '.join(given)}")
        return allowed

    def masked(self, exclude: Sequence[str] | None) -> Sequence[str]:
        """The splits whose items a user is not offered again."""
        splits = self.dataset.splits
        if exclude is None:
            return () if self.dataset.repeats else splits
        exclude = [exclude] if isinstance(exclude, str) else exclude
        for split in exclude:
            if split not in splits:
                raise UserError(f"exclude= names {split}, and this run's splits are {', '.join(splits)}")
        return tuple(dict.fromkeys(exclude))

    def find_users(self, ids: Sequence[str] | None) -> tuple[pa.Array, np.ndarray]:
        """The distinct ids or else all, in the log's own type where that keeps each as written, and codes or −1."""
        if ids is None:
            return self.user_ids, np.arange(len(self.user_ids))
        distinct = list(dict.fromkeys(ids))
        text = pa.array(distinct, pa.large_string())
        try:
            typed = text.cast(self.user_ids.type)
        except pa.ArrowInvalid:
            typed = text
        if not typed.cast(text.type).equals(text):
            typed = text
        codes = codes_of(self.user_ids, typed)
        _report_unknown("users", distinct, codes)
        return typed, codes

    def tables(
        self, ranker: Ranker, ids: pa.Array, codes: np.ndarray, k: int, masked: Sequence[str]
    ) -> Iterator[tuple[int, pa.Table]]:
        """Block by block: how many users all ranks took, and the recommendations of this rank's share of them."""
        k = min(k, len(ranker.items))
        for block in blocks(len(codes), k):
            own = self.world.share(np.arange(block.start, block.stop))
            yield block.stop - block.start, self.table(ids.take(own), ranker.top(codes[block], k, masked))

    def schema(self, user_ids: pa.Array) -> pa.Schema:
        ids = {"user_id": user_ids.type, "item_id": self.item_ids.type}
        return pa.schema(ids | {"rank": pa.int32(), "score": pa.float64(), "fallback": pa.bool_()})

    def table(self, user_ids: pa.Array, lists: Lists) -> pa.Table:
        listed = lists.items >= 0
        rows, places = np.nonzero(listed)
        ids = [user_ids.take(rows), self.item_ids.take(lists.items[listed])]
        values = [(places + 1).astype(np.int32), lists.scores[listed], lists.fallback[rows]]
        return pa.table(ids + values, schema=self.schema(user_ids))

    def _known_items(self, option: str, ids: Sequence[str]) -> np.ndarray:
        distinct = list(dict.fromkeys(ids))
        codes = codes_of(self.item_ids, distinct)
        _report_unknown(option, distinct, codes)
        return codes[codes >= 0]


def _report_unknown(option: str, ids: Sequence[str], codes: np.ndarray) -> None:
    if len(unknown := np.flatnonzero(codes < 0)):
        shown = ", ".join(repr(ids[place]) for place in unknown[:_IDS_SHOWN]) + ", …" * (len(unknown) > _IDS_SHOWN)
        verb = "is" if len(unknown) == 1 else "are"
        logger.info(f"{option}: {len(unknown):,} of {len(ids):,} ids {verb} not in the log ({shown}).")
