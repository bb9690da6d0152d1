"""Random numbers addressed by (key, stream, position), so that no draw depends on which rank makes it.

They are SplitMix64's. The tensor forms use operators alone, so this module does not import PyTorch.
"""

import hashlib
from typing import TYPE_CHECKING

import numpy as np

from distrib.kernels.jit import inline_kernel, kernel

if TYPE_CHECKING:
    from torch import Tensor

_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def key_of(*parts: int | str) -> int:
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def scramble_tensor(states: "Tensor | int", positions: "Tensor") -> "Tensor":
    """The generator's output at each position. int64 wraps as uint64 does, but its right shift keeps the sign."""
    bits = states + (positions + 1) * (_GOLDEN - 2**64)
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * (_FIRST - 2**64)
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * (_SECOND - 2**64)
    return bits ^ ((bits >> 31) & (2**33 - 1))


def unit_tensor(states: "Tensor", positions: "Tensor") -> "Tensor":
    """Uniform in [0, 1)."""
    return ((scramble_tensor(states, positions) >> 11) & (2**53 - 1)).double() * 2.0**-53


@inline_kernel
def scramble(state: int, position: int) -> np.uint64:
    bits = np.uint64(state) + (np.uint64(position) + np.uint64(1)) * np.uint64(_GOLDEN)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(_FIRST)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(_SECOND)
    return bits ^ (bits >> np.uint64(31))


@inline_kernel
def unit(state: int, position: int) -> float:
    return np.int64(scramble(state, position) >> np.uint64(11)) * 2.0**-53  # type: ignore[return-value]


def uniform(key: int, streams: np.ndarray, count: int) -> np.ndarray:
    """[streams, count] numbers in [0, 1)."""
    values = np.empty((len(streams), count))
    _fill(key, np.ascontiguousarray(streams, np.int64), values)
    return values


@kernel
def _fill(key: int, streams: np.ndarray, values: np.ndarray) -> None:
    for row in range(len(streams)):
        state = scramble(key, streams[row])
        for position in range(values.shape[1]):
            values[row, position] = unit(state, position)


def permutation(key: int, stream: int, count: int) -> np.ndarray:
    order = np.arange(count)
    _shuffle(key, int(stream), order)
    return order


@kernel
def _shuffle(key: int, stream: int, order: np.ndarray) -> None:
    state = scramble(key, stream)
    for last in range(len(order) - 1, 0, -1):
        other = int(unit(state, last) * (last + 1))
        order[last], order[other] = order[other], order[last]


def sample(values: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` of these codes, chosen by hash and kept in order."""
    if len(values) <= limit:
        return values
    draws = uniform(key_of("sample"), values, 1)[:, 0]
    return values[np.sort(np.argpartition(draws, limit)[:limit])]
