"""How much two sets of vectors overlap, and the groups of a batch on which that is estimated."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from distrib.data.rows import Rows
from distrib.kernels import distance_correlation as dcor
from distrib.models.batch import Draw, Ids

_LEAST_ROWS = 128
_WIDEST_STRIDE = 8


def probe(rows: Rows) -> Draw:
    """`probed_user` and `probed_item` [P, g] are groups with at least 128 rows of the global batch in all.

    `probe_weights` [P] averages over them. P may be 0 on a rank.
    """
    layout = rows.layout
    stride = min(_WIDEST_STRIDE, max(1, layout.num_groups // math.ceil(_LEAST_ROWS / layout.group_size)))
    probed = slice(-rows.first_group % stride, None, stride)
    last = (layout.num_groups - 1) // stride
    num_rows = last * layout.group_size + min(layout.group_size, layout.batch_size - last * stride * layout.group_size)
    return {
        "probed_user": Ids("user", rows.users[probed]),
        "probed_item": Ids("item", rows.items[probed]),
        "probe_weights": rows.weights[probed].sum(1) * (layout.batch_size / num_rows),
    }


def distance_correlation(left: Tensor, right: Tensor, weights: Tensor, counted: Tensor | None = None) -> Tensor:
    """Σ weights [P] × dCor of two samples [P, n, D], over all their points or the counted ones [P, n]."""
    shares = left.new_ones(left.shape[:2], dtype=torch.float64) if counted is None else counted.double()
    return dcor.weighted_sum(left, right, shares / shares.sum(1, keepdim=True), weights)


def negative_mmd(left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
    """−MMD² under a Gaussian kernel of width 1. Unit vectors keep the distance, which is maximised, bounded."""
    left, right = normalize(left, dim=2), normalize(right, dim=2)

    def likeness(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b.mT - 1).exp().mean((1, 2))

    return (weights * (2 * likeness(left, right) - likeness(left, left) - likeness(right, right))).sum()


def negative_l2(left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
    """Minus the mean squared distance between each row's two unit vectors."""
    return -(weights * (normalize(left, dim=2) - normalize(right, dim=2)).square().sum(2).mean(1)).sum()


# Each is minimised.
MEASURES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "dcor": distance_correlation,
    "mmd": negative_mmd,
    "l2": negative_l2,
}
