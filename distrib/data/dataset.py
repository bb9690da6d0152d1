"""A prepared dataset, opened for reading. docs/datasets.md describes its files.

Times are nanoseconds since 1970. Users and items are coded in the order of the first split in which they have a liked
row, then of their id; those with none come last. So the ones that a model can learn are always a prefix of the codes,
and no held-out row changes a trained row's code.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib import files
from distrib.data.blocks import Block, mapped, offsets_of, spread
from distrib.data.catalog.catalog import Catalog
from distrib.data.parts import ALL_RETURNED, TYPES, ParquetFile, Part, in_time_order

FORMAT = 3
EVERYDAY_SPLITS = ("temporal", "random", "none")
NANOSECONDS = 10**9

Side = Literal["user", "item"]
SIDES: tuple[Side, Side] = ("user", "item")


def load_array(path: Path) -> np.ndarray:
    """Of a dataset that is still being written."""
    return files.CheckedFile(path).array()


def scaled_weights(weights: np.ndarray, settled: dict[str, float]) -> np.ndarray:
    """A log's weights as they are learned, by the manifest's `weights`."""
    bounded = weights.clip(np.float32(settled.get("floor", 0)), np.float32(settled["cap"]))
    scaled = bounded ** np.float32(settled.get("power", 1)) * np.float32(settled["scale"])
    return np.where(weights > 0, scaled, np.where(weights == ALL_RETURNED, ALL_RETURNED, np.float32(0)))


def is_walked(rule: str, splits: Sequence[str]) -> bool:
    """Whether each split comes after all those before it, at least for each user: by time, last, or an update's."""
    return rule in ("temporal", "last") or "new" in splits


def known_before(rule: str, splits: Sequence[str], split: str) -> list[str]:
    """The splits whose items are masked when `split` is scored."""
    return [name for name in splits[: splits.index(split)] if is_walked(rule, splits) or name in ("train", "valid")]


class SplitIndex:
    """One split's memory-mapped indexes. Offsets cover every user or item of the dataset."""

    def __init__(self, stored: Callable[[str], files.CheckedFile], dataset: "Dataset") -> None:
        self._stored, self._format, self._sizes = stored, dataset.format, (dataset.num_users, dataset.num_items)
        self._has_times = dataset.has_times
        self._has_ratings = dataset.has_ratings
        self._has_weights = dataset.has_weights
        self._unpacked: Block = {}

    @cached_property
    def user_offsets(self) -> np.ndarray:
        """int64 [users + 1]"""
        file = self._stored("user_offsets.npy")
        if not file.has_checksum and not _are_lists(file.array(), self.items, *self._sizes):
            raise file.damaged()
        return file.array()

    @cached_property
    def items(self) -> np.ndarray:
        """int32 [pairs]: each user's distinct items, ascending. The properties below give each such pair's state."""
        return self._array("items")

    @cached_property
    def times(self) -> np.ndarray | None:
        """int64: the liked rows that count towards each item's popularity, by `item_offsets` and then ascending."""
        return self._array("times") if self._has_times else None

    @cached_property
    def time_weights(self) -> np.ndarray | None:
        return self._array("time_weights") if self._has_weights else None

    @cached_property
    def user_counts(self) -> np.ndarray:
        """Each user's liked rows."""
        return self._array("user_counts").astype(np.int32)

    @cached_property
    def item_offsets(self) -> np.ndarray:
        file = self._stored("item_offsets.npy" if self._format == 1 else "item_counts.npy")
        offsets = file.array() if self._format == 1 else offsets_of(file.array())
        if not file.has_checksum and self.times is not None and not _are_offsets(offsets, len(self.times)):
            raise file.damaged()
        offsets.flags.writeable = False
        return offsets

    @cached_property
    def liked(self) -> np.ndarray:
        return self.by_pair("liked")

    @cached_property
    def hits(self) -> np.ndarray:
        """Whether a list that holds the item has found something."""
        return self.liked if self._format == 1 else self.by_pair("hit")

    @cached_property
    def seen(self) -> np.ndarray | None:
        """Whether the item is kept out of the user's lists. None if all are."""
        return None if self._format == 1 or (seen := self.by_pair("seen")).all() else seen

    @cached_property
    def seen_lists(self) -> tuple[np.ndarray, np.ndarray]:
        """`user_offsets` and `items`, of the seen pairs alone."""
        if self.seen is None:
            return self.user_offsets, self.items
        offsets = self.user_offsets - np.flatnonzero(~self.seen).searchsorted(self.user_offsets)
        items = self.items[self.seen]
        offsets.flags.writeable = items.flags.writeable = False
        return offsets, items

    @cached_property
    def ratings(self) -> np.ndarray | None:
        """NaN for a pair that was never rated."""
        return self.by_pair("rating") if self._has_ratings else None

    @cached_property
    def weights(self) -> np.ndarray | None:
        return self.by_pair("weight") if self._has_weights else None

    def pairs_of(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For every pair of these users: its user's place in `users`, and its own place in `items`."""
        starts = self.user_offsets[users]
        return spread(starts, self.user_offsets[users + 1] - starts)

    def by_pair(self, name: str) -> np.ndarray:
        """These are stored packed, and unpacked on first use."""
        if self._format == 1:
            return self._array({"liked": "liked", "rating": "ratings"}[name])
        if name not in self._unpacked:
            batches = ParquetFile(self._stored("pairs.parquet")).batches([name])
            self._unpacked |= mapped(batches, {name: TYPES[name]}, len(self.items))
        return self._unpacked[name]

    def _array(self, name: str) -> np.ndarray:
        return self._stored(f"{name}.npy").array()


def _are_offsets(offsets: np.ndarray, total: int) -> bool:
    return offsets[0] == 0 and offsets[-1] == total and bool((offsets[1:] >= offsets[:-1]).all())


def _are_lists(offsets: np.ndarray, items: np.ndarray, num_users: int, num_items: int) -> bool:
    """What can be checked of an index from before there were checksums. It keeps the kernels within bounds."""
    if len(offsets) != num_users + 1 or not _are_offsets(offsets, len(items)):
        return False
    falls = np.flatnonzero(items[1:] <= items[:-1]) + 1
    is_known = not len(items) or 0 <= items.min() <= items.max() < num_items
    return is_known and np.array_equal(offsets[offsets.searchsorted(falls)], falls)


class Dataset:
    def __init__(self, location: files.Location) -> None:
        self.location = location
        # Only training reads the shuffled rows, from a folder that it holds.
        self.stored = files.Snapshot(location, "dataset", FORMAT, skipped="shuffled/")
        self.path = self.stored.path
        self.manifest = manifest = self.stored.manifest
        self.format: int = manifest["format"]
        self.fingerprint: str = manifest["fingerprint"]
        self.num_users: int = manifest["users"]
        self.num_items: int = manifest["items"]
        self.splits: tuple[str, ...] = tuple(manifest["rows"])  # train, then valid, then the tests
        self.split_rule: str = manifest["split"]
        self.has_times: bool = manifest["has_times"]
        self.has_ratings: bool = manifest["has_ratings"]
        self.has_weights = bool(manifest.get("weights"))
        self.top_rating: float | None = manifest["top_rating"]
        self.min_rating: float | None = manifest["min_rating"]
        self.repeats: bool = manifest["repeats"]
        # By split, the first and last time to which its rows are held; empty without times, or for an empty split.
        self.time_spans: dict[str, list[int]] = manifest["time_spans"]
        # By split, [start, end) of the period that it stands for; empty unless the splits follow each other in time.
        self.bounds: dict[str, list[int]] = manifest.get("bounds", {})
        whole = {"folder": ".", "written_as": self.splits, "splits": self.splits}
        whole["time_spans"] = [self.time_spans.get(split) for split in self.splits]
        self.parts = [Part(**entry) for entry in manifest.get("parts", [whole])]

    @property
    def is_everyday(self) -> bool:
        return self.split_rule in EVERYDAY_SPLITS

    @property
    def is_walked(self) -> bool:
        return is_walked(self.split_rule, self.splits)

    @property
    def is_per_user(self) -> bool:
        """Whether valid and test are each user's last two rows. They are walked, but their times overlap train's."""
        return self.split_rule == "last"

    @property
    def is_refitted(self) -> bool:
        """Whether the served model learns the held-out rows. The other research splits serve the model they score."""
        return self.is_everyday or self.is_per_user

    @property
    def has_periods(self) -> bool:
        """Whether each split is a stretch of time that follows the one before."""
        return self.is_walked and self.has_times and not self.is_per_user

    @cached_property
    def lists_own_items(self) -> bool:
        """Whether a list may hold items that the user has liked: with repeats, or where `seen=` leaves some out."""
        if self.format > 2:
            return self.repeats or bool(self.manifest["options"].get("seen"))
        return self.repeats or any(index.seen is not None for index in self.indexes.values())

    @cached_property
    def indexes(self) -> dict[str, SplitIndex]:
        return {name: SplitIndex(self.stored.within(f"index/{name}"), self) for name in self.splits}

    @cached_property
    def histories(self) -> dict[str, files.CheckedFile]:
        """The columns that `rows_by_user.py` describes, or none in a dataset from before they were stored."""
        if "histories/offsets.npy" not in self.stored:
            return {}
        names = ["offsets", "item", "tag", *["time"] * self.has_times, *["weight"] * self.has_weights]
        return {name: self.stored[f"histories/{name}.npy"] for name in names}

    @cached_property
    def catalog(self) -> Catalog | None:
        return Catalog(self.stored.within("catalog")) if self.manifest.get("catalog") else None

    @cached_property
    def catalog_before(self) -> Catalog | None:
        """Where an update brought a catalogue: its parent's, in this dataset's codes."""
        return Catalog(self.stored.within("catalog_before")) if "catalog_before/catalog.json" in self.stored else None

    def ids(self, side: Side) -> pa.Array:
        return pq.ParquetFile(self.stored[f"{side}s.parquet"].checked()).read().column("id").combine_chunks()

    def keys(self, side: Side) -> np.ndarray | None:
        """A uint32 hash of each id. Unlike a code it does not depend on the other ids.

        None for format 1 and for the papers' splits, whose runs draw by codes.
        """
        return None if self.format == 1 or not self.is_everyday else self.id_hashes(side)

    def id_hashes(self, side: Side) -> np.ndarray:
        return self.stored[f"index/{side}_keys.npy"].array()

    def known_before(self, split: str) -> Sequence[str]:
        return known_before(self.split_rule, self.splits, split)

    def rows(self, splits: Sequence[str], columns: Sequence[str], as_logged: bool = False) -> Iterator[Block]:
        """Those splits' rows in time order, a batch at a time. `split` is a row's place in `self.splits`.

        Times are held to their split's span and weights are scaled, unless `as_logged`.
        """
        chosen = [split if split in splits else "" for split in self.splits]
        to_merge = self.has_times and len(self.parts) > 1
        names = list(dict.fromkeys([*columns, *["time"] * to_merge]))
        sources = [part.rows(self.stored, chosen, names, clipped=not as_logged) for part in self.parts]
        for batch in in_time_order(sources) if to_merge else itertools.chain(*sources):
            if "weight" in batch and not as_logged:
                batch["weight"] = scaled_weights(batch["weight"], self.manifest["weights"])
            yield {name: batch[name] for name in columns}

    def shuffled_files(self, splits: Sequence[str]) -> list[Path]:
        return [
            self.path / part.folder / "shuffled" / f"{name}.parquet"
            for part in self.parts
            for name, split in zip(part.written_as, part.splits, strict=True)
            if split in splits
        ]
