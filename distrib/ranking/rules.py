"""A shop's rules for its lists, as options, and what they say of each item."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrib.console import logger
from distrib.data.catalog.catalog import Catalog
from distrib.data.dataset import Dataset
from distrib.data.user_histories import UserHistories
from distrib.errors import UserError
from distrib.options import option

# Beyond this a boost would round the model's own score away.
_LARGEST_BOOST = 1e9
_BEHIND_ALL = 100


@dataclass(kw_only=True)
class Rules:
    only: str | None = option(
        "List only items that are new to the user, or only those that they have liked before.",
        None,
        choices=("new", "again"),
    )
    boost: str | None = option(
        "An SQL expression on the catalogue, such as ln(price), which is added to each item's score.", None
    )
    at_most: dict[str, int] | None = option(
        "How many items of a list may share a value in a column of the catalogue, such as {category:2}.",
        None,
        minimum=1,
    )
    diversity: float = option(
        "From 0 to 1: how much an item loses for being like those above it in the list.", 0.0, minimum=0, maximum=1
    )
    candidates: str | None = option(
        "A file with the columns user_id and item_id. Only those pairs are ranked, whatever the user has had.", None
    )

    @property
    def need_reranking(self) -> bool:
        return bool(self.only or self.at_most or self.diversity or self.candidates)


def boosts(dataset: Dataset, sql: str) -> np.ndarray:
    """By item code."""
    cells = _with_nulls(_catalog(dataset, "boost").values(sql, "boost", "DOUBLE"))
    if not np.isfinite(cells.to_numpy()).any():
        raise UserError(f"boost={sql[:200]!r} is a finite number for no item")
    values = cells.fill_null(0).to_numpy()
    # One free item must not stop a job with ln(price).
    if (is_last := np.isneginf(values)).any():
        values = np.where(is_last, values[~is_last].min() - _BEHIND_ALL, values)
        logger.info(f"boost: {is_last.sum():,} items have -inf, and go last.")
    if len(wrong := np.flatnonzero(~(np.abs(values) <= _LARGEST_BOOST))):
        item = dataset.ids("item")[wrong[0]].as_py()
        limit = f"it must be within ±{_LARGEST_BOOST:,.0f}"
        raise UserError(f"boost={sql[:200]!r} is {values[wrong[0]]} for the item {item!r}; {limit}")
    if cells.null_count:
        logger.info(f"boost: {cells.null_count:,} items have no value, and get 0.")
    return values


def candidates_of(owners: np.ndarray, items: np.ndarray, count: int) -> UserHistories:
    among = UserHistories.of_pairs(owners, items, count)
    if not len(among.items):
        raise UserError("candidates= has no pair that the model can rank; are its ids the log's?")
    return among


class Caps(NamedTuple):
    """A group is the items with one value in one column. An empty cell is in no group, and a list in several."""

    groups: np.ndarray  # [items, most]; −1 pads
    limits: np.ndarray  # [groups + 1]; the last is never reached

    @classmethod
    def of(cls, dataset: Dataset, at_most: Mapping[str, int] | None) -> "Caps":
        keys, limits = [np.empty(0, np.int64)], list[int]()
        for name, limit in (at_most or {}).items():
            cells, items = _catalog(dataset, "at_most").column(name, "at_most"), np.arange(dataset.num_items)
            if isinstance(cells.type, pa.ListType | pa.LargeListType):
                cells, items = pc.list_flatten(cells), pc.list_parent_indices(cells).to_numpy()
            if pa.types.is_nested(cells.type):
                raise UserError(f"at_most= needs a column of text or numbers, and {name} is a {cells.type}")
            values = _with_nulls(cells).drop_null().unique()
            places = pc.index_in(cells, values).fill_null(-1).to_numpy()
            keys.append((items << 32 | places + len(limits))[places >= 0])
            limits += [limit] * len(values)
        items, groups = np.divmod(np.unique(np.concatenate(keys)), 1 << 32)
        places = np.arange(len(items)) - items.searchsorted(items)
        padded = np.full((dataset.num_items, places.max(initial=-1) + 1), -1, np.int32)
        padded[items, places] = groups
        return cls(padded, np.array([*limits, np.iinfo(np.int64).max]))


def _with_nulls(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """NaN and text of no length are empty cells too."""
    is_text = cells.type in (pa.string(), pa.large_string())
    return pc.if_else(pc.equal(cells, "") if is_text else cells.is_null(nan_is_null=True), None, cells)


def _catalog(dataset: Dataset, option: str) -> Catalog:
    if dataset.catalog is None:
        raise UserError(f"{option}= reads the catalogue, and this run has none; train with catalog=")
    return dataset.catalog
