"""Some users' histories as tensors, which is what a signal scores."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from distrib.data.dataset import NANOSECONDS
from distrib.data.user_histories import UserHistories
from distrib.kernels.forms import use_numba
from distrib.kernels.index import upload
from distrib.models.scoring import Pick
from distrib.models.signals.arrays import Array, at_least, floats, library_of, like, unit

# Earlier rows count only towards a habit.
LATEST_ROWS = 1000


@dataclass(frozen=True, eq=False)
class HistoryRows:
    """The users' rows one after another, each user's oldest first."""

    offsets: Array  # [users + 1]
    owners: Array  # [rows]: the user's place
    items: Array  # [rows]
    weights: Array  # [rows]
    # Rows of one time, such as a basket's, share their places in the history. Without times no row is later.
    later: Array  # [rows]: how many of the user's rows come after its time
    ties: Array  # [rows]: how many have its time, itself included
    ages: Array  # [rows]: seconds from its time to the model's latest row; negative if the model has not seen it
    latest_ages: Array  # [users]
    is_visiting: Array  # [users]: whether the latest row is later than the model's
    is_long: bool  # whether a history may have more than LATEST_ROWS rows
    kept: dict[Any, Any] = field(default_factory=dict)  # what has been worked out from these rows

    @classmethod
    def of(cls, histories: UserHistories, end_time: int | None, device: torch.device) -> "HistoryRows":
        """Without an `end_time`, any times are left unread."""
        if len(histories.items) and not use_numba(device):
            return cls._made_on(device, histories, end_time)
        *arrays, is_long, _ = vars(cls.in_arrays(histories, end_time)).values()
        return cls(*(upload(each, device) for each in arrays), is_long=is_long)  # type: ignore[misc,arg-type]

    @classmethod
    def in_arrays(cls, histories: UserHistories, end_time: int | None) -> "HistoryRows":
        """With NumPy arrays for its tensors. A signal that `takes_arrays` may get one user's rows so."""
        offsets, times, lengths, count = histories.offsets, histories.times, histories.lengths, len(histories.items)
        owners = np.arange(len(lengths)).repeat(lengths)
        latest_ages, is_visiting = np.zeros(len(lengths), np.float32), np.zeros(len(lengths), bool)
        if times is None or end_time is None:
            later, ties, ages = np.zeros(count, np.int64), np.ones(count, np.int64), np.zeros(count, np.float32)
        else:
            is_edge = np.empty(count + 1, bool)
            np.not_equal(times[1:], times[:-1], out=is_edge[1:-1])
            is_edge[offsets] = True
            edges = is_edge.nonzero()[0]
            sizes = edges[1:] - edges[:-1]
            later, ties = offsets[1:].repeat(lengths) - edges[1:].repeat(sizes), sizes.repeat(sizes)
            ages = ((float(end_time) - times) / NANOSECONDS).astype(np.float32)
            latest = offsets[1:][some := lengths > 0] - 1
            latest_ages[some], is_visiting[some] = ages[latest], times[latest] > end_time
        items, weights = histories.items.astype(np.int64), histories.weights_or_ones
        is_long = count > LATEST_ROWS and lengths.max() > LATEST_ROWS
        return cls(offsets, owners, items, weights, later, ties, ages, latest_ages, is_visiting, is_long)

    @classmethod
    def _made_on(cls, device: torch.device, histories: UserHistories, end_time: int | None) -> "HistoryRows":
        """The same in tensors, so that a GPU's host only hands the rows over."""
        offsets, items = upload(histories.offsets, device), upload(histories.items, device).long()
        lengths, ones, latest = offsets.diff(), torch.ones_like(items), (offsets[1:] - 1).clamp(min=0)
        owners = torch.repeat_interleave(lengths, output_size=len(items))
        weights = ones.float() if histories.weights is None else upload(histories.weights, device)
        later, ties, ages, is_visiting = ones - 1, ones, (ones - 1).float(), lengths < 0
        if histories.times is not None and end_time is not None:
            times = upload(histories.times, device)
            runs = torch.nn.functional.pad(times[1:] != times[:-1], (1, 1)).index_fill_(0, offsets, True).cumsum(0)
            starts, stops = (torch.searchsorted(runs, runs[:-1], right=right) for right in (False, True))
            later, ties = offsets[1:][owners] - stops, stops - starts
            ages = ((float(end_time) - times.double()) / NANOSECONDS).float()
            is_visiting = (times[latest] > end_time) & (lengths > 0)
        of_users = ages[latest] * (lengths > 0), is_visiting, bool(histories.lengths.max() > LATEST_ROWS)
        return cls(offsets, owners, items, weights, later, ties, ages, *of_users)

    @classmethod
    def of_visitor(cls, items: Tensor, has_times: bool) -> "HistoryRows":
        """One user's items, which follow the log's end in turn. It is all tensors, so that a graph can be traced."""
        ones = torch.ones_like(items)
        places = ones.cumsum(0)
        offsets, later = torch.cat([places[:1] - 1, places[-1:]]), (places[-1] - places) * int(has_times)
        ages, is_visiting = (ones - 1).float(), torch.tensor([has_times], device=items.device)
        return cls(offsets, ones - 1, items, ones.float(), later, ones, ages, ages[:1], is_visiting, True)

    @property
    def num_users(self) -> int:
        return self.offsets.shape[0] - 1

    @cached_property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def numbers(self) -> Array:
        """[rows]: 0, 1, 2 …"""
        return library_of(self.items).ones_like(self.items).cumsum(0) - 1

    @cached_property
    def by_place(self) -> Array:
        """[rows]: each row's weight over the root of its place from the end."""
        weights, ties = self.weights, self.ties
        if self.is_long:
            weights = weights * (self.offsets[self.owners + 1] - self.numbers <= LATEST_ROWS)
            ties = at_least(library_of(ties).minimum(ties, LATEST_ROWS - self.later), 1)
        return weights * (floats(2 * self.later + ties + 1) / 2) ** -0.5

    @cached_property
    def firsts(self) -> Array:
        """[rows]: the first row that has the same user and item."""
        if isinstance(self.items, np.ndarray):
            _, firsts, pairs = np.unique(self.items, return_index=True, return_inverse=True)
            return firsts[pairs]
        if torch.compiler.is_exporting():
            return (self.items[:, None] == self.items).int().argmax(1)
        keys, order = (self.owners << 32 | self.items).sort(stable=True)
        return torch.empty_like(order).scatter_(0, order, order[torch.searchsorted(keys, keys)])

    def weighted(self, profiles: Tensor) -> Array:
        """[K, rows]: each row's weight times what each of K `place_profiles` gives its place."""
        sums, last = like(self.items, profiles), profiles.shape[1] - 1
        places, weights = self._spans
        ends = sums.take(places, 1, mode="clip") if isinstance(sums, np.ndarray) else sums[:, places.clamp(max=last)]
        return (ends[:, 1] - ends[:, 0]) * weights

    @cached_property
    def _spans(self) -> tuple[Array, Array]:
        """The places [2, rows] from and to which each row's time reaches, and its weight for each of them."""
        places = library_of(self.later).concatenate([self.later, self.later + self.ties]).reshape(2, -1)
        return places, self.weights / floats(self.ties)

    def sums(self, values: Array) -> Array:
        """[users], from a value for each row."""
        if self.num_users == 1:
            return values.sum()[None]
        return values.new_zeros(self.num_users).index_add_(0, self.owners, values)

    def sums_by_pair(self, values: Array) -> Array:
        """For values [K, rows], their sums over each user's rows of an item. They stand at its first row."""
        if isinstance(values, np.ndarray):
            return np.array([np.bincount(self.firsts, own, len(own)) for own in values])
        return torch.zeros_like(values).scatter_add_(1, self.firsts.expand_as(values), values)

    def bags(self, pick: Pick, table: str, weights: Array) -> Array:
        """[users, K, dim]: K weighted sums of each history's vectors, for weights [K, rows]."""
        vectors, places = pick(table, self.items)
        if self.num_users == 1:
            return (weights @ like(weights, vectors)[places])[None]
        starts = self.offsets[:-1]
        return torch.stack(
            [embedding_bag(places, vectors, starts, mode="sum", per_sample_weights=own) for own in weights], 1
        )

    def direction(self, pick: Pick, table: str) -> Array:
        """[users, dim] of length 1: the sum of each history's vectors `by_place`."""
        if (key := ("direction", table)) not in self.kept:
            self.kept[key] = unit(self.bags(pick, table, self.by_place[None])[:, 0])
        return self.kept[key]


def place_profiles(rates: tuple[float, ...], reach: int) -> Tensor:
    """[K, reach + 1]. In profile k the latest row counts 1, and each earlier one `rates[k]` of the next.

    They are running sums, so that rows of one time can share their places. A row under 1% is not worth reading.
    """
    shares = torch.tensor(rates).unsqueeze(1) ** torch.arange(reach)
    return torch.nn.functional.pad((shares * (shares >= 0.01)).cumsum(1), (1, 0))
