"""Whether a user has an item."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import index
from distrib.kernels.cpu import team
from distrib.kernels.cpu.seen import mark_own, mark_shared
from distrib.kernels.forms import array_of, use_numba

_ITEM_BITS = 31
# What a question costs, in floats of a plain pass.
_FLOATS_A_SEARCH = 128


class Pairs:
    """Of some splits, each given as offsets [users + 1] and each user's items, ascending."""

    def __init__(self, lists: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        self._lists = lists
        self._keys: Tensor | None = None

    def own(self, users: Tensor, items: Tensor) -> Tensor:
        """Whether each user [...] has each of its own items [..., K]."""
        if not use_numba(users):
            return self._holds(users.unsqueeze(-1), items)
        marks = self._mark(mark_own, array_of(users).ravel(), array_of(items).reshape(users.numel(), -1))
        return marks.view(items.shape)

    def shared(self, users: Tensor, items: Tensor) -> Tensor:
        """[G, g, N]: whether each user [G, g] has each of its group's items [G, N]."""
        if not use_numba(users):
            return self._holds(users.unsqueeze(2), items.unsqueeze(1))
        return self._mark(mark_shared, array_of(users), array_of(items))

    def _holds(self, users: Tensor, items: Tensor) -> Tensor:
        if self._keys is None:
            self._keys = self._sorted_keys(users.device)
        wanted = (users << _ITEM_BITS) + items
        return self._keys[torch.searchsorted(self._keys, wanted).clamp(max=len(self._keys) - 1)] == wanted

    def _sorted_keys(self, device: torch.device) -> Tensor:
        # Sorting takes several times the keys' own 8 bytes a pair.
        index.check_room(16 * sum(len(items) for _, items in self._lists), device)
        keys = []
        for offsets, items in self._lists:
            lengths = index.upload(offsets, device).diff()
            users = torch.arange(len(lengths), device=device).repeat_interleave(lengths, output_size=len(items))
            keys.append((users << _ITEM_BITS) + index.upload(items, device))
        return keys[0] if len(keys) == 1 else torch.cat(keys).sort().values

    def _mark(self, mark: Callable[..., None], users: np.ndarray, asked: np.ndarray) -> Tensor:
        marks = np.zeros((*users.shape, asked.shape[1]), bool)

        def ask(start: int, stop: int) -> None:
            for offsets, items in self._lists:
                mark(offsets, items, users[start:stop], asked[start:stop], marks[start:stop])

        team.run(ask, team.ranges(len(users), users.size * _FLOATS_A_SEARCH))
        return torch.from_numpy(marks)
