"""TIDE's analyses of how ratings go with popularity, on the training rows, liked or not."""

import math
from typing import NamedTuple

import numpy as np

from distrib.data.blocks import order_by
from distrib.data.dataset import NANOSECONDS
from distrib.data.history import History
from distrib.evaluation import traits
from distrib.kernels import randomness
from distrib.report.estimates import Estimate, Mean

BINS = 30
FEWEST_RATINGS = 10
MOST_ROWS = 2_000_000
_HALF_YEAR_SECONDS = 182.5 * 86400


class Correlations(NamedTuple):
    values: np.ndarray  # one for each item whose ratings and clicks both vary
    window_seconds: float
    sampled_from: int | None


class Ratings:
    def __init__(self, history: History) -> None:
        self._history, self.means = history, traits.ratings_and_counts(history)[0]
        # Counting liked rows alone would tie popularity to the rating by construction.
        self.counts = np.zeros(history.dataset.num_items, np.int64)
        for rows in history.dataset.rows(["train"], ["item"]):
            np.add.at(self.counts, rows["item"], 1)
        self._rated = np.flatnonzero(np.isfinite(self.means))

    def by_bin(self, values: np.ndarray) -> list[Mean]:
        """Items' mean rating in equal bins of `values`. Ties fall in random order."""
        items = self._rated[np.lexsort((_draws(self._rated), values[self._rated]))]
        bins = np.array_split(items, min(BINS, len(items)))
        return [Estimate.of(part, self.means[part]).mean(bounds=(-math.inf, math.inf)) for part in bins]

    def kendall(self, values: np.ndarray) -> float | None:
        return traits.kendall_tau(values[self._rated], self.means[self._rated])

    def correlations(self) -> Correlations:
        """Pearson's, for each item, of a rating with the item's clicks in the window before it."""
        history = self._history
        window = min(_HALF_YEAR_SECONDS, history.span_seconds / 4)
        eligible = np.flatnonzero((self.counts >= FEWEST_RATINGS) & (self.counts <= MOST_ROWS))
        eligible = eligible[_draws(eligible).argsort()]
        chosen = np.zeros(len(self.counts), bool)
        chosen[eligible[self.counts[eligible].cumsum() <= MOST_ROWS]] = True
        parts = [
            [rows[name][chosen[rows["item"]]] for name in ("item", "time", "rating")]
            for rows in history.dataset.rows(["train"], ["item", "time", "rating"])
        ]
        items, times, ratings = (np.concatenate(column) for column in zip(*parts, strict=True))
        # Rows are in time order, so a row's number stands for its time, and fits in one key beside its item.
        order = order_by(items)
        prefixes, ratings = items[order].astype(np.int64) << 32, ratings[order]
        until, since = (
            (prefixes | order).searchsorted(prefixes | times.searchsorted(edge)[order])
            for edge in (times, times - int(window * NANOSECONDS))
        )
        rated = np.isfinite(ratings)
        groups = np.cumsum(np.diff(prefixes[rated], prepend=-1) > 0) - 1
        pairs = (until - since)[rated], ratings[rated]
        x, y = (each - (np.bincount(groups, each) / np.bincount(groups))[groups] for each in pairs)
        spread = np.sqrt(np.bincount(groups, x * x) * np.bincount(groups, y * y))
        values = np.bincount(groups, x * y)[spread > 0] / spread[spread > 0]
        return Correlations(values.clip(-1, 1), window, len(eligible) if chosen.sum() < len(eligible) else None)


def _draws(items: np.ndarray) -> np.ndarray:
    return randomness.uniform(randomness.key_of("report"), items, 1)[:, 0]
