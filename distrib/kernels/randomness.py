"""Random numbers addressed by (key, stream, position), so that no draw depends on which rank makes it.

They are SplitMix64's. The tensor forms use operators alone, so this module does not import PyTorch.
"""

import hashlib
from typing import TYPE_CHECKING

import numpy as np

from distrib.kernels.cpu.randomness import FIRST, GOLDEN, SECOND, fill_uniform, shuffle

if TYPE_CHECKING:
    from torch import Tensor


def key_of(*parts: int | str) -> int:
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def scramble_tensor(states: "Tensor | int", positions: "Tensor") -> "Tensor":
    """The generator's output at each position. int64 wraps as uint64 does, but its right shift keeps the sign."""
    bits = states + (positions + 1) * (GOLDEN - 2**64)
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * (FIRST - 2**64)
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * (SECOND - 2**64)
    return bits ^ ((bits >> 31) & (2**33 - 1))


def unit_tensor(states: "Tensor", positions: "Tensor") -> "Tensor":
    """Uniform in [0, 1)."""
    return ((scramble_tensor(states, positions) >> 11) & (2**53 - 1)).double() * 2.0**-53


def uniform(key: int, streams: np.ndarray, count: int) -> np.ndarray:
    """[streams, count] numbers in [0, 1)."""
    values = np.empty((len(streams), count))
    fill_uniform(key, np.ascontiguousarray(streams, np.int64), values)
    return values


def permutation(key: int, stream: int, count: int) -> np.ndarray:
    order = np.arange(count)
    shuffle(key, int(stream), order)
    return order


def sample(values: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` of these codes, chosen by hash and kept in order."""
    if len(values) <= limit:
        return values
    draws = uniform(key_of("sample"), values, 1)[:, 0]
    return values[np.sort(np.argpartition(draws, limit)[:limit])]
