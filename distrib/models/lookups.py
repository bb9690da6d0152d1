"""Several sets of ids as one lookup, and each set's vectors from the rows that come back.

The numba forms look up each distinct id once. The tensor forms look up every id in turn, so that shapes are fixed.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from distrib.kernels.cpu.gather import distinct_ids
from distrib.kernels.forms import use_numba
from distrib.kernels.gather import Picked
from distrib.kernels.index import Index

# By the name of a set of ids, in its shape. With fixed shapes only that shape counts.
Places = dict[str, Tensor]


def join(ids: Mapping[str, Tensor], fixed: bool, row_of_id: Index | None = None) -> tuple[Tensor, Places]:
    if fixed:
        joined = torch.cat([own.reshape(-1) for own in ids.values()]).long()
        return joined if row_of_id is None else row_of_id[joined], dict(ids)
    flat = np.concatenate([own.numpy() for own in ids.values()], axis=None, dtype=np.int64)
    distinct, places = distinct_ids(flat if row_of_id is None else row_of_id.array.take(flat))
    return torch.from_numpy(distinct), _split(torch.from_numpy(places), ids)


def read(rows: Tensor, places: Places) -> Mapping[str, Tensor | Picked]:
    return {name: Picked(rows, own) for name, own in places.items()} if use_numba(rows) else _split(rows, places)


def _split(joined: Tensor, shapes: Mapping[str, Tensor]) -> dict[str, Tensor]:
    parts = joined.split_with_sizes([own.numel() for own in shapes.values()])
    return {
        name: part.view(own.shape + joined.shape[1:]) for (name, own), part in zip(shapes.items(), parts, strict=True)
    }
