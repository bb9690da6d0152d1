"""Counts which items come near each other in users' histories.

    S[j, i] = Σ w_j · w_i · reach(j, i) · recency_i / (the user's rows)^l / ((s + n_j)^a · (s + recent n_i)^b)

w is a row's weight and n an item's count. The power of n_j is applied when a table is read, as n_j is then known.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from distrib import console
from distrib.data import rows_by_user
from distrib.data.blocks import Block, even_edges, joined_lists, offsets_of, order_by, ranges_of, run_starts, take
from distrib.data.dataset import NANOSECONDS
from distrib.data.history import History
from distrib.data.sharing import Sharing
from distrib.data.user_histories import UserHistories
from distrib.kernels.cpu import entries, strongest, windows
from distrib.kernels.strongest import SparseRows
from distrib.resources import on_cores

_OLDEST_RECENCY = 0.03
# Newer rows count more than the base's last by at most this many halvings.
_MOST_DOUBLINGS = 4
_WINDOWS_AT_ONCE, _MOST_PASSES = 2_000_000, 16


class Window(NamedTuple):
    """One table: the rows that count for a row, as overlapping reaches of (rows before, rows after, weight)."""

    name: str
    reaches: tuple[tuple[int, int, float], ...]
    width: int  # the entries that an item keeps
    limit: int  # the entries that a user keeps


@dataclass(frozen=True)
class Counting:
    windows: tuple[Window, ...]
    source_power: float  # a
    target_power: float  # b
    smoothing: float  # s
    length_power: float = 0.0  # l
    half_life: float | None = None  # of recency, in seconds
    pairs_once: bool = False  # whether only a user's latest row of an item counts

    def by_source(self, history: History) -> np.ndarray:
        return ((self.smoothing + history.item_weights) ** -self.source_power).astype(np.float32)


class _Lists(NamedTuple):
    """Users' rows in order. A user's first `num_old` have been counted with each other before."""

    offsets: np.ndarray
    num_old: np.ndarray
    items: np.ndarray
    as_source: np.ndarray  # each row's weight; empty if all are 1
    as_target: np.ndarray
    item_counts: np.ndarray  # of these rows


def count_all(counting: Counting, history: History, ranks: Sharing) -> dict[str, SparseRows]:
    histories, own = history.by_user(), history.sharing.span(history.user_counts)
    parts = [slice(own.start + each.start, own.start + each.stop) for each in ranges_of(history.user_counts[own])]
    rows = on_cores(lambda users: (histories.between(users.start, users.stop), None), parts)
    lists = _lists(counting, history, history.end_time, rows, int(history.user_counts[own].sum()))
    return _tables(counting, lists, ranks, {})


def count_last_split(
    counting: Counting, history: History, ranks: Sharing, origin: int, earlier: Mapping[str, SparseRows]
) -> dict[str, SparseRows]:
    """What the history's last split adds, on top of `earlier`. Recency is counted from the time `origin`."""
    users = np.flatnonzero(history.indexes[-1].user_counts)
    users = users[history.sharing.span(history.user_counts[users])]

    def rows_of(some: slice) -> tuple[UserHistories, np.ndarray]:
        old, new = (
            history.with_ties_shuffled(rows_by_user.liked(history.dataset, splits, users[some]))
            for splits in (history.splits[:-1], history.splits[-1:])
        )
        if old.times is not None and new.times is not None:
            # A late row would seem to follow those that came after it, so it waits for the next whole count.
            latest = np.append(old.times, np.iinfo(np.int64).min)[np.where(old.lengths, old.offsets[1:] - 1, -1)]
            new = new.where(new.times >= latest[new.owners])
        return old.followed_by(new), old.lengths

    rows = on_cores(rows_of, ranges_of(history.user_counts[users]))
    lists = _lists(counting, history, origin, rows, int(history.user_counts[users].sum()))
    return _tables(counting, lists, ranks, earlier)


def _lists(
    counting: Counting,
    history: History,
    origin: int,
    parts: Iterator[tuple[UserHistories, np.ndarray | None]],
    most_rows: int,
) -> _Lists:
    half_life, counts, olds = counting.half_life, history.item_weights, [np.empty(0, np.int64)]
    if half_life:
        recent = history.decayed_counts(half_life) + _OLDEST_RECENCY * counts
        counts = recent * (counts.sum() / recent.sum())
    by_target = ((counting.smoothing + counts) ** -counting.target_power).astype(np.float32)

    def valued() -> Iterator[tuple[np.ndarray, Block]]:
        for histories, num_old in parts:
            rows, lengths = {"item": histories.items, "weight": histories.weights_or_ones}, histories.lengths
            num_old = np.zeros_like(lengths) if num_old is None else num_old
            rows["value"] = rows["weight"] * by_target.take(histories.items)
            if half_life and histories.times is not None:
                doublings = ((histories.times - float(origin)) / (NANOSECONDS * half_life)).astype(np.float32)
                rows["value"] *= np.exp(doublings.clip(-40, _MOST_DOUBLINGS) * math.log(2)) + _OLDEST_RECENCY
            if counting.pairs_once and (history.dataset.repeats or num_old.any()):
                owners = histories.owners
                order = order_by(owners, histories.items)[::-1]
                latest = np.sort(order[run_starts(owners[order], histories.items[order])])
                starts = latest.searchsorted(histories.offsets)
                num_old = latest.searchsorted(histories.offsets[:-1] + num_old) - starts[:-1]
                rows, lengths = take(rows, latest), np.diff(starts)
            olds.append(num_old)
            yield lengths, rows

    types = {"item": "int32", "value": "float32"} | ({"weight": "float32"} if history.dataset.has_weights else {})
    offsets, rows = joined_lists(valued(), types, most_rows)
    joined, item_counts = history.sharing.joined, np.zeros(history.num_items, np.int32)
    np.add.at(item_counts, rows["item"], np.int32(1))
    rows = {name: joined(column) for name, column in rows.items()}
    as_source = rows.get("weight", rows["value"][:0])
    offsets, num_old = offsets_of(joined(np.diff(offsets))), joined(np.concatenate(olds))
    return _Lists(offsets, num_old, rows["item"], as_source, rows["value"], joined(item_counts[None]).sum(0))


def _tables(
    counting: Counting, lists: _Lists, ranks: Sharing, earlier: Mapping[str, SparseRows]
) -> dict[str, SparseRows]:
    """Each rank counts a range of the items."""
    tables, mask = {}, entries.mask_for(len(lists.item_counts))
    types = {"ids": "int32"} | ({"values": "float32"} if mask == entries.UNPACKED else {})
    for window in counting.windows:
        # An item with few rows still has a row to choose and to write.
        costs = lists.item_counts + window.width // 4
        own = ranks.span(costs)
        runs = ((len(run[0]), run) for run in _runs(counting, window, lists, costs, own, earlier.get(window.name)))
        count = own.stop - own.start
        shown = console.counted("Counting neighbours", count, "item", runs)
        offsets, found = joined_lists(shown, types, count * window.width)
        ids, values = (ranks.joined(found.get(name, np.empty(0, np.float32))) for name in ("ids", "values"))
        tables[window.name] = SparseRows(offsets_of(ranks.joined(np.diff(offsets))), ids, values, mask)
    return tables


def _runs(
    counting: Counting, window: Window, lists: _Lists, costs: np.ndarray, own: slice, earlier: SparseRows | None
) -> Iterator[tuple[np.ndarray, Block]]:
    """For successive items: the lengths of their rows, and the entries."""
    reaches, counts = np.array(window.reaches, np.float64), lists.item_counts
    mask = entries.mask_for(len(counts))

    def listed(ends: tuple[int, int]) -> tuple[int, np.ndarray, np.ndarray]:
        """Each item's windows, and then an empty one, which stands for its earlier row."""
        bounds = offsets_of(counts[slice(*ends)] * len(reaches) + 1)
        found = np.empty(bounds[-1], windows.WINDOW)
        found[bounds[1:] - 1] = 0, 0, 1
        windows.list_windows(*lists[:4], reaches, counting.length_power, ends[0], bounds[:-1].copy(), found)
        return ends[0], bounds, found

    def summed(first: int, bounds: np.ndarray, found: np.ndarray, some: slice) -> tuple[np.ndarray, Block]:
        bounds, items = bounds[some.start : some.stop + 1], np.arange(first + some.start, first + some.stop)
        found, bounds = found[bounds[0] : bounds[-1]], bounds - bounds[0]
        layers = [strongest.Ranges(lists.items, lists.as_target, found["start"], found["start"] + found["length"])]
        if earlier is not None:
            rows, (starts, stops) = earlier.ranges(items), np.zeros((2, len(found)), np.int64)
            starts[bounds[1:] - 1], stops[bounds[1:] - 1] = rows.starts, rows.stops
            layers.append(rows._replace(starts=starts, stops=stops))
        sources = items.repeat(np.diff(bounds))
        ids, values = strongest.sums(bounds, found["weight"], sources, layers, len(counts), window.width)
        places = np.flatnonzero(ids >= 0)
        ids, values = ids.take(places), values.take(places)
        lengths = np.diff(places.searchsorted(np.arange(len(bounds)) * window.width))
        return lengths, {
            "ids": ids if mask == entries.UNPACKED else entries.packed(ids, values, mask),
            "values": values,
        }

    # Each range of items takes a pass over all rows, which spares holding every window at once.
    num_rows = int(counts[own].sum())
    passes = round(num_rows / max(_WINDOWS_AT_ONCE // len(reaches), len(lists.items) // _MOST_PASSES))
    edges = even_edges(counts[own], num_rows // max(passes, 1) + 1)
    for first, bounds, found in on_cores(listed, [*pairwise([own.start, *own.start + edges, own.stop])], 2):
        yield from on_cores(partial(summed, first, bounds, found), ranges_of(costs[first : first + len(bounds) - 1]))
        del found  # before the next is made
