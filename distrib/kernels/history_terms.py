"""The CPU's form of the default method's work on histories. For one user, its many small tensor operations cost far
more than their arithmetic.

Histories are `offsets` into rows, and `places` gives each row's item among the vectors.
"""

import numpy as np

from distrib.kernels.cpu.jit import float_kernel, kernel


@kernel
def weigh_rows(offsets: np.ndarray, times: np.ndarray, latest: int, weights: np.ndarray) -> None:
    """Divides by √(the place from the end), which rows of one time share, and zeroes all but the `latest` rows."""
    for user in range(len(offsets) - 1):
        stop = offsets[user + 1]
        start = max(offsets[user], stop - latest)
        for row in range(offsets[user], start):
            weights[row] = 0
        while len(times) and start < stop:
            end = start + 1
            while end < stop and times[end] == times[start]:
                end += 1
            for row in range(start, end):
                weights[row] /= np.sqrt(np.float32(stop - start - (end - start - 1) / 2))
            start = end


@float_kernel
def pool(
    offsets: np.ndarray,
    places: np.ndarray,
    weights: np.ndarray,
    vectors: np.ndarray,
    dim: int,
    lengths: np.ndarray,
    pooled: np.ndarray,
) -> None:
    """Each history's weighted sum, with each `dim` columns at their own length. Further parts repeat the last."""
    for user in range(len(pooled)):
        for part in range(pooled.shape[1] // dim):
            own, first = pooled[user, part * dim : (part + 1) * dim], min(part * dim, vectors.shape[1] - dim)
            for row in range(offsets[user], offsets[user + 1]):
                vector, weight = vectors[places[row], first : first + dim], weights[row]
                for column in range(dim):
                    own[column] += weight * vector[column]
            squares = np.float32(0)
            for column in range(dim):
                squares += own[column] * own[column]
            factor = lengths[user, part] / max(np.sqrt(squares), np.float32(1e-12))
            for column in range(dim):
                own[column] *= factor


@kernel
def weigh_near(sums: np.ndarray, scale: float, weights: np.ndarray) -> None:
    for user in range(len(sums)):
        total = 1e-30
        for place in range(sums.shape[1]):
            total += sums[user, place]
        for place in range(sums.shape[1]):
            sums[user, place] = np.log(np.float32(1 + sums[user, place] * scale / total)) * weights[user]
