"""Some users' histories as tensors, which is what a signal scores."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from distrib.data.dataset import NANOSECONDS
from distrib.data.user_histories import UserHistories
from distrib.kernels.forms import use_numba
from distrib.kernels.index import upload
from distrib.models.scoring import Pick

# Earlier rows count only towards a habit.
LATEST_ROWS = 1000


@dataclass(frozen=True, eq=False)
class HistoryRows:
    """The users' rows one after another, each user's oldest first."""

    offsets: Tensor  # [users + 1]
    owners: Tensor  # [rows]: the user's place
    items: Tensor  # [rows]
    weights: Tensor  # [rows]
    # Rows of one time, such as a basket's, share their places in the history. Without times no row is later.
    later: Tensor  # [rows]: how many of the user's rows come after its time
    ties: Tensor  # [rows]: how many have its time, itself included
    ages: Tensor  # [rows]: seconds from its time to the model's latest row; negative if the model has not seen it
    latest_ages: Tensor  # [users]
    is_visiting: Tensor  # [users]: whether the latest row is later than the model's
    is_long: bool  # whether a history may have more than LATEST_ROWS rows
    _directions: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, histories: UserHistories, end_time: int, device: torch.device) -> "HistoryRows":
        offsets, times, lengths, count = histories.offsets, histories.times, histories.lengths, len(histories.items)
        if count and not use_numba(device):
            return cls._made_on(device, histories, end_time)
        owners = np.arange(len(lengths)).repeat(lengths)
        latest_ages, is_visiting = np.zeros(len(lengths), np.float32), np.zeros(len(lengths), bool)
        if times is None:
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
        arrays = offsets, owners, items, weights, later, ties, ages, latest_ages, is_visiting
        return cls(*(upload(each, device) for each in arrays), is_long=lengths.max(initial=0) > LATEST_ROWS)  # type: ignore[misc,arg-type]

    @classmethod
    def _made_on(cls, device: torch.device, histories: UserHistories, end_time: int) -> "HistoryRows":
        """The same in tensors, so that a GPU's host only hands the rows over."""
        offsets, items = upload(histories.offsets, device), upload(histories.items, device).long()
        lengths, ones, latest = offsets.diff(), torch.ones_like(items), (offsets[1:] - 1).clamp(min=0)
        owners = torch.repeat_interleave(lengths, output_size=len(items))
        weights = ones.float() if histories.weights is None else upload(histories.weights, device)
        later, ties, ages, is_visiting = ones - 1, ones, (ones - 1).float(), lengths < 0
        if histories.times is not None:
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
    def lengths(self) -> Tensor:
        return self.offsets[1:] - self.offsets[:-1]

    @cached_property
    def by_place(self) -> Tensor:
        """[rows]: each row's weight over the root of its place from the end."""
        if not self.is_long:
            return self.weights * torch.add(self.later + 0.5, self.ties, alpha=0.5).rsqrt()
        ties = torch.minimum(self.ties, LATEST_ROWS - self.later).clamp(min=1)
        is_read = self.offsets[self.owners + 1] - torch.ones_like(self.items).cumsum(0) < LATEST_ROWS
        return self.weights * (self.later + (ties + 1) / 2).rsqrt() * is_read

    @cached_property
    def firsts(self) -> Tensor:
        """[rows]: the first row that has the same user and item."""
        if torch.compiler.is_exporting():
            return (self.items[:, None] == self.items).int().argmax(1)
        keys, order = (self.owners << 32 | self.items).sort(stable=True)
        return torch.empty_like(order).scatter_(0, order, order[torch.searchsorted(keys, keys)])

    def weighted(self, profiles: Tensor) -> Tensor:
        """[K, rows]: each row's weight times what each of K `place_profiles` gives its place."""
        last = profiles.shape[1] - 1
        start, stop = (profiles[:, places.clamp(max=last)] for places in (self.later, self.later + self.ties))
        return (stop - start) * (self.weights / self.ties)

    def sums(self, values: Tensor) -> Tensor:
        """[users], from a value for each row."""
        return values.new_zeros(self.num_users).index_add_(0, self.owners, values)

    def bags(self, pick: Pick, table: str, weights: Tensor) -> Tensor:
        """[users, K, dim]: K weighted sums of each history's vectors, for weights [K, rows]."""
        vectors, places = pick(table, self.items)
        if self.num_users == 1:
            return (weights @ vectors.index_select(0, places)).unsqueeze(0)
        starts = self.offsets[:-1]
        return torch.stack(
            [embedding_bag(places, vectors, starts, mode="sum", per_sample_weights=own) for own in weights], 1
        )

    def direction(self, pick: Pick, table: str) -> Tensor:
        """[users, dim] of length 1: the sum of each history's vectors `by_place`."""
        if table not in self._directions:
            self._directions[table] = normalize(self.bags(pick, table, self.by_place.unsqueeze(0))[:, 0])
        return self._directions[table]


def place_profiles(rates: tuple[float, ...], reach: int) -> Tensor:
    """[K, reach + 1]. In profile k the latest row counts 1, and each earlier one `rates[k]` of the next.

    They are running sums, so that rows of one time can share their places. A row under 1% is not worth reading.
    """
    shares = torch.tensor(rates).unsqueeze(1) ** torch.arange(reach)
    return torch.nn.functional.pad((shares * (shares >= 0.01)).cumsum(1), (1, 0))
