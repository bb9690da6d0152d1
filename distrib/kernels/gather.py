"""Differentiable reads of a step's rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distrib.kernels.cpu.gather import Bags, Take, copied
from distrib.kernels.forms import use_numba

# The compiler leaves a longer line to PyTorch's own sort.
_LONGEST_LINE_COUNTED = 1024


class Picked(NamedTuple):
    """rows[places], left for a kernel to gather a cache's worth at a time."""

    rows: Tensor
    places: Tensor


def gathered(vectors: Tensor | Picked) -> Tensor:
    return take(*vectors) if isinstance(vectors, Picked) else vectors


def picked(vectors: Tensor | Picked) -> Picked:
    """For vectors [G, n, D]."""
    if isinstance(vectors, Picked):
        return vectors
    return Picked(vectors.flatten(0, 1), torch.arange(vectors.shape[:2].numel()).view(vectors.shape[:2]))


def take(rows: Tensor, places: Tensor) -> Tensor:
    """rows[places]"""
    flat = places.reshape(-1)
    taken = Take.apply(rows, flat) if use_numba(rows) else rows.index_select(0, flat)
    return taken.view(*places.shape, rows.shape[1])


def bags(vectors: Sequence[Any], weights: Sequence[Tensor]) -> list[Tensor]:
    """Each one's sum of vectors [..., L, D] with weights [..., L]. They are tensors, or all picked from one table."""
    pairs = list(zip(vectors, weights, strict=True))
    if not isinstance(vectors[0], Picked):
        return [(own * shares.to(own.dtype).unsqueeze(-1)).sum(-2) for own, shares in pairs]
    rows, flat = vectors[0].rows, []
    for (_, places), shares in pairs:
        flat += [each.reshape(-1, places.shape[-1]) for each in (places, shares.to(rows.dtype).expand(places.shape))]
    sums = Bags.apply(rows, *flat)
    return [total.view(*own.places.shape[:-1], rows.shape[1]) for total, own in zip(sums, vectors, strict=True)]


def in_order_of(keys: Tensor, values: Tensor) -> Tensor:
    """Each line of values [G, n], sorted by its distinct keys. On a CPU NumPy's sort is several times as fast."""
    if torch.compiler.is_compiling() and keys.shape[1] <= _LONGEST_LINE_COUNTED:
        # The compiler would write a sorting network, which NVIDIA's assembler takes many minutes over.
        return values.scatter(1, (keys.unsqueeze(2) > keys.unsqueeze(1)).sum(2), values)
    return values.gather(1, torch.from_numpy(keys.numpy().argsort(1)) if use_numba(keys) else keys.argsort(1))


def read_rows(tables: Sequence[Tensor], places: Sequence[Tensor]) -> list[Tensor]:
    """table[places] for each table, with no gradient."""
    if not use_numba(tables[0]):
        return [table.index_select(0, own) for table, own in zip(tables, places, strict=True)]
    return copied(tables, places)
