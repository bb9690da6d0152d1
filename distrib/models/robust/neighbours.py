"""Each item's strongest neighbours, as a table's rows, and their sum over a history.

    S[j, i] = Σ_users w_j · w_i · recency_i / √(the user's rows) / ((1 + n_j)^0.7 · (1 + recent n_i)^0.5)

over the users who have i within `WINDOW` rows of j. w is a row's weight, and a user's pair counts once.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from distrib.data.batches import Batch, Piles, even_edges, mapped, offsets_of, order_by, run_starts, take
from distrib.data.dataset import NANOSECONDS
from distrib.data.history import History
from distrib.data.user_histories import UserHistories
from distrib.kernels import strongest
from distrib.kernels.forms import use_numba
from distrib.models.scoring import ReadAt

TABLE = "neighbours"
WINDOW = 50
_SOURCE_POWER, _TARGET_POWER = 0.7, 0.5
_OLDEST_RECENCY = 0.03
_ITEMS_AT_ONCE = 16384
# A table holds floats. An id is stored as the float with its bits, raised past those that a processor may round to 0.
ID_SHIFT = 1 << 24


def table_rows(
    history: History, start: int, stop: int, width: int, half_life: float | None
) -> Iterator[tuple[int, np.ndarray]]:
    """For the items [start, stop), in runs: the first item, and rows of `width` ids followed by their values."""
    by_source = ((1 + history.item_weights) ** -_SOURCE_POWER).astype(np.float32)
    edges = start + even_edges(history.item_counts[start:stop])
    with Piles(edges) as piles:
        entries = mapped(_entries(history, half_life, piles, start, stop), {"item": "int32", "value": "float32"})
        for pile in piles.drain():
            pile = take(pile, order_by(pile["item"]))
            for first in range(pile["item"][0], pile["item"][-1] + 1, _ITEMS_AT_ONCE):
                items = np.arange(first, min(first + _ITEMS_AT_ONCE, pile["item"][-1] + 1) + 1, dtype=np.int32)
                offsets = pile["item"].searchsorted(items)
                own = take(pile, slice(offsets[0], offsets[-1]))
                weights = own["weight"] * by_source[own["item"]]
                parts = strongest.Parts(offsets - offsets[0], own["start"], own["stop"], weights, own["item"])
                ids, values = strongest.on_host(parts, entries["item"], entries["value"], history.num_items, width)
                yield first, torch.cat([(ids + ID_SHIFT).view(torch.float32), values], 1).numpy()


def summed(
    read_at: ReadAt, histories: UserHistories, weights: np.ndarray, num_items: int, limit: int, with_own: bool
) -> tuple[Tensor, Tensor]:
    """Items and values [users, limit] of the largest Σ_j weight_j · S[j, i]. The item −1 pads."""
    is_warm = histories.items < num_items
    items, places = np.unique(histories.items * is_warm, return_inverse=True)
    rows = read_at(TABLE, items.astype(np.int64))
    width = rows.shape[1] // 2
    left_out = np.where(is_warm & (not with_own), histories.items, -1)
    parts = strongest.Parts(histories.offsets, places * width, (places + 1) * width, weights * is_warm, left_out)
    ids = (rows[:, :width].view(torch.int32) - ID_SHIFT).clamp_(-1, num_items - 1).ravel()
    values = rows[:, width:].ravel()
    if use_numba(rows):
        return strongest.on_host(parts, ids.numpy(), values.numpy(), num_items, limit)
    return strongest.on_device(parts, ids, values, num_items, limit)


def _entries(history: History, half_life: float | None, piles: Piles, start: int, stop: int) -> Iterator[Batch]:
    """Every user's pairs in order, as neighbours. Those of the items [start, stop) also go to `piles`, with windows."""
    recent = history.decayed_counts(half_life) + _OLDEST_RECENCY * history.item_weights
    by_target = (1 + recent * (history.item_weights.sum() / recent.sum())) ** -_TARGET_POWER
    done = 0
    for users in filter(len, np.split(np.arange(history.num_users), even_edges(history.user_counts))):
        histories = history.user_histories.take(users)
        rows = {"user": histories.owners, "item": histories.items, "weight": histories.weights_or_ones}
        rows["value"] = rows["weight"] * by_target[histories.items]
        if half_life and histories.times is not None:
            ages = (history.end_time - histories.times).view(np.uint64) / NANOSECONDS
            rows["value"] *= np.exp2(-ages / half_life) + _OLDEST_RECENCY
        if history.dataset.repeats:
            rows = take(rows, _latest_of_each_pair(rows))
        lengths = np.bincount(rows["user"])
        offsets, places = done + offsets_of(lengths), done + np.arange(len(rows["user"]))
        windows = {
            "item": rows["item"],
            "start": np.maximum(places - WINDOW, offsets[rows["user"]]),
            "stop": np.minimum(places + WINDOW + 1, offsets[rows["user"] + 1]),
            "weight": (rows["weight"] / np.sqrt(lengths)[rows["user"]]).astype(np.float32),
        }
        windows = take(windows, (rows["item"] >= start) & (rows["item"] < stop))
        piles.add(windows, windows["item"])
        done = offsets[-1]
        yield rows


def _latest_of_each_pair(rows: Batch) -> np.ndarray:
    order = order_by(rows["user"], rows["item"])[::-1]
    return np.sort(order[run_starts(rows["user"][order], rows["item"][order])])
