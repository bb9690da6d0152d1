"""How much two sets of vectors overlap, and the groups of a batch on which that is estimated."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from distrib.data.stream import Rows
from distrib.models.batch import Draw

_LEAST_ROWS = 128
_WIDEST_STRIDE = 8
# Below this share of two vectors' squared norms, their squared distance is rounding: they are the same vector.
_SAME = 1e-12


def probe(rows: Rows) -> Draw:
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
        squares = gram.diagonal(dim1=2, dim2=3)
        sums = squares.unsqueeze(2) + squares.unsqueeze(3)
        squared = torch.add(sums, gram, alpha=-2)
        same = squared <= sums.mul_(_SAME)
        distances = squared.masked_fill_(same, 0).sqrt_()
        means = distances.mean(3, keepdim=True)
        means = means - means.mean(2, keepdim=True) / 2
        centred = (distances - means).sub_(means.mT)
        flat = centred.flatten(2)
        variances, covariance = torch.linalg.vecdot(flat, flat), torch.linalg.vecdot(flat[0], flat[1])
        constant = covariance <= 0
        covariance, variances = covariance.masked_fill(constant, 1), variances.masked_fill(constant, 1)
        correlation = (covariance / variances.prod(0).sqrt()).sqrt().masked_fill(constant, 0)
        ctx.saved = points, distances.masked_fill_(same, torch.inf), centred, variances, covariance, correlation
        return correlation.to(samples.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, by_correlation: Tensor) -> Tensor:
        points, distances, centred, variances, covariance, correlation = ctx.saved
        scale = by_correlation * correlation
        pulls = centred.flip(0).mul_((scale / covariance)[:, None, None])
        pulls.addcmul_(centred, (scale / variances)[..., None, None], value=-1).div_(distances)
        return (pulls.sum(3, keepdim=True) * points - pulls @ points).to(by_correlation.dtype)
