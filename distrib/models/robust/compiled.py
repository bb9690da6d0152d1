"""The default's user vectors and pair terms by CPU kernels: `signals.pooled` and `signals.of_pairs`, weighted."""

import numpy as np
import torch
from torch import Tensor

from distrib.data.history import History
from distrib.data.user_histories import UserHistories
from distrib.kernels import history_terms, strongest
from distrib.models.robust import neighbours, signals
from distrib.models.scoring import PairTerms, ReadAt

# Up to this many rows, reading an item twice costs less than finding that out.
_FEW_ROWS = 256
_NO_TIMES = np.empty(0, np.int64)


def terms(
    read_at: ReadAt, histories: UserHistories, history: History, weights: np.ndarray, dim: int, last: np.ndarray
) -> tuple[Tensor, list[PairTerms]]:
    """`weights` are the users' for each signal, and `last` the last columns of their vectors."""
    offsets, items, count = histories.offsets, histories.items.astype(np.int64), len(histories)
    distinct, places = items, np.arange(len(items))
    if len(items) > _FEW_ROWS:
        distinct, places = np.unique(items, return_inverse=True)
    by_row, times = histories.weights_or_ones.copy(), _NO_TIMES if histories.times is None else histories.times
    history_terms.weigh_rows(offsets, times, signals.LATEST_ROWS, by_row)

    read = read_at("item", distinct).numpy()
    width = dim * (1 if read.shape[1] == dim else 3)
    tastes = np.zeros((count, width), np.float32)
    history_terms.pool(offsets, places, by_row, read, dim, weights, tastes)

    rows = read_at(neighbours.TABLE, distinct * (distinct < history.num_items)).numpy()
    bits, ranges, most = rows.view(np.int32), np.empty((3, len(items)), np.int64), rows.shape[1] // 2
    with_own = signals.lists_own_items(history.dataset)
    history_terms.list_neighbours(items, places, by_row, bits, neighbours.ID_SHIFT, history.num_items, with_own, ranges)
    parts = strongest.Parts(offsets, ranges[0], ranges[1], by_row, ranges[2])
    best = strongest.on_host(parts, bits.ravel(), rows.ravel()[most:], history.num_items, most)
    ids, sums = best[0].numpy(), best[1].numpy()
    history_terms.weigh_near(sums, signals.NEAR_SCALE, weights[:, signals.NEAR].copy())

    found = [PairTerms(np.arange(0, (count + 1) * most, most), ids.ravel(), sums.ravel())]
    if with_own:
        keys, own = signals.of_own(histories)
        values = (own * weights[keys >> 32, signals.OF_OWN]).sum(1)
        found.append(PairTerms(keys.searchsorted(np.arange(count + 1) << 32), keys & 0xFFFFFFFF, values))
    return torch.from_numpy(np.concatenate([tastes, last], 1)), found
