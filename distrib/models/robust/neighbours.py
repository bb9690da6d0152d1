"""Each item's strongest neighbours, as a table's rows, and their sum over a history.

    S[j, i] = Σ_users w_j · w_i · recency_i / √(the user's rows) / ((1 + n_j)^0.7 · (1 + recent n_i)^0.5)

over the users who have i within `WINDOW` rows of j. w is a row's weight, and a user's pair counts once.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from distrib.data.batches import Block, even_edges, joined_lists, offsets_of, order_by, ranges_of, run_starts, take
from distrib.data.dataset import NANOSECONDS
from distrib.data.history import History
from distrib.data.user_histories import UserHistories
from distrib.kernels import strongest, windows
from distrib.kernels.forms import use_numba
from distrib.models.scoring import ReadAt
from distrib.resources import on_cores

TABLE = "neighbours"
WINDOW = 50
_SOURCE_POWER, _TARGET_POWER = 0.7, 0.5
_OLDEST_RECENCY = 0.03
_WINDOWS_AT_ONCE, _MOST_PASSES = 2_000_000, 16
# A table holds floats. An id is stored as the float with its bits, raised past those that a processor may round to 0.
ID_SHIFT = 1 << 24


def table_rows(
    history: History, start: int, stop: int, width: int, half_life: float | None
) -> Iterator[tuple[int, np.ndarray]]:
    """For the items [start, stop), in runs: the first item, and rows of `width` ids followed by their values."""
    offsets, entries = _entries(history, half_life)
    by_source = ((1 + history.item_weights) ** -_SOURCE_POWER).astype(np.float32)
    counts, weights = np.zeros(history.num_items, np.int64), entries.get("weight", entries["value"][:0])
    np.add.at(counts, entries["item"], 1)

    def listed(first: int, last: int) -> tuple[int, np.ndarray, np.ndarray]:
        bounds = offsets_of(counts[first:last])
        found = np.empty(bounds[-1], windows.WINDOW)
        windows.list_windows(offsets, entries["item"], weights, WINDOW, first, bounds[:-1].copy(), found)
        return first, bounds, found

    def sums(first: int, bounds: np.ndarray, found: np.ndarray, some: slice) -> tuple[int, np.ndarray]:
        bounds, first = bounds[some.start : some.stop + 1], first + some.start
        found = found[bounds[0] : bounds[-1]]
        sources = np.arange(first, first + len(bounds) - 1).repeat(np.diff(bounds))
        starts, by_window = found["start"], found["weight"] * by_source.take(sources)
        parts = strongest.Summands(bounds - bounds[0], starts, starts + found["length"], by_window, sources)
        ids, values = strongest.on_host(parts, entries["item"], entries["value"], history.num_items, width)
        return first, np.concatenate([(ids + ID_SHIFT).view(np.float32), values], 1)

    # Each range of items takes a pass over all entries, which spares holding every window at once.
    edges = even_edges(counts[start:stop], max(_WINDOWS_AT_ONCE, len(entries["item"]) // _MOST_PASSES))
    for first, bounds, found in on_cores(lambda ends: listed(*ends), [*pairwise([start, *start + edges, stop])], 2):
        # An item with few windows still has a row to write.
        yield from on_cores(partial(sums, first, bounds, found), ranges_of(np.diff(bounds) + width // 4))


def summed(
    read_at: ReadAt, histories: UserHistories, weights: np.ndarray, num_items: int, limit: int, with_own: bool
) -> tuple[Tensor, Tensor]:
    """Items and values [users, limit] of the largest Σ_j weight_j · S[j, i]. The item −1 pads."""
    is_warm = histories.items < num_items
    items, places = np.unique(histories.items * is_warm, return_inverse=True)
    rows = read_at(TABLE, items.astype(np.int64))
    width = rows.shape[1] // 2
    left_out = np.where(is_warm & (not with_own), histories.items, -1)
    parts = strongest.Summands(histories.offsets, places * width, (places + 1) * width, weights * is_warm, left_out)
    ids, values = rows[:, :width].view(torch.int32).ravel(), rows[:, width:].ravel()
    if not use_numba(rows):
        return strongest.on_device(parts, (ids - ID_SHIFT).clamp_(-1, num_items - 1), values, num_items, limit)
    best_ids, sums = strongest.on_host(parts, ids.numpy(), values.numpy(), num_items, limit, ID_SHIFT)
    return torch.from_numpy(best_ids), torch.from_numpy(sums)


def _entries(history: History, half_life: float | None) -> tuple[np.ndarray, Block]:
    """Every user's pairs in order: their offsets, and each one's item, value as a neighbour, and any weight."""
    recent = history.decayed_counts(half_life) + _OLDEST_RECENCY * history.item_weights
    by_target = (1 + recent * (history.item_weights.sum() / recent.sum())) ** -_TARGET_POWER

    def of(histories: UserHistories) -> tuple[np.ndarray, Block]:
        rows, lengths = {"item": histories.items, "weight": histories.weights_or_ones}, histories.lengths
        rows["value"] = rows["weight"] * by_target.take(histories.items)
        if half_life and histories.times is not None:
            ages = (history.end_time - histories.times).view(np.uint64)
            rows["value"] *= np.exp(ages * (-math.log(2) / NANOSECONDS / half_life)) + _OLDEST_RECENCY
        if history.dataset.repeats:
            owners = histories.owners
            latest = _latest_of_each_pair({"user": owners, "item": histories.items})
            rows, lengths = take(rows, latest), np.bincount(owners[latest])
        return lengths, rows

    types = {"item": "int32", "value": "float32"} | ({"weight": "float32"} if history.dataset.has_weights else {})
    return joined_lists(history.of_all_users(of), types, history.num_rows)


def _latest_of_each_pair(rows: Block) -> np.ndarray:
    order = order_by(rows["user"], rows["item"])[::-1]
    return np.sort(order[run_starts(rows["user"][order], rows["item"][order])])
