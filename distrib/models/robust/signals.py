"""What the default's score is made of.

taste        the cosine between the item's own vector and the sum of the history's
content      the same for their features' vectors
new_content  that again, for an item that only the catalogue has
trend        log of the item's count, with a row of age t at about 1 / (1 + t / the time scale)
count        log of the item's count
new          1 for an item that only the catalogue has
near         log(1 + 75 × the item's share of the history's strongest neighbours)
had          1 for an item of the history, where such items may be listed
habit        log(1 + the history's count of it)
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from distrib.data.batches import run_starts
from distrib.data.dataset import NANOSECONDS, Dataset
from distrib.data.history import History
from distrib.data.user_histories import UserHistories
from distrib.models.robust import neighbours
from distrib.models.scoring import PairTerms, ReadAt

# Until held-out rows say otherwise: for returning users, for visitors, and without times. These are typical of what
# was fitted on real logs' validation periods, leaning to the small and slow logs that have too few rows to say.
_DEFAULT_WEIGHTS = {
    "taste": (3.0, 2.7, 3.0),
    "content": (1.0, 1.0, 1.0),
    "new_content": (3.0, 3.0, 3.0),
    "trend": (0.8, 0.6, 0.0),
    "count": (0.15, 0.1, 0.4),
    "new": (0.0, 0.0, 0.0),
    "near": (1.8, 1.8, 3.0),
    "had": (0.7, 0.0, 0.7),
    "habit": (1.2, 0.8, 1.2),
}
NAMES = tuple(_DEFAULT_WEIGHTS)
COSINES, OF_ITEMS, NEAR, OF_OWN = slice(3), slice(3, 6), 6, slice(7, 9)

_TIME_SCALES_IN_SPAN = 500
_TIMES_SAMPLED = 100_000
# Counts at half-lives of so many time scales, each divided by that number, add up to a power law.
_TREND_HALF_LIVES = (1, 4, 16, 64, 256)
_NEIGHBOURS_HALF_LIFE = 100
# In rows of the mean weight. They keep a logarithm finite, and an item with a row or two from standing out.
_TREND_FLOOR, _COUNT_FLOOR = 2.0, 0.5
LATEST_ROWS = 1000
NEAR_SCALE = 75


def default_weights(has_times: bool, without: Sequence[str]) -> list[list[float]]:
    kinds = (0, 1) if has_times else (2, 2)
    return [[each[kind] * (name not in without) for name, each in _DEFAULT_WEIGHTS.items()] for kind in kinds]


def default_time_scale(history: History) -> float:
    """In seconds. The span is that of the latest 95% of the rows, as many logs begin with years of very few."""
    times = [index.times for index in history.indexes if index.times is not None]
    sample = np.concatenate([each[:: history.num_rows // _TIMES_SAMPLED + 1] for each in times])
    span = (history.end_time - int(np.quantile(sample, 0.05, method="lower"))) / NANOSECONDS
    return span / _TIME_SCALES_IN_SPAN or 1.0


def neighbours_half_life(time_scale: float | None) -> float | None:
    return time_scale and time_scale * _NEIGHBOURS_HALF_LIFE


def lists_own_items(dataset: Dataset) -> bool:
    return dataset.repeats or any(index.seen is not None for index in dataset.indexes.values())


def of_items(history: History, time_scale: float | None) -> np.ndarray:
    """[warm items + 1, 3]: trend, count and new. The last row is that of any item with no liked row."""

    def centred_log(counts: np.ndarray, floor: float) -> np.ndarray:
        logs = np.log(np.append(counts, 0) + floor * counts.sum() / history.item_counts.sum())
        return logs - logs.mean()

    found = np.zeros((history.num_items + 1, 3), np.float32)
    if time_scale and history.dataset.has_times:
        trend = np.sum([history.decayed_counts(time_scale * life) / life for life in _TREND_HALF_LIVES], axis=0)
        found[:, 0] = centred_log(trend, _TREND_FLOOR) if trend.any() else 0
    found[:, 1], found[-1, 2] = centred_log(history.item_weights, _COUNT_FLOOR), 1
    return found


def pooled(read_at: ReadAt, histories: UserHistories) -> Tensor:
    """The weighted sum of each history's vectors."""
    histories, weights = _weighted(histories)
    items, places = np.unique(histories.items, return_inverse=True)
    vectors = read_at("item", items.astype(np.int64))
    at, offsets, by = (torch.from_numpy(each).to(vectors.device) for each in (places, histories.offsets[:-1], weights))
    return embedding_bag(at, vectors, offsets, mode="sum", per_sample_weights=by)


class OfPairs(NamedTuple):
    """The signals that are 0 for most of a user's items."""

    near_items: Tensor  # [users, most]; −1 pads
    near: Tensor  # [users, most]
    own_keys: Tensor | None  # [pairs] ascending: user << 32 | item
    own: Tensor | None  # [pairs, 2]: had and habit

    def weighted(self, weights: Tensor) -> PairTerms:
        """With each user's weights [users, signals]."""
        count, width = self.near.shape
        items, values = self.near_items.ravel(), (self.near * weights[:, NEAR, None]).ravel()
        if self.own_keys is None or self.own is None:
            return PairTerms(torch.arange(0, (count + 1) * width, width, device=items.device), items, values)
        users, own_users = torch.arange(count + 1, device=items.device), self.own_keys >> 32
        owners, order = torch.cat([users[:-1].repeat_interleave(width), own_users]).sort(stable=True)
        items = torch.cat([items, (self.own_keys & 0xFFFFFFFF).to(items.dtype)])
        values = torch.cat([values, (self.own * weights[own_users, OF_OWN]).sum(1)])
        return PairTerms(torch.searchsorted(owners, users), items[order], values[order])

    def at(self, items: np.ndarray) -> Tensor:
        """[users, C, 3] for each user's items [users, C]."""
        asked = torch.from_numpy(items).to(self.near.device)
        found = self.near.new_zeros((*items.shape, 3))
        near_items, order = self.near_items.long().sort(1)
        places = torch.searchsorted(near_items, asked).clamp(max=near_items.shape[1] - 1)
        found[..., 0] = self.near.gather(1, order.gather(1, places)) * (near_items.gather(1, places) == asked)
        if self.own_keys is not None and self.own is not None:
            keys = torch.arange(len(asked), device=asked.device).unsqueeze(1) << 32 | asked
            places = torch.searchsorted(self.own_keys, keys).clamp(max=len(self.own_keys) - 1)
            found[..., 1:] = self.own[places] * (self.own_keys[places] == keys).unsqueeze(2)
        return found


def of_pairs(read_at: ReadAt, histories: UserHistories, history: History, most_near: int) -> OfPairs:
    with_own = lists_own_items(history.dataset)
    items, sums = neighbours.summed(read_at, *_weighted(histories), history.num_items, most_near, with_own)
    near = (sums * (NEAR_SCALE / sums.sum(1, keepdim=True).clamp(min=1e-30))).log1p_()
    if not with_own:
        return OfPairs(items, near, None, None)
    return OfPairs(items, near, *(torch.from_numpy(each).to(near.device) for each in of_own(histories)))


def of_own(histories: UserHistories) -> tuple[np.ndarray, np.ndarray]:
    """`OfPairs.own_keys` and `own`."""
    keys, places = np.unique(histories.owners << 32 | histories.items, return_inverse=True)
    counts = np.bincount(places, histories.weights, len(keys))
    return keys, np.stack([np.ones(len(keys)), np.log1p(counts)], 1, dtype=np.float32)


def _weighted(histories: UserHistories) -> tuple[UserHistories, np.ndarray]:
    """The latest rows, each at its weight / √(its place from the end). Rows of one time share their places."""
    if histories.lengths.max(initial=0) > LATEST_ROWS:
        histories = histories.latest(LATEST_ROWS)
    if histories.times is None:
        return histories, histories.weights_or_ones
    owners = histories.owners
    starts = run_starts(owners, histories.times)
    sizes = np.diff(starts, append=len(owners))
    places = histories.offsets[owners[starts] + 1] - starts - (sizes - 1) / 2
    return histories, histories.weights_or_ones / np.sqrt(places, dtype=np.float32).repeat(sizes)
