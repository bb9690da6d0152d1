"""What a model may learn from: some of a dataset's splits, seen as one."""

import math
from collections.abc import Sequence

import numpy as np

from distrib.data.dataset import NANOSECONDS, Dataset, Side
from distrib.errors import UserError
from distrib.kernels import conformity, seen

HEAD, MID, TAIL = range(3)


class History:
    """Its users and items are the warm ones: those with a liked row, which are a prefix of the dataset's codes."""

    def __init__(self, dataset: Dataset, splits: Sequence[str]) -> None:
        self.dataset = dataset
        self.splits = tuple(splits)
        self.indexes = [dataset.indexes[split] for split in splits]
        self.user_counts = _warm_prefix([index.user_counts for index in self.indexes])
        self.item_counts = _warm_prefix([np.diff(index.item_offsets) for index in self.indexes])
        self.num_users, self.num_items = len(self.user_counts), len(self.item_counts)
        self.num_rows = int(self.item_counts.sum())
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

    def decayed_counts(self, half_life_seconds: float | None) -> np.ndarray:
        """Each item's count at the end of the period. With no half-life it is the plain count."""
        if half_life_seconds is None:
            return self.item_counts.astype(np.float64)
        counts = np.zeros(self.num_items)
        rate = math.log(2) / (half_life_seconds * NANOSECONDS)
        for index in self.indexes:
            conformity.add_decayed_counts(index.item_offsets, index.times, rate, self.end_time, counts)
        return counts

    def seen_own(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Whether each user [...] has each of its own items [..., K], liked or not."""
        asked = items.reshape(users.size, items.shape[-1])
        marks = np.zeros(asked.shape, bool)
        for index in self.indexes:
            seen.mark_own(index.user_offsets, index.items, users.ravel(), asked, marks)
        return marks.reshape(items.shape)

    def seen_shared(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """[G, g, N]: whether each user [G, g] has each of its group's items [G, N], liked or not."""
        marks = np.zeros((*users.shape, items.shape[1]), bool)
        for index in self.indexes:
            seen.mark_shared(index.user_offsets, index.items, users, items, marks)
        return marks


def _warm_prefix(counts_by_split: list[np.ndarray]) -> np.ndarray:
    counts = np.sum(counts_by_split, axis=0)
    warm = counts[: np.count_nonzero(counts)]
    assert warm.all(), "warm codes must come first"
    return warm
