"""Székely's dCor between two sets of points; 0 where either is constant.

It is in float64, since float32 distances alone would make the result depend on the number of ranks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import gather, team
from distrib.kernels.forms import array_of, use_numba, with_gradients
from distrib.kernels.gather import Picked
from distrib.kernels.jit import float_kernel

# Below this share of two vectors' squared norms, their squared distance is rounding: they are the same vector.
_SAME = 1e-12


class Samples(NamedTuple):
    left: Tensor | Picked  # [P, n, D]
    right: Tensor | Picked  # [P, n, D]
    counted: Tensor | None = None  # [P, n]: which points count; by default all


def distance_correlation(samples: Sequence[Samples], weights: Tensor) -> Tensor:
    """Σ weights [P] × dCor, over all the samples, which have one shape."""
    if use_numba(weights):
        return _with_numba(samples, weights)
    lefts, rights = [gather.gathered(each.left) for each in samples], [gather.gathered(each.right) for each in samples]
    all_points = torch.ones_like(lefts[0][..., 0], dtype=torch.bool)
    counted = torch.cat([all_points if each.counted is None else each.counted for each in samples]).double()
    found = _correlations(torch.cat(lefts), torch.cat(rights), counted / counted.sum(1, keepdim=True))
    return (found.view(len(samples), -1).to(weights.dtype) * weights).sum()


def _correlations(left: Tensor, right: Tensor, shares: Tensor) -> Tensor:
    """[P], where the points have shares [P, n] that add up to 1."""
    points = torch.stack([left, right]).double()
    squares = points.square().sum(3)
    sums = squares.unsqueeze(2) + squares.unsqueeze(3)
    squared = sums - 2 * (points @ points.mT)
    distances = _root(squared, squared > sums * _SAME)  # [2, P, n, n]
    means = (distances * shares.unsqueeze(1)).sum(3)
    means = means - (means * shares).sum(2, keepdim=True) / 2
    centred = distances - means.unsqueeze(2) - means.unsqueeze(3)
    weighted = centred * (shares.unsqueeze(1) * shares.unsqueeze(2))
    covariance, variances = (weighted[0] * centred[1]).sum((1, 2)), (weighted * centred).sum((2, 3))
    varies = covariance > 0
    return _root(covariance * (variances[0] * variances[1]).where(varies, 1).rsqrt(), varies)


def _root(values: Tensor, defined: Tensor) -> Tensor:
    """0, with no gradient, where it is not defined."""
    return values.where(defined, 1).sqrt() * defined


def _with_numba(samples: Sequence[Samples], weights: Tensor) -> Tensor:
    parts = [gather.picked(side) for each in samples for side in each[:2]]
    rows, places = [array_of(part.rows) for part in parts], [array_of(part.places) for part in parts]
    factors, size = weights.tolist(), places[0].shape[1]
    gradients = np.empty((len(parts), len(factors), size, rows[0].shape[1]), rows[0].dtype)
    correlations = np.empty((len(samples), len(factors)))

    def correlate(pair: int, sample: int) -> None:
        sides, counted = slice(2 * pair, 2 * pair + 2), samples[pair].counted
        shares = np.ones(size) if counted is None else counted.numpy()[sample]
        vectors = [own.take(at[sample], axis=0) for own, at in zip(rows[sides], places[sides], strict=True)]
        points = torch.from_numpy(np.array(vectors, np.float64))
        gram = torch.bmm(points, points.mT)
        scratch = np.empty((2, size, size)), np.empty((2, size))
        correlations[pair, sample] = _correlate(gram.numpy(), shares / shares.sum(), factors[sample], *scratch)
        gradients[sides, sample] = torch.bmm(gram, points).numpy()

    team.run(correlate, list(np.ndindex(correlations.shape)))
    totals = [np.zeros_like(own) for own in rows]
    for total, at, own in zip(totals, places, gradients, strict=True):
        gather.add_rows(total, at, own, 0, size, 0, len(total))
    return with_gradients(
        np.asarray((correlations @ factors).sum(), rows[0].dtype), totals, [part.rows for part in parts]
    )


@float_kernel
def _correlate(gram: np.ndarray, shares: np.ndarray, factor: float, distances: np.ndarray, means: np.ndarray) -> float:
    """It leaves in `gram` [2, n, n] the matrices whose products with the points are the gradients of factor × dCor."""
    size = len(shares)
    for side in range(2):
        for row in range(size):
            means[side, row] = gram[side, row, row]
        for row in range(size):
            own = means[side, row]
            for column in range(size):
                both = own + means[side, column]
                squared = both - 2 * gram[side, row, column]
                distances[side, row, column] = np.sqrt(0.0 if squared <= _SAME * both else squared)
        whole = 0.0
        for row in range(size):
            total = 0.0
            for column in range(size):
                total += distances[side, row, column] * shares[column]
            means[side, row] = total
            whole += total * shares[row]
        for row in range(size):
            means[side, row] -= whole / 2
    left_variance = right_variance = covariance = 0.0
    for row in range(size):
        for column in range(size):
            left = distances[0, row, column] - means[0, row] - means[0, column]
            right = distances[1, row, column] - means[1, row] - means[1, column]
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
                distance = distances[side, row, column]
                pull = by_own * (distance - means[side, column]) - shift
                pull -= by_other * (distances[1 - side, row, column] - means[1 - side, column])
                gram[side, row, column] = pull = share * shares[column] * pull / distance if distance > 0 else 0.0
                total += pull
            gram[side, row, row] = -total
    return correlation
