"""How much everyone has had an item, at several scales of time, and how long it has been there.

A trend is the log of a count in which a row of age t counts about 1 / (1 + t / its scale). The fitted weights of the
three trends and of the plain count say how fast a trend fades on this log; a negative one turns the rest into growth.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrib.data.dataset import NANOSECONDS
from distrib.data.history import History
from distrib.models.scoring import Pick, Read
from distrib.models.signals.arrays import at_least, at_most, library_of
from distrib.models.signals.history_rows import HistoryRows
from distrib.models.signals.signal import ItemSignal, Term, VectorSignal

_TIME_SCALES_IN_SPAN = 500
_TIMES_SAMPLED = 100_000
# Counts at five half-lives, each four times the last and divided by its length, add up to a power law.
_HALF_LIVES_IN_TREND = 5
# Each trend's first half-life is the time scale times 4 to this power.
_TRENDS = {"trend.fast": -2, "trend": 0, "trend.slow": 2}
# In rows of the mean weight. They keep a logarithm finite, and an item with a row or two from standing out.
_TREND_FLOOR, _COUNT_FLOOR = 2.0, 0.5
_MOMENTS = 32
# A period's hits fall on the same few items, so they say less of the items' own values than their number suggests.
ITEM_PRIOR = 100


class Popularity(ItemSignal):
    name = "popularity"
    terms: tuple[Term, ...] = (
        Term("count", 0.05, 0.05, 0.5, ITEM_PRIOR),
        Term("trend.fast", prior_hits=ITEM_PRIOR),
        Term("trend", 0.4, 0.3, prior_hits=ITEM_PRIOR),
        Term("trend.slow", 0.25, 0.15, prior_hits=ITEM_PRIOR),
        Term("trend.age", -0.15, -0.05, prior_hits=ITEM_PRIOR),
    )

    def __init__(self, method: Any) -> None:
        super().__init__(method)
        # Under split=last the log's end is nobody's present.
        self._has_trends = bool(self.time_scale) and not self.history.dataset.is_per_user
        self.terms = self.terms if self._has_trends else self.terms[:1]

    def of_items(self) -> np.ndarray:
        history, scale = self.history, self.options.time_scale
        columns = [centred_log(history, history.item_weights, _COUNT_FLOOR)]
        if self._has_trends:
            lives = 4.0 ** np.arange(min(_TRENDS.values()), max(_TRENDS.values()) + _HALF_LIVES_IN_TREND)
            counts = history.decayed_counts_at((scale * lives[::-1]).tolist())[::-1] / lives[:, None]
            for power in _TRENDS.values():
                trend = np.sum(counts[power - min(_TRENDS.values()) :][:_HALF_LIVES_IN_TREND], axis=0)
                columns.append(centred_log(history, trend, _TREND_FLOOR))
            ages = np.log1p(np.append(_ages(history), 0) / scale)
            columns.append(ages - ages.mean())
        return np.stack(columns, 1, dtype=np.float32)


class PopularityThen(VectorSignal):
    """Under split=last: how far above its usual share an item was at the time of the user's latest row."""

    name, takes_arrays = "popularity.then", True
    terms = (Term("trend.then", visiting=0.2),)

    @classmethod
    def applies(cls, history: History) -> bool:
        return history.dataset.is_per_user

    def width(self) -> int:
        return _MOMENTS

    def item_vectors(self, read: Read, items: np.ndarray) -> Tensor:
        return torch.from_numpy(self._by_moment[1].take(items, axis=0, mode="clip"))

    def user_vectors(self, pick: Pick, rows: HistoryRows) -> Tensor:
        """A share of each of the two moments around that time."""
        xp, ages = library_of(rows.ages), rows.latest_ages[:, None]
        moments = xp.asarray(self._by_moment[0], device=ages.device)
        passed = at_most(at_least((moments[:-1] - ages) / at_least(moments[:-1] - moments[1:], 1), 0), 1)
        return xp.concatenate([ages * 0 + 1, passed], 1) - xp.concatenate([passed, ages * 0], 1)

    @cached_property
    def _by_moment(self) -> tuple[np.ndarray, np.ndarray]:
        """The moments' ages in seconds, with as many rows between each two, and the values [items + 1, moments]."""
        history = self.history
        moments = np.quantile(_sampled_times(history), np.arange(1, _MOMENTS + 1) / _MOMENTS, method="lower")
        counts = np.zeros((history.num_items + 1, _MOMENTS), np.float32)
        for index in history.indexes:
            items = np.arange(history.num_items).repeat(np.diff(index.item_offsets[: history.num_items + 1]))
            np.add.at(counts, (items, moments[:-1].searchsorted(index.times)), 1)  # type: ignore[arg-type]
        usual = np.log(counts.sum(1, keepdims=True) + _TREND_FLOOR)
        for moment in range(1, _MOMENTS):
            counts[:, moment] += counts[:, moment - 1] / 3
        values = np.log(counts * (history.num_rows / counts.sum(0).clip(min=1)) + _TREND_FLOOR) - usual
        return ((float(history.end_time) - moments) / NANOSECONDS).astype(np.float32), values.astype(np.float32)


def default_time_scale(history: History) -> float:
    """In seconds. The span is that of the latest 95% of the rows, as many logs begin with years of very few."""
    span = (history.end_time - int(np.quantile(_sampled_times(history), 0.05, method="lower"))) / NANOSECONDS
    return span / _TIME_SCALES_IN_SPAN or 1.0


def _sampled_times(history: History) -> np.ndarray:
    times = [index.times for index in history.indexes if index.times is not None]
    return np.concatenate([each[:: history.num_rows // _TIMES_SAMPLED + 1] for each in times])


def _ages(history: History) -> np.ndarray:
    """Seconds since each warm item's first row."""
    firsts = np.full(history.num_items, history.end_time)
    for index in history.indexes:
        assert index.times is not None
        items = np.flatnonzero(np.diff(index.item_offsets))
        firsts[items] = np.minimum(firsts[items], index.times[index.item_offsets[items]])
    return (float(history.end_time) - firsts).clip(min=0) / NANOSECONDS


def centred_log(history: History, counts: np.ndarray, floor: float) -> np.ndarray:
    """The last value is that of an item with no liked row."""
    logs = np.log(np.append(counts, 0) + (floor * counts.sum() / history.item_counts.sum() or 1))
    return logs - logs.mean()
