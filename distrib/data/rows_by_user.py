"""A dataset's rows by user. They are sorted once, and the histories of any set of splits are cut from them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from distrib import files
from distrib.data.batches import Block, Piles, even_edges, is_held, mapped, offsets_of, size
from distrib.data.dataset import Dataset
from distrib.data.parts import TYPES
from distrib.data.user_histories import UserHistories
from distrib.errors import UserError
from distrib.kernels.cpu import records
from distrib.kernels.cpu.records import DISLIKE, LIKE, SPLIT

_sorted: WeakKeyDictionary[Dataset, "RowsByUser"] = WeakKeyDictionary()


class RowsByUser:
    def __init__(self, dataset: Dataset) -> None:
        self._splits, self._num_items, self._has_weights = dataset.splits, dataset.num_items, dataset.has_weights
        self._names = ["item", *["weight"] * dataset.has_weights, *["time"] * dataset.has_times]
        fields = [(name, TYPES[name]) for name in self._names]
        self._record = np.dtype([fields[0], ("tag", "int32"), *fields[1:]])
        self._may_recur = dataset.is_walked and not dataset.repeats
        counts = np.zeros(dataset.num_users, np.int64)
        for part in dataset.parts:
            for rows in _own(dataset, part.rows(dataset.path, dataset.splits, ["user"])):
                np.add.at(counts, rows["user"], 1)
        self._offsets = offsets_of(counts)
        self._words = records.words_of(self._by_user(self._batches(dataset)))
        self._words.flags.writeable = False

    @classmethod
    def of(cls, dataset: Dataset) -> "RowsByUser":
        if dataset not in _sorted:
            _sorted[dataset] = cls(dataset)
        return _sorted[dataset]

    def liked(self, splits: tuple[str, ...], users: np.ndarray) -> UserHistories:
        """−1, or any other user who is not here, has no rows."""
        known = (users >= 0) & (users < len(self._offsets) - 1)
        starts, stops = self._offsets[users * known], self._offsets[(users + 1) * known]
        offsets, kept = np.empty(len(users) + 1, np.int64), np.empty((stops - starts).sum(), self._record)
        # Inside one split of a prepared log a pair has one row.
        pairs_recur = self._may_recur and (len(splits) > 1 or "new" in self._splits)
        rules = _tags_of(self._splits, splits), pairs_recur, self._has_weights
        by_item = np.empty((self._num_items if pairs_recur else 0, 2), np.int32)
        records.standing_likes(self._words, starts, stops, *rules, by_item, offsets, records.words_of(kept))
        columns = {name: kept[name][: offsets[-1]].copy() for name in self._names}
        return UserHistories(offsets, columns["item"], columns.get("time"), columns.get("weight"))

    def _by_user(self, batches: Iterator[Block]) -> np.ndarray:
        if is_held(self._offsets[-1]):
            return self._dealt(batches, 0, len(self._offsets) - 1)
        with Piles(even_edges(np.diff(self._offsets))) as piles:
            for batch in batches:
                piles.add(batch, batch["user"])
            dealt = (self._dealt([pile], int(pile["user"].min()), pile["user"].max() + 1) for pile in piles.drain())
            return mapped(({"record": each} for each in dealt), {"record": self._record})["record"]

    def _dealt(self, batches: Iterable[Block], first: int, stop: int) -> np.ndarray:
        """A counting sort of all the rows of the users [first, stop)."""
        bounds = self._offsets[first : stop + 1] - self._offsets[first]
        found = np.empty(bounds[-1], self._record)
        for batch in batches:
            records.deal(batch["user"] - first, records.words_of(batch["record"]), bounds, records.words_of(found))
        return found

    def _batches(self, dataset: Dataset) -> Iterator[Block]:
        threshold = dataset.min_rating if self._may_recur else None
        names = ["user", "split", "liked", *self._names, *["rating"] * (threshold is not None)]
        for rows in _own(dataset, dataset.rows(dataset.splits, names)):
            rows["tag"] = rows["split"] * np.int16(SPLIT) + rows["liked"] * np.int8(LIKE)
            if threshold is not None:
                rows["tag"] += (rows["rating"] < threshold) * np.int8(DISLIKE)
            found = np.empty(size(rows), self._record)
            for name in ("tag", *self._names):
                found[name] = rows[name]
            yield {"user": rows["user"], "record": found}


def _own(dataset: Dataset, batches: Iterator[Block]) -> Iterator[Block]:
    """A loaded run reads its rows only when first asked. The kernels must not get another dataset's codes."""
    for batch in batches:
        if files.read_json(dataset.path / "manifest.json")["fingerprint"] != dataset.fingerprint:
            raise UserError(f"{dataset.path} has been replaced since it was opened; open it again")
        yield batch


@lru_cache(maxsize=64)
def _tags_of(every: Sequence[str], splits: Sequence[str]) -> np.ndarray:
    """By tag: whether it is that of a like or a dislike in one of the splits."""
    return np.array([split in splits and says > 0 for split in every for says in range(SPLIT)])
