"""Sparse matrices by rows. Every product is a gather, so it adds in a fixed order on any device and thread count."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from distrib.kernels.cpu.graph import transpose


class Sparse(NamedTuple):
    """A row may name a column more than once."""

    offsets: Tensor  # int64 [rows + 1]
    columns: Tensor  # int64 [entries]
    weights: Tensor  # float32 [entries]

    @classmethod
    def of(cls, *arrays: np.ndarray) -> "Sparse":
        return cls(*map(torch.from_numpy, arrays))

    def transposed(self, num_columns: int) -> "Sparse":
        return Sparse.of(*transpose(*(part.numpy() for part in self), num_columns))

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
