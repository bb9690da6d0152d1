"""Work on the rows of one user and item."""

from collections.abc import Callable, Iterable

import numpy as np

from distrib.data.blocks import Block, order_by, run_starts, size, take
from distrib.data.dataset import SIDES, Side
from distrib.data.parts import ALL_RETURNED


def pair_keys(rows: Block) -> np.ndarray:
    return rows["user"].astype(np.int64) << 32 | rows["item"]


def runs(*keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and the length of each run of equal keys."""
    starts = run_starts(*keys)
    return starts, np.diff(starts, append=len(keys[0]))


def sorted_by_pair(rows: Block) -> Block:
    """A pair's rows follow by time, rating and the other columns, so that the log's own order leaves no trace."""
    rows = take(rows, order_by(rows["user"], rows["item"]))
    if len(places := _repeated(rows)):
        some = take(rows, places)
        names = [name for name in ("time", "rating", "weight", "liked", "hit", "seen", "split") if name in rows]
        order = order_by(some["user"], some["item"], *(_ordinal(some[name]) for name in names))
        for name in names:
            rows[name][places] = some[name][order]
    return rows


def is_dislike(rows: Block, min_rating: float | None) -> np.ndarray:
    is_returned = rows["weight"] == ALL_RETURNED if "weight" in rows else np.zeros(size(rows), bool)
    with np.errstate(over="ignore"):
        return is_returned if min_rating is None else is_returned | (rows["rating"] < np.float32(min_rating))


def merge_pairs(rows: Block, dislikes: np.ndarray) -> Block:
    """One row for each pair, of rows sorted by pair and then time.

    The latest like or dislike stands, or else the latest row. A like takes the pair's largest weight, and a pair is a
    hit, or seen, if any of its rows is: a view after a purchase does not undo the purchase.
    """
    if not len(places := _repeated(rows)):
        return rows
    some, dislikes = take(rows, places), dislikes[places]
    starts, lengths = runs(some["user"], some["item"])
    standing = np.maximum.reduceat(np.where(some["liked"] | dislikes, np.arange(len(places)), -1), starts)
    standing = np.where(standing < 0, starts + lengths - 1, standing)
    kept = np.ones(size(rows), bool)
    kept[places] = False
    kept[places[standing]] = True
    # Each pair's first place, less the rows that earlier pairs have lost.
    rows, merged = take(rows, kept), places[starts] - (starts - np.arange(len(starts)))
    rows["hit"][merged] = np.logical_or.reduceat(some["hit"], starts) & ~dislikes[standing]
    rows["seen"][merged] = np.logical_or.reduceat(some["seen"], starts)
    if "weight" in rows:
        largest = np.maximum.reduceat(some["weight"] * some["liked"], starts)
        rows["weight"][merged] = np.where(some["liked"][standing], largest, some["weight"][standing])
    return rows


def core_of(pairs: Callable[[], Iterable[Block]], sizes: dict[Side, int], min_count: int) -> dict[Side, np.ndarray]:
    """Which users and items are left once those with too few partners are dropped, again and again."""
    alive = {side: np.ones(sizes[side], bool) for side in SIDES}
    while True:
        counts = {side: np.zeros(sizes[side], np.int64) for side in SIDES}
        for batch in pairs():
            kept = alive["user"][batch["user"]] & alive["item"][batch["item"]]
            for side in SIDES:
                np.add.at(counts[side], batch[side][kept], 1)
        survivors = {side: counts[side] >= min_count for side in SIDES}
        if all(np.array_equal(survivors[side], alive[side]) for side in SIDES):
            return alive
        alive = survivors


def distinct_pairs(rows: Block) -> Block:
    """Of rows sorted by pair."""
    starts = run_starts(rows["user"], rows["item"])
    return {side: rows[side][starts] for side in SIDES}


def _repeated(rows: Block) -> np.ndarray:
    """The places of the rows that share their pair with a neighbour."""
    same = (rows["item"][1:] == rows["item"][:-1]) & (rows["user"][1:] == rows["user"][:-1])
    return np.flatnonzero(np.append(same, False) | np.append(False, same))


def _ordinal(column: np.ndarray) -> np.ndarray:
    return np.unique(column, return_inverse=True)[1] if column.dtype.kind == "f" else column
