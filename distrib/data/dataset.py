"""A prepared dataset, opened for reading.

    manifest.json             see `Dataset`
    users.parquet             one column, `id`: the log's own id of each code, as int64 or text
    items.parquet
    rows.parquet              every kept row, ordered by (time, user, item): user int32, item int32, split int8
                              (its place in `splits`), liked bool, and time int64 and rating float32 if the log has them
    shuffled/SPLIT.parquet    the split's liked rows (user, item, and time if any), ordered by a hash of the row
    index/SPLIT/*.npy         see `SplitIndex`

Times are nanoseconds since 1970. Users and items are coded in the order of the first split in which they have a liked
row, then of their id; those with none come last. So the ones that a model can learn are always a prefix of the codes,
and no held-out row changes a trained row's code.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib import files
from distrib.errors import UserError

FORMAT = 1
EVERYDAY_SPLITS = ("temporal", "random", "none")
SHUFFLED_ROW_GROUP = 8192
NANOSECONDS = 10**9

Side = Literal["user", "item"]
SIDES: tuple[Side, Side] = ("user", "item")


class SplitIndex:
    """One split's memory-mapped indexes. Offsets cover every user or item of the dataset."""

    def __init__(self, folder: Path, has_times: bool, has_ratings: bool) -> None:
        def mapped(name: str) -> np.ndarray:
            try:
                return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
            except (ValueError, EOFError) as error:
                raise UserError(f"{folder / name}.npy is damaged; prepare the dataset again") from error

        # Each user's distinct items, ascending, with the state of the pair's latest row in this split.
        self.user_offsets = mapped("user_offsets")  # int64 [users + 1]
        self.items = mapped("items")  # int32 [pairs]
        self.liked = mapped("liked")  # bool [pairs]
        self.ratings = mapped("ratings") if has_ratings else None  # float32 [pairs]
        # Liked rows: how many each user has, and each item's, with their times ascending.
        self.user_counts = mapped("user_counts")  # int64 [users]
        self.item_offsets = mapped("item_offsets")  # int64 [items + 1]
        self.times = mapped("times") if has_times else None  # int64 [liked rows]

    def pairs_of(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For every pair of these users: its user's place in `users`, and its own place in `items`."""
        starts = self.user_offsets[users]
        lengths = self.user_offsets[users + 1] - starts
        owners = np.repeat(np.arange(len(users)), lengths)
        return owners, np.arange(len(owners)) + (starts - (np.cumsum(lengths) - lengths))[owners]


class Dataset:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = manifest = files.read_manifest(path, "dataset", FORMAT)
        self.fingerprint: str = manifest["fingerprint"]
        self.num_users: int = manifest["users"]
        self.num_items: int = manifest["items"]
        self.splits: tuple[str, ...] = tuple(manifest["rows"])  # train, then valid, then the tests
        self.split_rule: str = manifest["split"]
        self.has_times: bool = manifest["has_times"]
        self.has_ratings: bool = manifest["has_ratings"]
        self.top_rating: float | None = manifest["top_rating"]
        self.repeats: bool = manifest["repeats"]
        # By split, the first and last time of its rows; empty without times.
        self.time_spans: dict[str, list[int]] = manifest["time_spans"]

    @property
    def is_everyday(self) -> bool:
        return self.split_rule in EVERYDAY_SPLITS

    @cached_property
    def indexes(self) -> dict[str, SplitIndex]:
        return {name: SplitIndex(self.path / "index" / name, self.has_times, self.has_ratings) for name in self.splits}

    def ids(self, side: Side) -> pa.Array:
        return pq.ParquetFile(self.path / f"{side}s.parquet").read().column("id").combine_chunks()

    def known_before(self, split: str) -> Sequence[str]:
        """The splits whose items are masked when `split` is scored."""
        return [name for name in self.splits[: self.splits.index(split)] if name in ("train", "valid")]
