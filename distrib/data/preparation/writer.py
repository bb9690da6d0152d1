"""Writes one part of a dataset: its rows in time order, and each split's liked rows shuffled."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib.data import blocks
from distrib.data.blocks import Block, Piles, even_edges, joined, offsets_of, order_by, size, take
from distrib.data.dataset import NANOSECONDS, SIDES, Side, scaled_weights
from distrib.data.parts import ROW_GROUP, SHUFFLED_ROW_GROUP, TIME_UNIT, TYPES, Part, clip_times, span_array
from distrib.data.preparation import shares
from distrib.data.preparation.coding import draw
from distrib.data.preparation.pairs import runs
from distrib.data.preparation.settle import Contents

_ENCODINGS = {"user": "BYTE_STREAM_SPLIT", "item": "BYTE_STREAM_SPLIT", "time": "DELTA_BINARY_PACKED"}
_SAMPLES_IN_A_PILE = 100


class ParquetWriter:
    def __init__(self, path: Path, names: Sequence[str], time_unit: int = 1) -> None:
        self._names, self._time_unit = names, time_unit if "time" in names else 1
        fields = [pa.field(name, pa.from_numpy_dtype(np.dtype(TYPES[name])), nullable=False) for name in names]
        self._schema = pa.schema(fields, {TIME_UNIT: str(time_unit)} if self._time_unit > 1 else None)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._writer = pq.ParquetWriter(
            path,
            self._schema,
            compression="zstd",
            use_dictionary=[name for name in names if name in ("rating", "weight")],
            column_encoding={name: _ENCODINGS[name] for name in names if name in _ENCODINGS},
            write_statistics=["split", "time"] if "split" in names else False,
            write_page_checksum=True,
            write_batch_size=1 << 16,
        )

    def __enter__(self) -> "ParquetWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()

    def write(self, rows: Block) -> None:
        if self._time_unit > 1:
            rows = rows | {"time": rows["time"] // self._time_unit}
        if size(rows):
            self._writer.write_table(pa.table([rows[name] for name in self._names], schema=self._schema), ROW_GROUP)


def unit_of(times: np.ndarray, largest: int = NANOSECONDS) -> int:
    """The coarsest of a second, a millisecond and so on, up to `largest`, in which the times are whole."""
    while largest > 1 and not np.array_equal(times // largest * largest, times):
        largest //= 1000
    return largest


def in_final_order(piles: Piles, codes: dict[Side, np.ndarray], contents: Contents, scratch: Path) -> Iterator[Block]:
    """Drains the settled rows, in their final codes and ordered by (time, user, item)."""
    stride = max(1, blocks.PILE_ROWS // _SAMPLES_IN_A_PILE)
    spans = span_array([contents.time_spans.get(split) for split in contents.splits])

    def keys(rows: Block) -> np.ndarray:
        return rows["time"] if contents.has_times else codes["user"][rows["user"]]

    sample = np.sort(np.concatenate([keys(take(rows, slice(None, None, stride))) for rows in piles] or [np.empty(0)]))
    with Piles(np.unique(sample[_SAMPLES_IN_A_PILE::_SAMPLES_IN_A_PILE]), scratch) as by_time:
        for rows in piles.drain():
            if contents.repeats:
                times = clip_times(rows["time"], rows["split"], spans) if contents.has_times else None
                window = contents.window or 0
                rows["counted"] = shares.counted(rows, window, times) if contents.is_bounded else rows["liked"]
            elif "counted" in contents.columns:
                rows["counted"] = shares.first_likes(rows) & rows.get("counted", True)
            by_time.add(rows | {side: codes[side][rows[side]] for side in SIDES}, keys(rows))
        for rows in by_time.drain():
            time = [rows["time"] // unit_of(rows["time"])] if contents.has_times else []
            yield take(rows, order_by(*time, rows["user"], rows["item"]))


class PartWriter:
    """`part.splits` are the last of the dataset's splits, or all of them."""

    def __init__(self, folder: Path, part: Part, contents: Contents, sizes: dict[Side, int], scratch: Path) -> None:
        self._folder, self._part, self._contents, self._scratch = folder, part, contents, scratch
        self.rows, self.likes, self._liked_rows = np.zeros((3, len(part.splits)), np.int64)
        self._id_rows = {side: np.zeros(sizes[side], np.int64) for side in SIDES}
        self.has_rows_ahead = False
        self._time_unit = unit_of(np.array([span for span in part.time_spans if span], np.int64))

    @property
    def has_whole_seconds(self) -> bool:
        """Whether uint32 seconds hold all the times that have been written."""
        spans = np.array([span for span in self._part.time_spans if span], np.int64)
        return self._time_unit == NANOSECONDS and bool(((spans >= 0) & (spans < NANOSECONDS << 32)).all())

    def write_rows(self, ordered: Iterable[Block]) -> bytes:
        """Returns a digest of the rows. Each column has its own, so that batch sizes leave no trace."""
        names, skipped = self._contents.columns, len(self._contents.splits) - len(self._part.splits)
        spans = span_array(self._part.time_spans)
        digests = {name: hashlib.sha256(name.encode()) for name in names}
        with ParquetWriter(self._folder / "rows.parquet", names) as writer:
            for rows in ordered:
                rows["split"] = rows["split"] - np.int8(skipped)
                writer.write(rows)
                for name in names:
                    digests[name].update(np.ascontiguousarray(rows[name]).data)
                for place in range(len(self.rows)):
                    in_split = rows["split"] == place
                    self.rows[place] += np.count_nonzero(in_split)
                    # A busy user's surplus is not learned from, but it is liked all the same.
                    self.likes[place] += np.count_nonzero(in_split & (rows["liked"] | rows["hit"]))
                    self._liked_rows[place] += np.count_nonzero(in_split & rows["liked"])
                for side in SIDES:
                    np.add.at(self._id_rows[side], rows[side], 1)
                if "time" in rows:
                    self._time_unit = unit_of(rows["time"], self._time_unit)
                    self.has_rows_ahead |= bool((rows["time"] > spans[rows["split"], 1]).any())
        return b"".join(digest.digest() for digest in digests.values())

    def read(self, names: Sequence[str], only: str | None = None) -> Iterator[Block]:
        """The written rows as they are learned; with `only`, those for which that column is true."""
        wanted = [name for name in names if name in self._contents.columns]
        wanted += filter(None, [only])
        settled, mirrored = self._contents.weights or {}, only == "counted" and self.has_rows_ahead
        for rows in self._part.rows(self._folder, self._part.splits, wanted, clipped=not mirrored):
            if mirrored:
                rows["time"] = _mirrored(rows["time"], *span_array(self._part.time_spans)[rows["split"]].T)
            if "weight" in rows:
                # A weight says how much a user likes an item, and not how many users do. Format 2 counted it.
                is_even = only == "counted" and not settled.get("in_counts", True)
                rows["weight"] = np.ones_like(rows["weight"]) if is_even else scaled_weights(rows["weight"], settled)
            yield take(rows, rows.pop(only)) if only else rows

    def by_id(self, side: Side, names: Sequence[str], only: str | None = None) -> Iterator[Block]:
        """Those rows again, a range of that side's codes at a time, each in time order."""
        with Piles(even_edges(self._id_rows[side]), self._scratch) as piles:
            for rows in self.read(names, only):
                piles.add(rows, rows[side])
            yield from piles.drain()

    def write_shuffled(self, keys: dict[Side, np.ndarray]) -> None:
        """A row group is the liked rows whose hashes begin alike, so one row more changes one group.

        A paper's split is instead in the order of a hash of the codes, cut into equal groups, as its results were made.
        """
        contents, is_keyed = self._contents, self._contents.is_bounded
        names = [name for name in ("user", "item", "time", "weight") if name in contents.columns]
        bits = np.array([(max(int(count) - 1, 0) // SHUFFLED_ROW_GROUP).bit_length() for count in self._liked_rows])
        first_groups = offsets_of(1 << bits)
        with Piles(even_edges(np.repeat(self._liked_rows >> bits, 1 << bits)), self._scratch) as piles:
            for rows in self.read([*names, "split"], "liked"):
                pair = [keys[side][rows[side]] if is_keyed else rows[side] for side in SIDES]
                hashes = draw(contents.seed, *pair, *[rows["time"]] if contents.has_times else [])
                groups = first_groups[rows["split"]] + (hashes >> (63 - bits)[rows["split"]])
                piles.add(rows | {"order": groups.astype(np.int32) if is_keyed else hashes}, groups)
            paths = (self._folder / "shuffled" / f"{name}.parquet" for name in self._part.written_as)
            with ExitStack() as stack:
                writers = [stack.enter_context(ParquetWriter(path, names, self._time_unit)) for path in paths]
                ordered = (take(rows, order_by(rows["split"], rows["order"])) for rows in piles.drain())
                for group in _runs_of(ordered, "order") if is_keyed else _equal_groups(_runs_of(ordered, "split")):
                    writers[group["split"][0]].write(group)


def _mirrored(times: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A row from after the end counts as that long before it. Piled up at the end, they would be the trend."""
    return np.where(times > ends, ends - np.minimum(times - ends, ends - starts), times).clip(starts, ends)


def _runs_of(piles: Iterable[Block], name: str) -> Iterator[Block]:
    for rows in piles:
        for start, length in zip(*runs(rows[name]), strict=True):
            yield take(rows, slice(start, start + length))


def _equal_groups(by_split: Iterable[Block]) -> Iterator[Block]:
    """Only a split's last group is short."""
    for _, of_split in itertools.groupby(by_split, lambda rows: rows["split"][0]):
        left: list[Block] = []
        for rows in of_split:
            rows = joined([*left, rows])
            groups = [take(rows, slice(at, at + SHUFFLED_ROW_GROUP)) for at in range(0, size(rows), SHUFFLED_ROW_GROUP)]
            yield from groups[:-1]
            left = groups[-1:]
        yield from left
