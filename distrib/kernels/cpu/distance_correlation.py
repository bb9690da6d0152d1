"""dCor and its gradients in one pass, a sample at a time on each thread."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from torch import Tensor

from distrib.errors import UserError
from distrib.kernels.cpu import gather, team
from distrib.kernels.cpu.jit import float_kernel, piece
from distrib.kernels.cpu.matrices import multiply, padded
from distrib.kernels.forms import array_of, with_gradients
from distrib.kernels.gather import Picked
from distrib.resources import Spares

Both = tuple[np.ndarray, np.ndarray]
# Below this share of two vectors' squared norms, their squared distance is rounding: they are the same vector.
SAME = 1e-12


def weighted_sum(parts: Sequence[Picked], masks: Sequence[Tensor | None], weights: Tensor) -> Tensor:
    """`parts` has each sample's left and right points in turn, and `masks` which of them count."""
    rows, places = [array_of(part.rows) for part in parts], [array_of(part.places) for part in parts]
    factors, size = weights.tolist(), places[0].shape[1]
    shapes = {(*at.shape, own.shape[1]) for at, own in zip(places, rows, strict=True)}
    if shapes != {(len(factors), size, rows[0].shape[1])}:
        raise UserError(f"dCor takes points of one shape, [{len(factors)}, n, D], and was given {sorted(shapes)}")
    gradients = np.empty((len(parts), len(factors), size, rows[0].shape[1]), rows[0].dtype)
    correlations, even = np.empty((len(masks), len(factors))), np.full(size, 1 / size)
    scratch = _scratch(size, rows[0].shape[1])

    def correlate(pair: int, sample: int) -> None:
        left, right, counted = 2 * pair, 2 * pair + 1, masks[pair]
        shares = even if counted is None else (own := counted.numpy()[sample]) / own.sum()
        given = (rows[left], rows[right]), (places[left][sample], places[right][sample]), shares, factors[sample]
        found = gradients[left, sample], gradients[right, sample]
        with scratch.lent() as room:
            correlations[pair, sample] = _pass(*given, found, *room)

    team.run(correlate, list(np.ndindex(correlations.shape)))
    totals = [np.zeros_like(own) for own in rows]
    for total, at, own in zip(totals, places, gradients, strict=True):
        gather.add_rows(total, at, own, 0, size, 0, len(total))
    return with_gradients(
        np.asarray((correlations @ factors).sum(), rows[0].dtype), totals, [part.rows for part in parts]
    )


@lru_cache(maxsize=4)
def _scratch(size: int, dim: int) -> Spares[list[np.ndarray]]:
    shapes = (2 * size, dim), (dim, size), (size, dim), (2 * size, size), (2 * size, size), (2, size)
    return Spares(lambda: [padded(*shape, dtype=np.float64) for shape in shapes])


@float_kernel
def _pass(rows: Both, places: Both, shares: np.ndarray, factor: float, gradients: Both, *scratch: np.ndarray) -> float:
    points, transposed, pulled, gram, distances, means = scratch
    size, dim = gradients[0].shape
    for side in range(2):
        for row in range(size):
            for column in range(dim):
                points[side * size + row, column] = rows[side][places[side][row], column]
        for column in range(dim):
            for row in range(size):
                transposed[column, row] = points[side * size + row, column]
        multiply((gram, side * size), (points, side * size), (transposed, 0), (size, dim), False, False)  # type: ignore[call-arg]
    correlation = _correlate(gram, shares, factor, distances, means)
    for side in range(2):
        multiply((pulled, 0), (gram, side * size), (points, side * size), (size, size), False, False)  # type: ignore[call-arg]
        for row in range(size):
            for column in range(dim):
                gradients[side][row, column] = pulled[row, column]
    return correlation


@piece
def _correlate(gram: np.ndarray, shares: np.ndarray, factor: float, distances: np.ndarray, means: np.ndarray) -> float:
    """It leaves in `gram` [2n, n] the matrices whose products with the points are the gradients of factor × dCor."""
    size = len(shares)
    for side in range(2):
        for row in range(size):
            means[side, row] = gram[side * size + row, row]
        for row in range(size):
            own = means[side, row]
            for column in range(size):
                both = own + means[side, column]
                squared = both - 2 * gram[side * size + row, column]
                distances[side * size + row, column] = np.sqrt(0.0 if squared <= SAME * both else squared)
        whole = 0.0
        for row in range(size):
            total = 0.0
            for column in range(size):
                total += distances[side * size + row, column] * shares[column]
            means[side, row] = total
            whole += total * shares[row]
        for row in range(size):
            means[side, row] -= whole / 2
    left_variance = right_variance = covariance = 0.0
    for row in range(size):
        for column in range(size):
            left = distances[row, column] - means[0, row] - means[0, column]
            right = distances[size + row, column] - means[1, row] - means[1, column]
            share = shares[row] * shares[column]
            left_variance += share * left * left
            right_variance += share * right * right
            covariance += share * left * right
    constant = covariance <= 0
    correlation = 0.0 if constant else np.sqrt(covariance / np.sqrt(left_variance * right_variance))
    for side in range(2):
        by_own = 0.0 if constant else factor * correlation / (right_variance if side else left_variance)
        by_other = 0.0 if constant else factor * correlation / covariance
        for row in range(size):
            shift, share, total = by_own * means[side, row] - by_other * means[1 - side, row], shares[row], 0.0
            for column in range(size):
                distance = distances[side * size + row, column]
                pull = by_own * (distance - means[side, column]) - shift
                pull -= by_other * (distances[(1 - side) * size + row, column] - means[1 - side, column])
                gram[side * size + row, column] = pull = (
                    share * shares[column] * pull / distance if distance > 0 else 0.0
                )
                total += pull
            gram[side * size + row, row] = -total
    return correlation
