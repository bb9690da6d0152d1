"""Sparse matrices by rows. Every product is a gather, so it adds in a fixed order on any device and thread count."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from distrib.kernels.jit import kernel


class Sparse(NamedTuple):
    """A row may name a column more than once."""

    offsets: Tensor  # int64 [rows + 1]
    columns: Tensor  # int64 [entries]
    weights: Tensor  # float32 [entries]

    @classmethod
    def of(cls, *arrays: np.ndarray) -> "Sparse":
        return cls(*map(torch.from_numpy, arrays))

    def transposed(self, num_columns: int) -> "Sparse":
        return Sparse.of(*_transpose(*(part.numpy() for part in self), num_columns))

    def pinned(self) -> "Sparse":
        return Sparse(*(part.pin_memory() for part in self))

    def times(self, vectors: Tensor) -> Tensor:
        """The product with [columns, dim], on the vectors' device. It carries no gradient."""
        if not len(self.columns):
            return vectors.new_zeros((len(self.offsets) - 1, vectors.shape[1]))
        offsets, columns, weights = self.to(vectors.device)
        return embedding_bag(
            columns,
            vectors.detach().contiguous(),
            offsets,
            mode="sum",
            per_sample_weights=weights.to(vectors.dtype),
            include_last_offset=True,
        )

    def to(self, device: torch.device) -> "Sparse":
        return Sparse(*(part.to(device, non_blocking=True) for part in self))


class Linear(NamedTuple):
    """A matrix with its transpose, which a loader thread makes ahead of the backward pass."""

    matrix: Sparse
    transpose: Sparse

    @classmethod
    def of(cls, matrix: Sparse, num_columns: int) -> "Linear":
        return cls(matrix, matrix.transposed(num_columns))

    def pinned(self) -> "Linear":
        return Linear(self.matrix.pinned(), self.transpose.pinned())

    def __call__(self, vectors: Tensor) -> Tensor:
        return _Product.apply(vectors, self)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, linear: Linear) -> Tensor:
        ctx.transpose = linear.transpose
        return linear.matrix.times(vectors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.transpose.times(gradient), None


@kernel
def _transpose(
    offsets: np.ndarray, columns: np.ndarray, weights: np.ndarray, num_columns: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # Shifted by one, the array is each column's cursor while it fills, and its offsets afterwards.
    cursors = np.zeros(num_columns + 2, np.int64)
    for column in columns:
        cursors[column + 2] += 1
    for column in range(num_columns):
        cursors[column + 2] += cursors[column + 1]
    rows, moved = np.empty_like(columns), np.empty_like(weights)
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            place = cursors[columns[entry] + 1]
            cursors[columns[entry] + 1] = place + 1
            rows[place], moved[place] = row, weights[entry]
    return cursors[:-1], rows, moved
