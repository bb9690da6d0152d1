"""The Parquet files of a dataset. `prepare` writes one part, and each update adds one and links the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib.data.blocks import Block, joined, size, take
from distrib.errors import UserError
from distrib.files import CheckedFile, Snapshot
from distrib.resources import Spares, on_cores

TYPES = {"user": "int32", "item": "int32", "split": "int8", "liked": "bool", "hit": "bool", "seen": "bool"}
TYPES |= {"counted": "bool", "time": "int64", "rating": "float32", "weight": "float32"}
# The weight of a return that leaves nothing of its pair.
ALL_RETURNED = np.float32(-1e38)
ROW_GROUP = 1 << 20
SHUFFLED_ROW_GROUP = 8192
_GROUPS_AHEAD = 3
# The key in a shuffled file's metadata of the nanoseconds in which it counts time.
TIME_UNIT = b"time_unit"


class RowGroup(NamedTuple):
    first: int  # time, as it was logged
    last: int
    rows: int


class ParquetFile:
    """Reads a row group at a time, for any thread; pyarrow's dataset scanner would read ahead without bound."""

    def __init__(self, file: CheckedFile | Path) -> None:
        self._file = file = CheckedFile(file) if isinstance(file, Path) else file
        try:
            self._metadata = metadata = pq.read_metadata(source := file.checked_footer())
        except (pa.ArrowInvalid, OSError) as error:
            raise file.damaged() from error
        self._readers = Spares(
            lambda: pq.ParquetFile(source, metadata=metadata, pre_buffer=False, page_checksum_verification=True)
        )
        self.sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        self.names: list[str] = metadata.schema.names
        self._time_unit = int((metadata.metadata or {}).get(TIME_UNIT, 1))

    def read(self, group: int, names: Sequence[str]) -> Block:
        try:
            with self._readers.lent() as reader:
                table = reader.read_row_group(group, names, use_threads=False)
        except (pa.ArrowInvalid, OSError) as error:
            raise UserError(f"cannot read {self._file.path}: {error}") from error
        batch = {name: table.column(name).to_numpy() for name in names}
        if "time" in batch and self._time_unit > 1:
            batch["time"] = batch["time"] * self._time_unit
        return batch

    def batches(self, names: Sequence[str], groups: Sequence[int] | None = None) -> Iterator[Block]:
        """A file that does not tell hits or counted rows from liked ones has them alike, and every row seen."""
        sources = {name: name if name in self.names else "liked" for name in names}
        for group in range(len(self.sizes)) if groups is None else groups:
            stored = self.read(group, list(dict.fromkeys(sources.values())))
            batch = {name: stored[source] for name, source in sources.items()}
            if sources.get("seen") == "liked":
                batch["seen"] = np.ones(size(batch), bool)
            yield batch

    def row_groups(self) -> list[RowGroup]:
        metadata, column = self._metadata, self.names.index("time")
        times = (metadata.row_group(group).column(column).statistics for group in range(len(self.sizes)))
        return [RowGroup(held.min, held.max, rows) for held, rows in zip(times, self.sizes, strict=True) if held]

    def groups_within(self, name: str, low: int, high: int) -> list[int]:
        """The row groups that may hold such a value."""
        metadata, column = self._metadata, self.names.index(name)
        ranges = (metadata.row_group(group).column(column).statistics for group in range(len(self.sizes)))
        return [group for group, held in enumerate(ranges) if held and held.max >= low and held.min <= high]


@dataclass
class Part:
    """An entry of the manifest's `parts`. The lists follow the numbers in its file's `split` column."""

    folder: str
    written_as: list[str]  # the names of its shuffled files
    splits: list[str]  # the dataset's splits that hold those rows now
    time_spans: list[list[int] | None] = field(default_factory=list)

    def moved_codes(self, root: Snapshot | Path, side: str) -> np.ndarray | None:
        """Ids without a liked row are coded last, so they move as others come: [first code, today's codes from it]."""
        name = f"{self.folder}/{side}_codes.npy"
        return root[name].array() if isinstance(root, Snapshot) and name in root else None

    def rows(
        self,
        root: Snapshot | Path,
        splits: Sequence[str],
        names: Sequence[str],
        clipped: bool = False,
        since: int | None = None,
    ) -> Iterator[Block]:
        """In time order. `split` is a row's place in `splits`; `since` only spares reading some earlier rows.

        `root` is a path while the part is being written.
        """
        places = np.array([splits.index(split) if split in splits else -1 for split in self.splits], np.int8)
        if places.max() < 0:
            return
        name = f"{self.folder}/rows.parquet"
        file, wanted = ParquetFile(root / name if isinstance(root, Path) else root[name]), np.flatnonzero(places >= 0)
        groups = set(file.groups_within("split", wanted[0], wanted[-1]))
        groups &= groups if since is None else set(file.groups_within("time", since, 2**63))
        moved = {side: self.moved_codes(root, side) for side in ("user", "item") if side in names}
        spans = span_array(self.time_spans)

        def read(group: int) -> Block:
            (batch,) = file.batches(list(dict.fromkeys([*names, "split"])), [group])
            if clipped and "time" in batch:
                batch["time"] = clip_times(batch["time"], batch["split"], spans)
            batch["split"] = places.take(batch["split"])
            batch = take(batch, batch["split"] >= 0)
            for side, codes in moved.items():
                if codes is not None and len(cold := np.flatnonzero(batch[side] >= codes[0])):
                    batch[side] = batch[side].copy()
                    batch[side][cold] = codes[1 + batch[side][cold] - codes[0]]
            return {name: batch[name] for name in names}

        yield from filter(size, on_cores(read, sorted(groups), _GROUPS_AHEAD))


def row_groups(root: Snapshot, parts: Sequence[Part]) -> list[RowGroup]:
    """Of a dataset with times, by their first."""
    return sorted(group for part in parts for group in ParquetFile(root[f"{part.folder}/rows.parquet"]).row_groups())


def span_array(spans: Sequence[list[int] | None]) -> np.ndarray:
    return np.array([span or [-(2**63), 2**63 - 1] for span in spans], np.int64)


def clip_times(times: np.ndarray, splits: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Each time held to its split's [first, last]."""
    if len(splits) and splits.min() == splits.max():
        return times.clip(*spans[splits[0]])
    return times.clip(spans[splits, 0], spans[splits, 1])


def in_time_order(sources: Sequence[Iterator[Block]]) -> Iterator[Block]:
    """Merges sources that are each in time order."""
    heads = [(source, batch) for source in sources if (batch := next(source, None))]
    while len(heads) > 1:
        until = min(batch["time"][-1] for _, batch in heads)
        due, left = [], []
        for source, batch in heads:
            count = int(batch["time"].searchsorted(until, "right"))
            due += [take(batch, slice(count))] if count else []
            if rest := (take(batch, slice(count, None)) if count < size(batch) else next(source, None)):
                left.append((source, rest))
        merged, heads = joined(due), left
        yield take(merged, merged["time"].argsort(kind="stable")) if len(due) > 1 else merged
    for source, batch in heads:
        yield batch
        yield from source
