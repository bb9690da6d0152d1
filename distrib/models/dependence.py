"""How much two sets of vectors overlap, and the groups of a batch on which that is estimated."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from distrib.data.rows import Rows
from distrib.kernels.distance_correlation import Samples, distance_correlation
from distrib.kernels.gather import gathered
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


def negative_mmd(samples: Sequence[Samples], weights: Tensor) -> Tensor:
    """−MMD² under a Gaussian kernel of width 1. Unit vectors keep the distance, which is maximised, bounded."""
    left, right = _unit_vectors(samples)

    def likeness(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b.mT - 1).exp().mean((2, 3))

    return (weights * (2 * likeness(left, right) - likeness(left, left) - likeness(right, right))).sum()


def negative_l2(samples: Sequence[Samples], weights: Tensor) -> Tensor:
    """Minus the mean squared distance between each row's two unit vectors."""
    left, right = _unit_vectors(samples)
    return -(weights * (left - right).square().sum(3).mean(2)).sum()


def _unit_vectors(samples: Sequence[Samples]) -> tuple[Tensor, Tensor]:
    lefts, rights = [gathered(each.left) for each in samples], [gathered(each.right) for each in samples]
    return normalize(torch.stack(lefts), dim=3), normalize(torch.stack(rights), dim=3)


# Each is minimised, and is a sum over the samples with weights [P].
MEASURES = {"dcor": distance_correlation, "mmd": negative_mmd, "l2": negative_l2}
