"""What lets one score run on tensors and on NumPy arrays alike.

One user's request is a hundred tiny operations, and each costs PyTorch several times what it costs NumPy. So the
built-in signals keep to what the two libraries share, and get arrays for one user on a CPU.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any  # a tensor or a NumPy array


def library_of(values: Array) -> Any:
    return np if isinstance(values, np.ndarray) else torch


def like(values: Array, tensor: Tensor) -> Array:
    """The tensor, or a view of it as an array if `values` is one."""
    return tensor.detach().numpy() if isinstance(values, np.ndarray) else tensor


def at_least(values: Array, least: float) -> Array:
    return np.maximum(values, least) if isinstance(values, np.ndarray) else values.clamp(min=least)


def at_most(values: Array, most: float) -> Array:
    return np.minimum(values, most) if isinstance(values, np.ndarray) else values.clamp(max=most)


def unit(vectors: Array) -> Array:
    """Of length 1 along the last axis, or 0."""
    return vectors * ((vectors * vectors).sum(-1)[..., None] + 1e-24) ** -0.5
