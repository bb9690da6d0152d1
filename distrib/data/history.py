"""What a model may learn from: some of a dataset's splits, seen as one."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from distrib.data.batches import Batch, Piles, even_edges, mapped, offsets_of, order_by, run_starts, take
from distrib.data.catalog.catalog import Catalog
from distrib.data.dataset import NANOSECONDS, Dataset, Side
from distrib.data.parts import TYPES
from distrib.data.user_histories import UserHistories
from distrib.errors import UserError
from distrib.kernels import seen, shuffle
from distrib.kernels.index import Index

HEAD, MID, TAIL = range(3)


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

    @property
    def span_seconds(self) -> float:
        return (self.end_time - self.start_time) / NANOSECONDS

    def counts(self, side: Side) -> np.ndarray:
        return self.user_counts if side == "user" else self.item_counts

    def thirds(self, side: Side) -> np.ndarray:
        """HEAD, MID or TAIL for each warm user or item: equal numbers of each, by count and then code."""
        counts = self.counts(side)
        thirds = np.empty(len(counts), np.int8)
        thirds[np.argsort(-counts, kind="stable")] = np.arange(len(counts)) * 3 // len(counts)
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
        counts = np.zeros(self.num_items)
        for index in self.indexes:
            lengths = np.diff(index.item_offsets)
            items = np.flatnonzero(lengths)
            for some in filter(len, np.split(items, even_edges(lengths[items]))):
                starts = index.item_offsets[some]
                rows = slice(starts[0], index.item_offsets[some[-1] + 1])
                values = 1.0 if index.time_weights is None else index.time_weights[rows].astype(np.float64)
                if half_life_seconds is not None and index.times is not None:
                    # Unsigned, as two int64 times can be more than 2^63 apart.
                    ages = (self.end_time - index.times[rows]).view(np.uint64)
                    values = values * np.exp(ages * (-math.log(2) / (half_life_seconds * NANOSECONDS)))
                counts[some] += np.add.reduceat(values, starts - starts[0])
        return counts

    def liked_rows(self, with_times: bool) -> Iterator[Batch]:
        """In time order: user, item, time if asked for, and weight if the log has them."""
        names = ["user", "item", *["time"] * with_times, *["weight"] * self.dataset.has_weights]
        for rows in self.dataset.rows(self.splits, [*names, "liked"]):
            yield take(rows, rows.pop("liked"))

    @cached_property
    def user_histories(self) -> UserHistories:
        """Of the warm users. They are sorted on first use, into temporary files if they are many.

        Without repeats a pair has one row, its latest, or none if a later split has taken the like back.
        """
        dataset, lengths = self.dataset, np.zeros(self.num_users, np.int64)
        names = ["item", *["time"] * dataset.has_times, *["weight"] * dataset.has_weights]
        pairs_recur = dataset.is_walked and not dataset.repeats and (len(self.splits) > 1 or "new" in dataset.splits)
        threshold = dataset.min_rating if pairs_recur else None

        def by_user(rows: Batch) -> Batch:
            rows = take(rows, order_by(rows["user"]))
            rows = _standing_likes(rows) if pairs_recur else rows
            np.add.at(lengths, rows["user"], 1)
            return rows

        with Piles(even_edges(self.user_counts)) as piles:
            for rows in dataset.rows(self.splits, ["user", "liked", *names, *["rating"] * (threshold is not None)]):
                has_a_say = rows["liked"] if threshold is None else rows["liked"] | (rows.pop("rating") < threshold)
                rows = take(rows, has_a_say & (rows["user"] < self.num_users))
                piles.add(rows, rows["user"])
            columns = mapped(map(by_user, piles.drain()), {name: TYPES[name] for name in names})
        return UserHistories(offsets_of(lengths), columns["item"], columns.get("time"), columns.get("weight"))

    def seen_own(self, users: np.ndarray, items: np.ndarray, flagged: bool = False) -> np.ndarray:
        """Whether each user [...] has each of its own items [..., K], liked or not; if `flagged`, as `seen=` says."""
        asked = items.reshape(users.size, items.shape[-1])
        marks = np.zeros(asked.shape, bool)
        for index in self.indexes:
            offsets, own = index.seen_lists if flagged else (index.user_offsets, index.items)
            seen.mark_own(offsets, own, users.ravel(), asked, marks)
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


def _standing_likes(rows: Batch) -> Batch:
    """Of likes and dislikes by user and time: each pair's latest if it is a like, with the pair's largest weight."""
    order = order_by(rows["user"], rows["item"])
    starts = run_starts(rows["user"][order], rows["item"][order])
    latest, kept = order[np.append(starts[1:], len(order)) - 1], np.zeros(len(order), bool)
    kept[latest] = rows["liked"][latest]
    if "weight" in rows:
        rows["weight"][latest] = np.maximum.reduceat((rows["weight"] * rows["liked"])[order], starts)
    # A warm user needs a history, so one who took back every like keeps the last.
    users = run_starts(rows["user"])
    last_likes = np.maximum.reduceat(np.arange(len(kept)) * rows["liked"], users)
    kept[last_likes[~np.logical_or.reduceat(kept, users)]] = True
    return take(rows, kept)


def _warm_prefix(counts_by_split: list[np.ndarray]) -> np.ndarray:
    counts = sum(counts_by_split, np.zeros(len(counts_by_split[0]), np.int64))
    warm = counts[: np.count_nonzero(counts)]
    assert warm.all(), "warm codes must come first"
    return warm
