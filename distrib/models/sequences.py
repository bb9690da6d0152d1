"""Every user's rows in time order, for a draw."""

from functools import cached_property

import torch
from torch import Tensor

from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.kernels.cpu.windows import count_before
from distrib.kernels.forms import array_of, use_numba
from distrib.kernels.index import Index


class Sequences:
    """They are read when first asked for. Rows of one time are in a random order."""

    def __init__(self, history: History) -> None:
        self._history = history

    def lengths(self, rows: Rows) -> Tensor:
        """[G, g]: how many rows each row's user has."""
        return self._offsets[rows.users + 1] - self._offsets[rows.users]

    def at(self, users: Tensor, places: Tensor) -> Tensor:
        """The items at these places [..., L] of the users' histories [...]. A place outside one gives some item."""
        return self._items[(self._offsets[users].unsqueeze(-1) + places).clamp(0, self._last)].long()

    def count_before(self, rows: Rows) -> Tensor:
        """[G, g]: how many of its user's rows are earlier than each row. The method must read times."""
        assert rows.times is not None
        if use_numba(rows.users):
            found, asked = torch.empty_like(rows.times), (array_of(each).ravel() for each in (rows.users, rows.times))
            count_before(self._offsets.array, self._times.array, *asked, found.view(-1).numpy())
            return found
        starts, lengths, found = self._offsets[rows.users], self.lengths(rows), torch.zeros_like(rows.times)
        for power in reversed(range(self._halvings)):
            further = found + (1 << power)
            is_earlier = self._times[(starts + further - 1).clamp(max=self._last)] < rows.times
            found = further.where(is_earlier & (further <= lengths), found)
        return found

    def before(self, rows: Rows, count: int) -> tuple[Tensor, Tensor]:
        """The `count` items [G, g, count] before each row, the latest first, and 1.0 where the user had that many."""
        places = self.count_before(rows).unsqueeze(2) - 1 - torch.arange(count, device=rows.users.device)
        return self.at(rows.users, places), (places >= 0).float()

    @cached_property
    def _offsets(self) -> Index:
        return Index(self._history.by_user().offsets)

    @cached_property
    def _items(self) -> Index:
        return Index(self._history.by_user().items)

    @cached_property
    def _times(self) -> Index:
        times = self._history.by_user().times
        assert times is not None
        return Index(times)

    @cached_property
    def _last(self) -> int:
        return len(self._items) - 1

    @cached_property
    def _halvings(self) -> int:
        return int(self._history.user_counts.max()).bit_length()
