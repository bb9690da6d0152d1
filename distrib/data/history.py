"""What a model may learn from: some of a dataset's splits, seen as one."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from distrib.data import rows_by_user
from distrib.data.blocks import Block, joined_lists, offsets_of, order_by, ranges_of, run_starts, take
from distrib.data.catalog.catalog import Catalog
from distrib.data.dataset import NANOSECONDS, Dataset, Side, SplitIndex
from distrib.data.sharing import ALONE, Sharing
from distrib.data.user_histories import UserHistories
from distrib.errors import UserError
from distrib.kernels import seen
from distrib.kernels.cpu import shuffle
from distrib.kernels.cpu.seen import mark_own
from distrib.kernels.index import Index
from distrib.resources import on_cores

Result = TypeVar("Result")

HEAD, MID, TAIL = range(3)
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


class History:
    """Its users and items are the warm ones: those with a liked row, which are a prefix of the dataset's codes.

    No single row or user can move what it gives: that was settled when the dataset was built. `item_counts`
    leaves out most of a pair's further rows, so it can add up to less than `num_rows`.
    """

    def __init__(self, dataset: Dataset, splits: Sequence[str]) -> None:
        self.dataset = dataset
        self.splits = tuple(splits)
        self.indexes = [dataset.indexes[split] for split in splits]
        self.user_counts = _warm_prefix([index.user_counts for index in self.indexes])
        self.item_counts = _warm_prefix([np.diff(index.item_offsets) for index in self.indexes])
        self.num_users, self.num_items = len(self.user_counts), len(self.item_counts)
        self.num_rows = int(self.user_counts.sum())
        if not self.num_rows:
            raise UserError(f"{dataset.path} has no liked row to train on; lower min_rating")
        spans = [dataset.time_spans[split] for split in splits if dataset.time_spans.get(split)]
        self.start_time = min((span[0] for span in spans), default=0)
        self.end_time = max((span[1] for span in spans), default=0)
        self.sharing = ALONE
        self._by_user: UserHistories | None = None

    @contextmanager
    def divided(self, sharing: Sharing) -> Iterator[None]:
        """Inside it, ranks divide `decayed_counts` and `by_user`, so all of them must ask for the same in turn."""
        before, self.sharing = self.sharing, sharing
        try:
            yield
        finally:
            self.sharing = before

    @property
    def span_seconds(self) -> float:
        return (self.end_time - self.start_time) / NANOSECONDS

    def counts(self, side: Side) -> np.ndarray:
        return self.user_counts if side == "user" else self.item_counts

    def thirds(self, side: Side) -> np.ndarray:
        """HEAD, MID or TAIL for each warm user or item: equal numbers of each, by count and then code."""
        counts = self.counts(side)
        thirds = np.empty(len(counts), np.int8)
        thirds[order_by(-counts)] = np.arange(len(counts)) * 3 // len(counts)
        return thirds

    def keys(self, side: Side) -> np.ndarray | None:
        """For every code of the dataset, a number to draw by that other ids do not change."""
        return self.dataset.keys(side)

    @property
    def catalog(self) -> Catalog | None:
        """As it was then: what an update brings to it comes with the split `new`."""
        return ("new" not in self.splits and self.dataset.catalog_before) or self.dataset.catalog

    @cached_property
    def rankable(self) -> np.ndarray:
        """The warm items, and then the catalogue's that are listed by the history's end. Ties follow this order."""
        catalog, warm = self.catalog, np.arange(self.num_items)
        if catalog is None:
            return warm
        is_listed = True if catalog.listed is None or not self.dataset.has_times else catalog.listed <= self.end_time
        new = self.num_items + np.flatnonzero((catalog.present & is_listed)[self.num_items :])
        # Their codes tell which of them sell in a later split, so the ids' hashes order them.
        return np.append(warm, new[self.dataset.id_hashes("item")[new].argsort(kind="stable")])

    @cached_property
    def item_weights(self) -> np.ndarray:
        """`item_counts`, with each row at its weight."""
        return self.decayed_counts(None)

    def decayed_counts(self, half_life_seconds: float | None) -> np.ndarray:
        """Each item's weighted count at the end of the period. With no half-life nothing decays."""
        if not (half_life_seconds and self.dataset.has_times) and not self.dataset.has_weights:
            return self.item_counts.astype(np.float64)
        return self.decayed_counts_at([half_life_seconds])[0]

    def decayed_counts_at(self, half_lives: Sequence[float | None]) -> np.ndarray:
        """[half-lives, items], in one pass. One that is a half or a quarter of the one before it costs little."""
        own = self.sharing.span(self.item_counts)
        counts = np.zeros((own.stop - own.start, len(half_lives)))
        for index in self.indexes:
            lengths = np.diff(index.item_offsets[own.start : own.stop + 1])
            items = np.flatnonzero(lengths)
            ranges = [own.start + items[each] for each in ranges_of(lengths[items])]
            for some, sums in zip(ranges, on_cores(partial(self._sums, index, half_lives), ranges), strict=True):
                counts[some - own.start] += sums
        return self.sharing.joined(counts).T

    def _sums(self, index: SplitIndex, half_lives: Sequence[float | None], items: np.ndarray) -> np.ndarray:
        starts = index.item_offsets[items]
        rows, sums = slice(starts[0], index.item_offsets[items[-1] + 1]), []
        for earlier, half_life in itertools.pairwise([None, *half_lives]):
            if half_life is None or index.times is None:
                shares = np.ones(rows.stop - rows.start)
            elif earlier in (2 * half_life, 4 * half_life):
                for _ in range(1 if earlier == 2 * half_life else 2):
                    shares *= shares
            else:
                # Unsigned, as two int64 times can be more than 2^63 apart.
                ages = (self.end_time - index.times[rows]).view(np.uint64)
                shares = ages * (-math.log(2) / (half_life * NANOSECONDS))
                np.exp(shares, out=shares)
            values = shares if index.time_weights is None else shares * index.time_weights[rows]
            sums.append(np.add.reduceat(values, starts - starts[0]))
        return np.stack(sums, 1)

    def liked_rows(self, with_times: bool) -> Iterator[Block]:
        """In time order: user, item, time if asked for, and weight if the log has them."""
        names = ["user", "item", *["time"] * with_times, *["weight"] * self.dataset.has_weights]
        for rows in self.dataset.rows(self.splits, [*names, "liked"]):
            yield take(rows, rows.pop("liked"))

    def of_users(self, users: np.ndarray) -> UserHistories:
        """In that order; −1 and a cold user have an empty one.

        Without repeats a pair has one row, its latest, or none if a later split has taken the like back.
        """
        return rows_by_user.liked(self.dataset, self.splits, users)

    def with_ties_shuffled(self, histories: UserHistories) -> UserHistories:
        """Rows of one time are stored by their items' codes, which would seem to be an order. A hash replaces it."""
        times, items, keys = histories.times, histories.items, self.keys("item")
        if times is None or not (times[1:] == times[:-1]).any():
            return histories
        starts = run_starts(histories.owners, times)
        hashes = (((items if keys is None else keys[items]) + times) * _GOLDEN).view(np.uint64) >> np.uint64(32)
        order = (starts.repeat(np.diff(starts, append=len(times))) << 32 | hashes.view(np.int64)).argsort(kind="stable")
        weights = None if histories.weights is None else histories.weights[order]
        return UserHistories(histories.offsets, items[order], times, weights)

    def by_user(self, with_times: bool = True) -> UserHistories:
        """`of_users` of all the warm users, read-only. It is kept, and a node's ranks hold one copy between them."""
        with_times = with_times and self.dataset.has_times
        if self._by_user is None or (with_times and self._by_user.times is None):
            own, types = self.sharing.span(self.user_counts), {"items": "int32"}
            types |= {"times": "int64"} if with_times else {}
            types |= {"weights": "float32"} if self.dataset.has_weights else {}
            parts = self._in_ranges(
                own, lambda of: (of.lengths, {name: getattr(of, name) for name in types}), with_times
            )
            offsets, columns = joined_lists(parts, types, int(self.user_counts[own].sum()))
            columns = {name: self.sharing.joined(column) for name, column in columns.items()}
            self._by_user = UserHistories(offsets_of(self.sharing.joined(np.diff(offsets))), **columns)
        return self._by_user

    def _in_ranges(self, users: slice, work: Callable[[UserHistories], Result], with_times: bool) -> Iterator[Result]:
        def of(some: slice) -> Result:
            codes = users.start + np.arange(some.start, some.stop)
            histories = rows_by_user.liked(self.dataset, self.splits, codes, with_times, to_learn=True)
            return work(self.with_ties_shuffled(histories))

        # An older dataset is sorted here, and not by every thread.
        rows_by_user.columns_of(self.dataset, np.arange(0))
        return on_cores(of, ranges_of(self.user_counts[users]))

    def seen_own(self, users: np.ndarray, items: np.ndarray, flagged: bool = False) -> np.ndarray:
        """Whether each user [...] has each of its own items [..., K], liked or not; if `flagged`, as `seen=` says."""
        asked = items.reshape(users.size, items.shape[-1])
        marks = np.zeros(asked.shape, bool)
        for index in self.indexes:
            offsets, own = index.seen_lists if flagged else (index.user_offsets, index.items)
            mark_own(offsets, own, users.ravel(), asked, marks)
        return marks.reshape(items.shape)

    @cached_property
    def item_slots(self) -> Index | None:
        """To draw warm items from, so that one item more changes few draws. None where there are no keys."""
        keys = self.keys("item")
        return None if keys is None else Index(shuffle.draw_table(keys[: self.num_items]))

    @cached_property
    def pairs(self) -> seen.Pairs:
        """Which items each user has, liked or not, for a draw."""
        return seen.Pairs([(index.user_offsets, index.items) for index in self.indexes])


def _warm_prefix(counts_by_split: list[np.ndarray]) -> np.ndarray:
    counts = sum(counts_by_split, np.zeros(len(counts_by_split[0]), np.int64))
    warm = counts[: np.count_nonzero(counts)]
    assert warm.all(), "warm codes must come first"
    return warm
