"""One rank's share of a step, in tensors, and the random numbers that belong to it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distrib.errors import UserError
from distrib.kernels import randomness
from distrib.kernels.forms import use_numba


@dataclass(frozen=True)
class Layout:
    """How a global batch is cut into groups. The last group is short if the sizes do not divide."""

    batch_size: int
    group_size: int

    @property
    def num_groups(self) -> int:
        return math.ceil(self.batch_size / self.group_size)

    def share(self, rank: int, num_ranks: int) -> np.ndarray:
        return np.array_split(np.arange(self.num_groups), num_ranks)[rank]

    def group_sizes(self, num_rows: int) -> np.ndarray:
        return np.clip(num_rows - np.arange(self.num_groups) * self.group_size, 0, self.group_size)


@dataclass(frozen=True)
class Rows:
    """G groups of g rows. A short group repeats its rows, with no weight."""

    users: Tensor  # [G, g]
    items: Tensor  # [G, g]
    times: Tensor | None  # [G, g]
    weights: Tensor  # [G, g]: the row's weight / batch size, or 0 for padding
    row_keys: Tensor | None  # [G, g]: a hash of what each row is, whatever its place in the epoch
    epoch: Tensor  # []
    # By purpose, the key of its random numbers. On the host they follow from `key` when first asked for.
    keys: dict[str, Tensor]
    key: int | None  # from (seed, step)
    first_group: int  # its place in the global batch; the others follow it
    layout: Layout

    @classmethod
    def of(
        cls,
        users: np.ndarray,
        items: np.ndarray,
        times: np.ndarray | None,
        weights: np.ndarray,
        groups: np.ndarray,
        layout: Layout,
        epoch: int,
        key: int,
        row_keys: np.ndarray | None = None,
    ) -> "Rows":
        tensors: list = [None if each is None else torch.from_numpy(each) for each in (times, weights, row_keys)]
        first = int(groups[0]) if len(groups) else 0
        return cls(torch.from_numpy(users), torch.from_numpy(items), *tensors, _scalar(epoch), {}, key, first, layout)  # type: ignore[call-arg]

    @property
    def groups(self) -> range:
        return range(self.first_group, self.first_group + len(self.users))

    def key_for(self, purpose: str) -> Tensor:
        """[]: fixed by (seed, step, purpose), and the same on every rank."""
        if purpose not in self.keys:
            if self.key is None:
                raise UserError(f"a draw must ask for the same random numbers at every step, and {purpose!r} is new")
            self.keys[purpose] = _scalar(randomness.key_of(self.key, purpose))
        return self.keys[purpose]

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        """[G, *shape] float64 numbers in [0, 1), fixed by (seed, step, group, purpose)."""
        groups = self._range(len(self.users)) + self.first_group
        return self._uniform(self.key_for(purpose), groups, math.prod(shape)).view(len(groups), *shape)

    def integers(self, purpose: str, high: int, *shape: int) -> Tensor:
        return (self.uniform(purpose, *shape) * high).long()

    def uniform_per_row(self, purpose: str, count: int) -> Tensor:
        """[G, g, count]. Where rows have keys, a row added to the log changes no other row's numbers."""
        if self.row_keys is None:
            return self.uniform(purpose, self.layout.group_size, count)
        values = self._uniform(_constant_key(purpose), self.row_keys.flatten(), count)
        return values.view(*self.users.shape, count)

    def _uniform(self, key: Tensor | int, streams: Tensor, count: int) -> Tensor:
        if use_numba(streams):
            return torch.from_numpy(randomness.uniform(int(key), streams.numpy(), count))
        return randomness.unit_tensor(randomness.scramble_tensor(key, streams).unsqueeze(1), self._range(count))

    def _range(self, count: int) -> Tensor:
        numbers = torch.arange(count, device=self.users.device)
        # This adds 0. Without it the compiler folds range × constant into an index, where 64 bits do not fit.
        return numbers if use_numba(numbers) else numbers + (self.epoch >> 63)


def _scalar(value: int) -> Tensor:
    return torch.from_numpy(np.array(value, np.int64))


def _constant_key(purpose: str) -> int:
    """In plain arithmetic, which the compiler can follow."""
    key = 0
    for letter in purpose:
        key = (key * 1_000_003 + ord(letter)) % 2**31
    return key
