"""The two ranking losses, each giving one value a row [G, g]."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from distrib.kernels.sampled_softmax import sampled_softmax
from distrib.kernels.vector_math import TINY


def bpr(scores: Tensor, unseen: Tensor) -> Tensor:
    """−log σ(positive − negative), averaged over the K negatives. In scores [G, g, 1 + K] the positive is first."""
    return (softplus(scores[..., 1:] - scores[..., :1]) * unseen).mean(-1)


def cosine_softmax(users: Tensor, items: Tensor, negatives: Tensor, seen: Tensor, temperature: float) -> Tensor:
    """SM for users and items [G, g, D] against each group's negatives [G, N, D]."""
    user_scales = inverse_norm(dot(users, users)) / temperature
    positives = dot(users, items) * user_scales * inverse_norm(dot(items, items))
    return sampled_softmax(positives, users @ negatives.mT, user_scales, inverse_norm(dot(negatives, negatives)), seen)


def dot(left: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.vecdot(left, right)


def inverse_norm(squares: Tensor) -> Tensor:
    return (squares + TINY).rsqrt()
