"""Drops the rows of a new log that a dataset already has, so that the same file twice changes nothing."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from distrib.data.blocks import Block, Piles, order_by, size, take
from distrib.data.dataset import SIDES, Dataset, Side
from distrib.data.parts import ALL_RETURNED
from distrib.data.preparation.coding import draw
from distrib.data.preparation.pairs import is_dislike, merge_pairs, pair_keys, runs
from distrib.data.preparation.settle import Contents

# Fewer rows than this may all come again by chance.
_FEWEST_TO_RECOGNISE = 10

Rule = Callable[[Block, Block], np.ndarray]


class Known:
    """`piles` are sorted by pair, in the new log's own codes. `codes` has that code of each of the dataset's, or −1."""

    def __init__(
        self, dataset: Dataset, contents: Contents, piles: Piles, codes: dict[Side, np.ndarray], scratch: Path
    ) -> None:
        self._dataset, self._contents, self._piles, self._codes = dataset, contents, piles, codes
        self._scratch = scratch
        self._names = [name for name in contents.columns if name not in ("split", "counted")]

    def drop(self) -> int:
        """Returns how many."""
        dataset = self._dataset
        if dataset.repeats and not dataset.has_times:
            return self._drop_whole_parts()
        since = min((int(rows["time"].min()) for rows in self._piles), default=2**63) if dataset.has_times else None
        rows = (
            rows
            for part in dataset.parts
            for rows in part.rows(dataset.stored, dataset.splits, self._names, since=since)
        )
        with self._beside(rows) as old:
            return self._drop(old, _is_same_row if dataset.repeats else self._is_no_news)

    def _drop_whole_parts(self) -> int:
        """Without times one repeat looks like another, so only a log that was added before, whole, can be told."""
        root, left, dropped = self._dataset.stored, self._piles.num_rows, 0
        for stored in self._dataset.parts:
            part = dataclasses.replace(stored, splits=stored.written_as)
            # A part for which every row was written again still tells that night's rows apart.
            for splits in [part.splits, *[["new"]] * ("new" in part.splits[1:])]:
                count = sum(map(size, part.rows(root, splits, ["split"])))
                if 0 < count <= left and (dropped or count >= min(left, _FEWEST_TO_RECOGNISE)):
                    with self._beside(part.rows(root, splits, self._names)) as old:
                        if sum(int(covered(rows, old).sum()) for rows in self._piles) == count:
                            left, dropped = left - count, dropped + self._drop(old, is_same_repeat)
                            break
        return dropped

    @contextmanager
    def _beside(self, batches: Iterable[Block]) -> Iterator[Piles]:
        """Those of the dataset's rows whose ids the new log has, in piles that match its own."""
        with Piles(self._piles.edges, self._scratch) as old:
            for rows in batches:
                rows |= {side: self._codes[side][rows[side]] for side in SIDES}
                rows = take(rows, (rows["user"] >= 0) & (rows["item"] >= 0))
                old.add(rows, rows["user"])
            yield old

    def _drop(self, old: Piles, rule: Rule) -> int:
        return self._piles.keep(lambda rows: ~covered(rows, old, rule))

    def _is_no_news(self, rows: Block, old: Block) -> np.ndarray:
        """Whether the dataset has the row's pair as it is, or a later word on it."""
        old = take(old, order_by(old["user"], old["item"]))
        old = merge_pairs(old, is_dislike(old, self._contents.min_rating))
        held, keys = pair_keys(old), pair_keys(rows)
        places = held.searchsorted(keys).clip(max=len(held) - 1)
        old = take(old, places)
        rating, old_rating = (np.nan_to_num(each.get("rating", 0), nan=-np.inf) for each in (rows, old))
        if (span := self._contents.span) and "time" in rows:
            is_earlier = (rows["time"] < old["time"]) & (old["liked"] | (old["time"] <= span[1]))
            is_stale = is_earlier | ((rows["time"] == old["time"]) & (rating <= old_rating))
        else:
            starts, lengths = runs(keys)
            is_stale = np.repeat(
                np.logical_or.reduceat(np.broadcast_to(rating == old_rating, len(keys)), starts), lengths
            )
        is_more = (rows["hit"] > old["hit"]) | (rows.get("weight", 0) > old.get("weight", 0))
        adds = (rows["seen"] > old["seen"]) | (rows["liked"] & old["liked"] & is_more)
        if "weight" in rows:
            # A pair that was only returned, or only had events of no weight, can still be liked.
            adds |= rows["liked"] & (old["weight"] <= 0) & (old["weight"] != ALL_RETURNED)
            if span:
                # An older return may have been merged into its pair's row already.
                adds |= (rows["weight"] < 0) & old["liked"] & (rows["time"] > span[1])
        return (held[places] == keys) & (is_stale | ~rows["liked"]) & ~adds


def _hashes(rows: Block) -> np.ndarray:
    values = np.zeros(size(rows), np.int64)
    for name in {"rating", "weight"} & rows.keys():
        # A return's amount is not always stored.
        column = np.where(rows[name] > 0, rows[name], np.float32(0)) if name == "weight" else rows[name]
        values |= np.nan_to_num(column, nan=-np.inf).view(np.uint32).astype(np.int64) << 32 * (name == "weight")
    return draw(0, pair_keys(rows), values, *[rows["time"]] if "time" in rows else [])


def _is_same_row(rows: Block, old: Block) -> np.ndarray:
    return np.isin(_hashes(rows), _hashes(old))


def is_same_repeat(rows: Block, old: Block) -> np.ndarray:
    """Marks as many of each kind of row as `old` has."""
    hashes, held = _hashes(rows), np.sort(_hashes(old))
    order = hashes.argsort(kind="stable")
    hashes, marks = hashes[order], np.empty(len(order), bool)
    earlier_copies = np.arange(len(order)) - hashes.searchsorted(hashes)
    marks[order] = earlier_copies < held.searchsorted(hashes, "right") - held.searchsorted(hashes)
    return marks


def covered(rows: Block, old: Piles, rule: Rule = is_same_repeat) -> np.ndarray:
    held = old.holding(rows["user"][0])
    return rule(rows, held) if held else np.zeros(size(rows), bool)
