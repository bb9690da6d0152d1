"""Whether a user has an item."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import index, team
from distrib.kernels.cache_hints import ROWS_AHEAD, prefetch, will_read
from distrib.kernels.forms import array_of, use_numba
from distrib.kernels.jit import inline_kernel, kernel

_BUCKETS = 4096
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
        return self._mark(_mark_shared, array_of(users), array_of(items))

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


@inline_kernel
def _last_up_to(items: np.ndarray, start: int, length: int, wanted: int) -> int:
    """The place of the list's last item that is not above `wanted`, or else its first."""
    while length > 1:
        half = length >> 1
        start += half * (items[start + half] <= wanted)
        length -= half
    return start


@kernel
def mark_own(offsets: np.ndarray, items: np.ndarray, users: np.ndarray, asked: np.ndarray, seen: np.ndarray) -> None:
    """Each user [R] is asked about its own items [R, K]."""
    for row in range(len(users)):
        if row + 2 * ROWS_AHEAD < len(users):
            prefetch(offsets.ctypes.data, users[row + 2 * ROWS_AHEAD] * offsets.itemsize)  # type: ignore[call-arg]
            start, stop = offsets[users[row + ROWS_AHEAD]], offsets[users[row + ROWS_AHEAD] + 1]
            will_read(items.ctypes.data, start * items.itemsize, (stop - start) * items.itemsize)
        start, stop = offsets[users[row]], offsets[users[row] + 1]
        for column in range(asked.shape[1] if stop > start else 0):
            seen[row, column] |= (
                items[_last_up_to(items, start, stop - start, asked[row, column])] == asked[row, column]
            )


def _mark_shared(
    offsets: np.ndarray, items: np.ndarray, users: np.ndarray, asked: np.ndarray, seen: np.ndarray
) -> None:
    chains = np.full(_BUCKETS, -1, np.int32), np.empty(asked.shape[1], np.int32)
    _walk_lists(offsets, items, users.ravel(), asked, seen, *chains)


@kernel
def _walk_lists(
    offsets: np.ndarray,
    items: np.ndarray,
    users: np.ndarray,
    asked: np.ndarray,
    seen: np.ndarray,
    first_column: np.ndarray,
    next_column: np.ndarray,
) -> None:
    """Looks each user's items up in a hash table of the group's."""
    size, count = seen.shape[1], seen.shape[2]
    for group in range(len(asked)):
        for column in range(count):
            bucket = asked[group, column] & (_BUCKETS - 1)
            next_column[column] = first_column[bucket]
            first_column[bucket] = column
        for row in range(size):
            place = group * size + row
            if place + 2 * ROWS_AHEAD < len(users):
                prefetch(offsets.ctypes.data, users[place + 2 * ROWS_AHEAD] * offsets.itemsize)  # type: ignore[call-arg]
                start, stop = offsets[users[place + ROWS_AHEAD]], offsets[users[place + ROWS_AHEAD] + 1]
                will_read(items.ctypes.data, start * items.itemsize, (stop - start) * items.itemsize)
            start, stop = offsets[users[place]], offsets[users[place] + 1]
            if stop - start > 8 * count:  # searching a very long list beats walking it
                for column in range(count):
                    wanted = asked[group, column]
                    seen[group, row, column] |= items[_last_up_to(items, start, stop - start, wanted)] == wanted
                continue
            for pair in range(start, stop):
                match = first_column[items[pair] & (_BUCKETS - 1)]
                while match >= 0:
                    seen[group, row, match] |= asked[group, match] == items[pair]
                    match = next_column[match]
        for column in range(count):
            first_column[asked[group, column] & (_BUCKETS - 1)] = -1
