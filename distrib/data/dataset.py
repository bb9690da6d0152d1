"""A prepared dataset, opened for reading. docs/datasets.md describes its files.

Times are nanoseconds since 1970. Users and items are coded in the order of the first split in which they have a liked
row, then of their id; those with none come last. So the ones that a model can learn are always a prefix of the codes,
and no held-out row changes a trained row's code.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib import files
from distrib.data.batches import Block, mapped, offsets_of, spread
from distrib.data.catalog.catalog import Catalog
from distrib.data.parts import TYPES, ParquetFile, Part, in_time_order
from distrib.errors import UserError

FORMAT = 2
EVERYDAY_SPLITS = ("temporal", "random", "none")
NANOSECONDS = 10**9

Side = Literal["user", "item"]
SIDES: tuple[Side, Side] = ("user", "item")


def load_array(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (ValueError, EOFError, FileNotFoundError) as error:
        raise UserError(f"{path} is damaged; prepare the dataset again") from error


def scaled_weights(weights: np.ndarray, settled: dict[str, float]) -> np.ndarray:
    """A log's weights as they are learned, by the manifest's `weights`."""
    return np.minimum(weights, np.float32(settled["cap"])) * np.float32(settled["scale"])


def is_walked(rule: str, splits: Sequence[str]) -> bool:
    """Whether each split comes after all those before it: a split by time, or an update's."""
    return rule == "temporal" or "new" in splits


def known_before(rule: str, splits: Sequence[str], split: str) -> list[str]:
    """The splits whose items are masked when `split` is scored."""
    return [name for name in splits[: splits.index(split)] if is_walked(rule, splits) or name in ("train", "valid")]


class SplitIndex:
    """One split's memory-mapped indexes. Offsets cover every user or item of the dataset."""

    def __init__(self, folder: Path, dataset: "Dataset") -> None:
        self._folder, self._format = folder, dataset.format
        self._has_ratings, self._has_weights = dataset.has_ratings, dataset.has_weights
        self._unpacked: Block = {}
        # Each user's distinct items, ascending. The properties below give each such pair's state in this split.
        self.user_offsets = load_array(folder / "user_offsets.npy")  # int64 [users + 1]
        self.items = load_array(folder / "items.npy")  # int32 [pairs]
        # The liked rows that count towards each item's popularity, by `item_offsets`, with their times ascending.
        self.times = load_array(folder / "times.npy") if dataset.has_times else None  # int64
        self.time_weights = load_array(folder / "time_weights.npy") if dataset.has_weights else None  # float32

    @cached_property
    def user_counts(self) -> np.ndarray:
        """Each user's liked rows."""
        return load_array(self._folder / "user_counts.npy").astype(np.int32)

    @cached_property
    def item_offsets(self) -> np.ndarray:
        if self._format == 1:
            return load_array(self._folder / "item_offsets.npy")
        offsets = offsets_of(load_array(self._folder / "item_counts.npy"))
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
            return load_array(self._folder / {"liked": "liked.npy", "rating": "ratings.npy"}[name])
        if name not in self._unpacked:
            batches = ParquetFile(self._folder / "pairs.parquet").batches([name])
            self._unpacked |= mapped(batches, {name: TYPES[name]}, len(self.items))
        return self._unpacked[name]


class Dataset:
    def __init__(self, location: files.Location) -> None:
        self.location = location
        # On this node's disk, since it is memory-mapped.
        self.path = files.local_folder(files.current(location), "dataset", self)
        self.manifest = manifest = files.read_manifest(self.path, "dataset", FORMAT)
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

    @cached_property
    def indexes(self) -> dict[str, SplitIndex]:
        return {name: SplitIndex(self.path / "index" / name, self) for name in self.splits}

    @cached_property
    def histories(self) -> Block:
        """The columns that `rows_by_user.py` describes, or none in a dataset from before they were stored."""
        if not (folder := self.path / "histories").exists():
            return {}
        names = ["offsets", "item", "tag", *["time"] * self.has_times, *["weight"] * self.has_weights]
        return {name: load_array(folder / f"{name}.npy") for name in names}

    @cached_property
    def catalog(self) -> Catalog | None:
        return Catalog(self.path / "catalog") if self.manifest.get("catalog") else None

    @cached_property
    def catalog_before(self) -> Catalog | None:
        """Where an update brought a catalogue: its parent's, in this dataset's codes."""
        return Catalog(self.path / "catalog_before") if (self.path / "catalog_before").exists() else None

    def ids(self, side: Side) -> pa.Array:
        return pq.ParquetFile(self.path / f"{side}s.parquet").read().column("id").combine_chunks()

    def keys(self, side: Side) -> np.ndarray | None:
        """A uint32 hash of each id. Unlike a code it does not depend on the other ids.

        None for format 1 and for the papers' splits, whose runs draw by codes.
        """
        return None if self.format == 1 or not self.is_everyday else self.id_hashes(side)

    def id_hashes(self, side: Side) -> np.ndarray:
        return load_array(self.path / "index" / f"{side}_keys.npy")

    def known_before(self, split: str) -> Sequence[str]:
        return known_before(self.split_rule, self.splits, split)

    def rows(self, splits: Sequence[str], columns: Sequence[str], as_logged: bool = False) -> Iterator[Block]:
        """Those splits' rows in time order, a batch at a time. `split` is a row's place in `self.splits`.

        Times are held to their split's span and weights are scaled, unless `as_logged`.
        """
        chosen = [split if split in splits else "" for split in self.splits]
        to_merge = self.has_times and len(self.parts) > 1
        names = list(dict.fromkeys([*columns, *["time"] * to_merge]))
        sources = [part.rows(self.path, chosen, names, clipped=not as_logged) for part in self.parts]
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
