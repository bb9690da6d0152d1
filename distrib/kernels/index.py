"""Arrays that a draw reads, kept on the device while they fit."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrib.errors import UserError
from distrib.kernels.forms import use_numba

# An index may take this share of the device's free memory. Building it, the step and ranking need the rest.
INDEX_SHARE = 0.25


class IndexTooLarge(UserError):
    """The learner answers it by drawing on the host."""


class Index:
    """A NumPy array that tensors index. It is copied to their device when first asked there."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.ascontiguousarray(array)
        self._host = torch.from_dlpack(self.array)
        self._copies: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, places: Any) -> Any:
        if isinstance(places, np.ndarray):
            return self.array[places]
        whole = self.on(places.device)
        return whole.index_select(0, places.reshape(-1)).view(places.shape + whole.shape[1:])

    def search(self, values: Tensor, *, right: bool = False) -> Tensor:
        """How many entries of an ascending index are below each value, or with `right` not above it."""
        return torch.searchsorted(self.on(values.device), values.contiguous(), right=right)

    def on(self, device: torch.device) -> Tensor:
        if use_numba(device):
            return self._host
        if device.type not in self._copies:
            check_room(self._host.nbytes, device)
            self._copies[device.type] = self._host.to(device)
        return self._copies[device.type]


def check_room(size: int, device: torch.device) -> None:
    if size > INDEX_SHARE * free_bytes(device):
        raise IndexTooLarge(f"an index of {size / 1e9:.3g} GB is too large for the device's free memory")


def free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """It may be mapped and read-only."""
    return torch.from_dlpack(array).to(device)
