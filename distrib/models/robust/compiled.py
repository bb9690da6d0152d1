"""The default's user vectors and pair terms by CPU kernels: `signals.pooled` and `signals.of_pairs`, weighted."""

import numpy as np
import torch
from torch import Tensor

from distrib.data.history import History
from distrib.data.user_histories import UserHistories
from distrib.kernels import history_terms, strongest
from distrib.kernels.cpu import team
from distrib.models.robust import neighbours, signals
from distrib.models.scoring import PairTerms, Pick

_USERS_A_TASK = 128
_NO_TIMES = np.empty(0, np.int64)


def terms(
    pick: Pick, histories: UserHistories, history: History, weights: np.ndarray, dim: int, last: np.ndarray
) -> tuple[Tensor, list[PairTerms]]:
    """`weights` are the users' for each signal, and `last` the last columns of their vectors."""
    items, count, with_own = histories.items.astype(np.int64), len(histories), signals.lists_own_items(history.dataset)
    by_row, times = histories.weights_or_ones.copy(), _NO_TIMES if histories.times is None else histories.times
    history_terms.weigh_rows(histories.offsets, times, signals.LATEST_ROWS, by_row)
    vectors, places = pick("item", items)
    tastes = np.zeros((count, dim * (1 if vectors.shape[1] == dim else 3)), np.float32)

    is_counted = (items < history.num_items) & (by_row > 0)
    table, rows = pick(neighbours.TABLE, items * is_counted)
    most, entries = table.shape[1] // 2, table.ravel()
    starts, left_out = rows * (2 * most), np.where(is_counted & (not with_own), items, -1)
    stops, by_near = starts + most * is_counted, weights[:, signals.NEAR].copy()
    ids, values = np.empty((count, most), np.int32), np.empty((count, most), np.float32)

    def work(first: int, stop: int) -> None:
        offsets, users = histories.offsets[first : stop + 1], slice(first, stop)
        history_terms.pool(offsets, places, by_row, vectors, dim, weights[users], tastes[users])
        own = slice(offsets[0], offsets[-1])
        parts = strongest.Summands(offsets - offsets[0], starts[own], stops[own], by_row[own], left_out[own])
        ids[users], values[users] = strongest.on_host(
            parts, entries.view(np.int32), entries[most:], history.num_items, most, neighbours.ID_SHIFT
        )
        history_terms.weigh_near(values[users], signals.NEAR_SCALE, by_near[users])

    team.run(work, [(first, first + _USERS_A_TASK) for first in range(0, count, _USERS_A_TASK)])
    found = [PairTerms(np.arange(0, (count + 1) * most, most), ids.ravel(), values.ravel())]
    if with_own:
        keys, own = signals.of_own(histories)
        values = (own * weights[keys >> 32, signals.OF_OWN]).sum(1)
        found.append(PairTerms(keys.searchsorted(np.arange(count + 1) << 32), keys & 0xFFFFFFFF, values))
    return torch.from_numpy(np.concatenate([tastes, last], 1)), found
