"""How much two sets of vectors overlap, and the groups of a batch on which that is estimated."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from distrib.data.stream import Rows
from distrib.kernels.jit import tight_kernel

_LEAST_ROWS = 128
_WIDEST_STRIDE = 8
# Below this share of two vectors' squared norms, their squared distance is rounding: they are the same vector.
_SAME = 1e-12


def probe(rows: Rows) -> dict[str, np.ndarray]:
    """`probed` [P] picks groups that hold at least 128 rows of the batch; `probe_weights` [P] averages over them."""
    layout = rows.layout
    stride = min(_WIDEST_STRIDE, max(1, layout.num_groups // math.ceil(_LEAST_ROWS / layout.group_size)))
    probed = np.flatnonzero(rows.groups % stride == 0)
    weight_of_all = layout.group_sizes(layout.batch_size)[::stride].sum() / layout.batch_size
    return {"probed": probed, "probe_weights": (rows.weights[probed].sum(1) / weight_of_all).astype(np.float32)}


def distance_correlation(left: Tensor, right: Tensor) -> Tensor:
    """Székely's dCor [P] of two samples [P, n, D]; 0 where either is constant."""
    return _DistanceCorrelation.apply(torch.stack([left, right]))


def negative_mmd(left: Tensor, right: Tensor) -> Tensor:
    """−MMD² [P] under a Gaussian kernel of width 1. Unit vectors keep the distance, which is maximised, bounded."""
    left, right = normalize(left, dim=2), normalize(right, dim=2)

    def likeness(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b.mT - 1).exp().mean((1, 2))

    return 2 * likeness(left, right) - likeness(left, left) - likeness(right, right)


def negative_l2(left: Tensor, right: Tensor) -> Tensor:
    """Minus the mean squared distance [P] between each row's two unit vectors."""
    return -(normalize(left, dim=2) - normalize(right, dim=2)).square().sum(2).mean(1)


# Each is minimised.
MEASURES = {"dcor": distance_correlation, "mmd": negative_mmd, "l2": negative_l2}


class _DistanceCorrelation(torch.autograd.Function):
    """In float64, since float32 distances alone would make the result depend on the number of ranks."""

    @staticmethod
    def forward(ctx: Any, samples: Tensor) -> Tensor:
        points = samples.double()  # [2, P, n, D]
        gram = points @ points.mT
        if gram.is_cpu:
            correlation, pulls = gram.new_empty(gram.shape[1]), gram
            _correlate(gram.numpy(), np.empty((2, *gram.shape[2:])), np.empty((2, gram.shape[2])), correlation.numpy())
        else:
            correlation, pulls = _correlate_tensors(gram)
        ctx.saved = points, pulls
        return correlation.to(samples.dtype)

    @staticmethod
    def backward(ctx: Any, by_correlation: Tensor) -> Tensor:
        points, pulls = ctx.saved
        return (pulls @ points).to(by_correlation.dtype).mul_(by_correlation[:, None, None])


def _correlate_tensors(gram: Tensor) -> tuple[Tensor, Tensor]:
    """dCor [P], and the matrices [2, P, n, n] whose product with the points is its gradient."""
    squares = gram.diagonal(dim1=2, dim2=3)
    sums = squares.unsqueeze(2) + squares.unsqueeze(3)
    squared = torch.add(sums, gram, alpha=-2)
    same = squared <= sums * _SAME
    distances = squared.masked_fill_(same, 0).sqrt_()
    means = distances.mean(3, keepdim=True)
    means = means - means.mean(2, keepdim=True) / 2
    centred = (distances - means).sub_(means.mT)
    variances = centred.square().sum((2, 3), keepdim=True)
    covariance = (centred[0] * centred[1]).sum((1, 2), keepdim=True)
    constant = covariance <= 0
    correlation = (covariance / (variances[0] * variances[1]).sqrt()).sqrt()
    pulls = (centred / variances - centred.flip(0) / covariance).mul_(correlation).div_(distances)
    pulls.masked_fill_(same | constant, 0)
    pulls.diagonal(dim1=2, dim2=3).sub_(pulls.sum(3))
    return correlation.masked_fill(constant, 0).flatten(), pulls


@tight_kernel
def _correlate(gram: np.ndarray, distances: np.ndarray, means: np.ndarray, correlations: np.ndarray) -> None:
    """`_correlate_tensors` in three passes, leaving the gradient's matrices in `gram`."""
    size = gram.shape[2]
    for sample in range(gram.shape[1]):
        for side in range(2):
            squares = means[side]
            for row in range(size):
                squares[row] = gram[side, sample, row, row]
            for row in range(size):
                own, products, found = squares[row], gram[side, sample, row], distances[side, row]
                for column in range(size):
                    squared = own + squares[column] - 2 * products[column]
                    found[column] = np.sqrt(0.0 if squared <= _SAME * (own + squares[column]) else squared)
            whole = 0.0
            for row in range(size):
                total = 0.0
                for column in range(size):
                    total += distances[side, row, column]
                means[side, row] = total / size
                whole += total / size / size
            for row in range(size):
                means[side, row] -= whole / 2
        left_variance = right_variance = covariance = 0.0
        for row in range(size):
            for column in range(size):
                left = distances[0, row, column] - means[0, row] - means[0, column]
                right = distances[1, row, column] - means[1, row] - means[1, column]
                left_variance += left * left
                right_variance += right * right
                covariance += left * right
        constant = covariance <= 0
        correlation = 0.0 if constant else np.sqrt(covariance / np.sqrt(left_variance * right_variance))
        correlations[sample] = correlation
        for side in range(2):
            by_own = 0.0 if constant else correlation / (right_variance if side else left_variance)
            by_other = 0.0 if constant else correlation / covariance
            own_means, other_means = means[side], means[1 - side]
            for row in range(size):
                mine, others, pulls = distances[side, row], distances[1 - side, row], gram[side, sample, row]
                shift, total = by_own * own_means[row] - by_other * other_means[row], 0.0
                for column in range(size):
                    pull = by_own * (mine[column] - own_means[column]) - by_other * (
                        others[column] - other_means[column]
                    )
                    pull = (pull - shift) / mine[column]
                    pulls[column] = pull if mine[column] > 0 else 0.0
                    total += pulls[column]
                pulls[row] = -total
