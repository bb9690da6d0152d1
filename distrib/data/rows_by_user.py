"""A dataset's likes and dislikes by user, oldest first. The histories of any set of splits are cut from them.

`prepare` stores them in `histories/`. A row has its `item` and its `tag`, which is twice its split's place, plus 1 for
a like. Where the log has them it has a `weight`, and a `time`: uint32 seconds if that loses nothing, or else int64
nanoseconds.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from distrib.data.blocks import Block, Piles, even_edges, mapped, offsets_of, order_by, take
from distrib.data.dataset import NANOSECONDS, Dataset
from distrib.data.parts import ALL_RETURNED
from distrib.data.user_histories import UserHistories

TYPES = {"item": "int32", "tag": "uint8", "time": "int64", "weight": "float32"}
_NO_WEIGHTS = np.frombuffer(b"", np.float32)

_sorted: WeakKeyDictionary[Dataset, Block] = WeakKeyDictionary()


def columns_of(dataset: Dataset, users: np.ndarray | None = None) -> Block:
    """With each user's `offsets`. Given `users`, only their rows are checked, and may be read.

    A dataset from before they were stored is sorted on first use.
    """
    if stored := dataset.histories:
        if users is None or all(file.is_checked for file in stored.values()):
            return {name: file.array() for name, file in stored.items()}
        offsets = stored["offsets"].covering(users, users + 2)
        rows = offsets[users], offsets[users + 1]
        return {name: offsets if name == "offsets" else file.covering(*rows) for name, file in stored.items()}
    if dataset not in _sorted:
        _sorted[dataset] = _sort(dataset)
    return _sorted[dataset]


def by_user(rows: Block, min_rating: float | None) -> Block:
    """From rows of a dataset in time order. Those that are neither likes nor dislikes are left out."""
    says = rows["liked"] | (rows.get("weight", 0) == ALL_RETURNED)
    if min_rating is not None:
        with np.errstate(over="ignore"):
            says = says | (rows["rating"] < np.float32(min_rating))
    rows = rows | {"tag": rows["split"].view(np.uint8) * np.uint8(2) + rows["liked"]}
    rows = take({name: rows[name] for name in ("user", *TYPES) if name in rows}, says)
    return take(rows, order_by(rows["user"]))


def nanoseconds(times: np.ndarray) -> np.ndarray:
    return times * np.int64(NANOSECONDS) if times.dtype == np.uint32 else times


def liked(
    dataset: Dataset, splits: tuple[str, ...], users: np.ndarray, with_times: bool = True, to_learn: bool = False
) -> UserHistories:
    """−1, or any other user who is not here, has no rows. Every warm user has one `to_learn` from."""
    # `prepare` has no other need of numba, which is slow to load.
    from distrib.kernels.cpu.histories import standing_likes

    known = (users >= 0) & (users < dataset.num_users)
    stored = columns_of(dataset, users * known)
    weights = stored.get("weight", _NO_WEIGHTS)
    starts, stops = stored["offsets"][users * known], stored["offsets"][(users + 1) * known]
    # Inside one split of a prepared log a pair has one row.
    pairs_recur = dataset.is_walked and not dataset.repeats and (len(splits) > 1 or "new" in dataset.splits)
    by_item = np.empty((dataset.num_items if pairs_recur or len(weights) else 0, 2), np.int32)
    offsets, places = np.empty(len(users) + 1, np.int64), np.empty((stops - starts).sum(), np.int64)
    found = offsets, places, np.empty_like(places[: len(weights) and None])
    rules = _tags_of(dataset.splits, splits), pairs_recur, to_learn
    standing_likes(stored["item"], stored["tag"], weights, starts, stops, *rules, by_item, *found)
    places = places[: offsets[-1]]
    return UserHistories(
        offsets,
        stored["item"].take(places),
        nanoseconds(stored["time"].take(places)) if with_times and dataset.has_times else None,
        weights.take(found[2][: offsets[-1]]) if dataset.has_weights else None,
    )


def _sort(dataset: Dataset) -> Block:
    optional = ["time"] * dataset.has_times + ["weight"] * dataset.has_weights
    names = ["user", "item", "split", "liked", *optional, *["rating"] * (dataset.min_rating is not None)]
    counts = np.zeros(dataset.num_users, np.int64)

    def counted(piles: Piles) -> Iterator[Block]:
        for pile in piles.drain():
            yield (rows := by_user(pile, dataset.min_rating))
            np.add.at(counts, rows["user"], 1)

    with Piles(even_edges(np.diff(sum(index.user_offsets for index in dataset.indexes.values())))) as piles:
        for rows in dataset.rows(dataset.splits, names):
            piles.add(rows, rows["user"])
        columns = mapped(counted(piles), {name: TYPES[name] for name in ("item", "tag", *optional)}, piles.num_rows)
    return columns | {"offsets": offsets_of(counts)}


@lru_cache(maxsize=64)
def _tags_of(every: Sequence[str], splits: Sequence[str]) -> np.ndarray:
    """By tag: whether it is of one of the splits."""
    return np.repeat([split in splits for split in every], 2)
