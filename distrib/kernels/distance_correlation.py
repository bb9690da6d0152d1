"""Székely's dCor between two sets of points; 0 where either is constant.

It is in float64, since float32 distances alone would make the result depend on the number of ranks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distrib.kernels import gather
from distrib.kernels.cpu.distance_correlation import SAME, weighted_sum
from distrib.kernels.forms import use_numba
from distrib.kernels.gather import Picked


class Samples(NamedTuple):
    left: Tensor | Picked  # [P, n, D]
    right: Tensor | Picked  # [P, n, D]
    counted: Tensor | None = None  # [P, n]: which points count; by default all


def distance_correlation(samples: Sequence[Samples], weights: Tensor) -> Tensor:
    """Σ weights [P] × dCor, over all the samples, which have one shape."""
    if use_numba(weights):
        parts = [gather.picked(side) for each in samples for side in each[:2]]
        return weighted_sum(parts, [each.counted for each in samples], weights)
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
    distances = _root(squared, squared > sums * SAME)  # [2, P, n, n]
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
