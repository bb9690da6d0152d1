"""Random numbers addressed by (key, stream, position), so that no draw depends on which rank makes it."""

import hashlib

import numpy as np

from distrib.kernels.jit import kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def key_of(*parts: int | str) -> int:
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@kernel
def scramble(state: int, position: int) -> np.uint64:
    """SplitMix64's output at `position`."""
    bits = np.uint64(state) + (np.uint64(position) + np.uint64(1)) * _GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def unit(state: int, position: int) -> float:
    """Uniform in [0, 1)."""
    return np.int64(scramble(state, position) >> np.uint64(11)) * 2.0**-53  # type: ignore[return-value]


@kernel
def uniform(key: int, streams: np.ndarray, count: int) -> np.ndarray:
    """[streams, count] numbers in [0, 1)."""
    values = np.empty((len(streams), count))
    for row in range(len(streams)):
        state = scramble(key, streams[row])
        for position in range(count):
            values[row, position] = unit(state, position)
    return values


@kernel
def permutation(key: int, stream: int, count: int) -> np.ndarray:
    state = scramble(key, stream)
    order = np.arange(count)
    for last in range(count - 1, 0, -1):
        other = int(unit(state, last) * (last + 1))
        order[last], order[other] = order[other], order[last]
    return order


def sample(values: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` of these codes, chosen by hash and kept in order."""
    if len(values) <= limit:
        return values
    draws = uniform(key_of("sample"), values.astype(np.int64), 1)[:, 0]
    return values[np.sort(np.argpartition(draws, limit)[:limit])]
