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
    if not isinstance(values, np.ndarray):
        return tensor
    # Making a view costs more than most of a request's operations, so the tensor keeps it.
    address, view = vars(tensor).get("_view", (None, None))
    if address != tensor.data_ptr():
        vars(tensor)["_view"] = _, view = tensor.data_ptr(), tensor.detach().numpy()
    return view


def floats(values: Array) -> Array:
    """As float32. NumPy divides whole numbers in float64, and would then widen every matrix that the result meets."""
    return values.astype(np.float32) if isinstance(values, np.ndarray) else values.float()


def at_least(values: Array, least: float) -> Array:
    return np.maximum(values, least) if isinstance(values, np.ndarray) else values.clamp(min=least)


def at_most(values: Array, most: float) -> Array:
    return np.minimum(values, most) if isinstance(values, np.ndarray) else values.clamp(max=most)


def unit(vectors: Array) -> Array:
    """Of length 1 along the last axis, or 0."""
    # The ONNX exporter takes a tiny added constant for 0, and drops it.
    return vectors * at_least(library_of(vectors).linalg.vecdot(vectors, vectors)[..., None], 1e-24) ** -0.5
