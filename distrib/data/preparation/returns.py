"""A return, which is a row of negative weight, undoes the latest purchases of its pair that it covers."""

import numpy as np

from distrib.data.blocks import Block, joined, order_by, size, take
from distrib.data.parts import ALL_RETURNED
from distrib.data.preparation.pairs import pair_keys, runs

# Weights are float32, and sums of money seldom cancel exactly.
_ROUNDING = 1e-4


def returned_pairs(rows: Block) -> np.ndarray:
    return np.unique(pair_keys(take(rows, rows["weight"] < 0))) if "weight" in rows else np.empty(0, np.int64)


def undo(rows: Block, repeats: bool, earlier: Block | None = None) -> Block:
    """Of rows sorted by pair and time. `earlier` has those pairs' rows from before, which do not change.

    A return that leaves nothing of its pair gets the weight `ALL_RETURNED`. That makes it a dislike, which also
    outweighs the purchases in earlier splits. With `repeats`, those in its own split are no longer liked.
    """
    if not len(keys := returned_pairs(rows)):
        return rows
    places = np.flatnonzero(np.isin(pair_keys(rows), keys))
    rows = {name: column.copy() for name, column in rows.items()}
    some = take(rows, places)
    some = take(some, _in_order(some))
    both: Block = {name: some[name] for name in ("user", "item", "time", "weight") if name in some}
    if earlier:
        both = joined([take({name: earlier[name] for name in both}, np.isin(pair_keys(earlier), keys)), both])
    order, is_all = _in_order(both), np.empty(size(both), np.bool_)
    changes, starts = both["weight"][order], runs(pair_keys(both)[order])[0]
    bought = _balances_before(changes, starts)
    is_all[order] = (bought > 0) & (bought * (1 - _ROUNDING) <= -changes)
    some["weight"][is_all[size(both) - size(some) :]] = ALL_RETURNED
    if repeats:
        back = take(some, slice(None, None, -1))
        owed = _balances_before(-back["weight"], runs(pair_keys(back), back["split"])[0])[::-1]
        some["liked"] &= owed < some["weight"] * (1 - _ROUNDING)
    for name in rows:
        rows[name][places] = some[name]
    return rows


def _in_order(rows: Block) -> np.ndarray:
    """A log that has only the day, or no time, does not say that a return came after its purchase."""
    return order_by(
        rows["user"], rows["item"], *[rows["time"]] if "time" in rows else [], (rows["weight"] < 0).view(np.int8)
    )


def _balances_before(changes: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Each run's sum before each of its rows, which never goes below 0."""
    balances, stops = np.zeros(len(changes)), np.append(starts[1:], len(changes))
    while (goes_on := starts + 1 < stops).any():
        starts, stops = starts[goes_on] + 1, stops[goes_on]
        balances[starts] = np.maximum(balances[starts - 1] + changes[starts - 1], 0)
    return balances
