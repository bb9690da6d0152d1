"""Writes each split's indexes, from a part's rows or from earlier indexes. `SplitIndex` reads them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from distrib.data.blocks import Block, even_edges, joined, merged_lists, offsets_of, order_by, spread, take
from distrib.data.dataset import Side, SplitIndex
from distrib.data.preparation.pairs import is_dislike, merge_pairs, pair_keys, runs
from distrib.data.preparation.settle import Contents
from distrib.data.preparation.writer import ParquetWriter, PartWriter
from distrib.resources import on_cores

_MERGED_AT_ONCE = 1 << 18
_PAIR_COLUMNS = ("liked", "hit", "seen", "rating", "weight")


class ArrayFile:
    """A one-dimensional .npy file, written in pieces. NumPy pads its header so that the length can be set last."""

    def __init__(self, path: Path, dtype: str) -> None:
        self.path, self.dtype, self.length = path, np.dtype(dtype), 0
        np.save(path, np.empty(0, dtype))

    def append(self, values: np.ndarray) -> None:
        self.length += len(values)
        with open(self.path, "r+b") as file:
            header = {"descr": self.dtype.str, "fortran_order": False, "shape": (self.length,)}
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(0, 2)
            file.write(np.ascontiguousarray(values, self.dtype).data)


class _IndexWriter:
    """Takes rising ranges of users, and rising ranges of items."""

    def __init__(self, folder: Path, contents: Contents, sizes: dict[Side, int]) -> None:
        self._folder, self._min_rating = folder, contents.min_rating
        self.names = [name for name in _PAIR_COLUMNS if name in contents.columns]
        self._pairs = ParquetWriter(folder / "pairs.parquet", self.names)
        self._items = ArrayFile(folder / "items.npy", "int32")
        files = {"time": ("times", "int64"), "weight": ("time_weights", "float32")}
        self._by_item = {
            name: ArrayFile(folder / f"{file}.npy", dtype)
            for name, (file, dtype) in files.items()
            if name in contents.columns
        }
        self._pair_counts, self.user_counts = np.zeros((2, sizes["user"]), np.int32)
        self.item_counts = np.zeros(sizes["item"], np.int32)

    def __enter__(self) -> "_IndexWriter":
        return self

    def __exit__(self, *_: object) -> None:
        with self._pairs:
            np.save(self._folder / "user_offsets.npy", offsets_of(self._pair_counts))
            for side, counts in (("user", self.user_counts), ("item", self.item_counts)):
                np.save(self._folder / f"{side}_counts.npy", counts.astype(np.min_scalar_type(counts.max())))

    def add_pairs(self, rows: Block) -> None:
        """Sorted by pair, and then oldest first."""
        rows = merge_pairs(rows, is_dislike(rows, self._min_rating))
        count_sorted(self._pair_counts, rows["user"])
        self._items.append(rows["item"])
        self._pairs.write(rows)

    def add_counted(self, rows: Block) -> None:
        """Sorted by item and time. The caller adds them to `item_counts`."""
        for name, file in self._by_item.items():
            file.append(rows[name])


def write_indexes(
    part: PartWriter, folders: Sequence[Path], contents: Contents, sizes: dict[Side, int], also: Callable[[Block], None]
) -> None:
    """`also` gets the rows of rising ranges of users, each in time order."""
    with ExitStack() as stack:
        writers = [stack.enter_context(_IndexWriter(folder, contents, sizes)) for folder in folders]
        for pile in part.by_id("user", ["user", "item", "split", "time", *_PAIR_COLUMNS]):
            also(pile)
            pile.pop("time", None)
            for place, rows in _by_split(pile, "user", "item"):
                count_sorted(writers[place].user_counts, rows["user"][rows["liked"]])
                writers[place].add_pairs(rows)
        for pile in part.by_id("item", ["item", "split", "time", "weight"], "counted"):
            for place, rows in _by_split(pile, "item", *["time"] * part.has_rows_ahead):
                count_sorted(writers[place].item_counts, rows["item"])
                writers[place].add_counted(rows)


def merge_indexes(
    indexes: Sequence[SplitIndex],
    codes: dict[Side, np.ndarray],
    folder: Path,
    contents: Contents,
    sizes: dict[Side, int],
) -> None:
    """One index from those of successive splits. `codes` are their ids' codes today, the same for every liked id."""
    num_users = len(indexes[0].user_counts)
    users = codes["user"][:num_users].argsort(kind="stable")

    def merge_by_user(writer: _IndexWriter) -> None:
        writer.user_counts[codes["user"][:num_users]] = sum(index.user_counts for index in indexes)
        lengths = np.sum([np.diff(index.user_offsets) for index in indexes], axis=0)
        for some in filter(len, np.split(users, even_edges(lengths[users], _MERGED_AT_ONCE))):
            rows = joined([_pairs_of(index, some, codes, writer.names) for index in indexes])
            # A few sorted runs, which NumPy's stable sort merges in one pass.
            writer.add_pairs(take(rows, pair_keys(rows).argsort(kind="stable")))

    def merge_by_item(writer: _IndexWriter) -> None:
        lengths = np.sum([np.diff(index.item_offsets) for index in indexes], axis=0)
        edges = even_edges(lengths, _MERGED_AT_ONCE)
        for items in filter(len, np.split(np.arange(len(lengths), dtype=np.int32), edges)):
            (rows, counts), *others = (_counted_of(index, items) for index in indexes)
            for later, later_counts in others:
                rows, counts = merged_lists(rows, counts, later, later_counts), counts + later_counts
            writer.item_counts[items[counts > 0]] = counts[counts > 0]
            writer.add_counted(rows)

    with _IndexWriter(folder, contents, sizes) as writer:
        list(on_cores(lambda merge: merge(writer), [merge_by_user, merge_by_item]))


def find_pairs(user_offsets: np.ndarray, items: np.ndarray, rows: Block) -> np.ndarray:
    """The place in an index of each row's pair, or −1."""
    users = np.unique(rows["user"])
    users = users[users < len(user_offsets) - 1]
    starts, lengths = user_offsets[users], user_offsets[users + 1] - user_offsets[users]
    wanted, found = pair_keys(rows), np.full(len(rows["user"]), -1)
    for some in np.split(np.arange(len(users)), even_edges(lengths)):
        owners, places = spread(starts[some], lengths[some])
        if len(places):
            held = pair_keys({"user": users[some][owners], "item": items[places]})
            asked = np.flatnonzero((wanted >= held[0]) & (wanted <= held[-1]))
            at = held.searchsorted(wanted[asked])
            found[asked] = np.where(held[at] == wanted[asked], places[at], -1)
    return found


def _by_split(rows: Block, *keys: str) -> Iterator[tuple[int, Block]]:
    rows = take(rows, order_by(rows["split"], *(rows[key] for key in keys)))
    for start, length in zip(*runs(rows["split"]), strict=True):
        yield int(rows["split"][start]), take(rows, slice(start, start + length))


def count_sorted(counts: np.ndarray, sorted_codes: np.ndarray) -> None:
    starts, lengths = runs(sorted_codes)
    counts[sorted_codes[starts]] += lengths.astype(counts.dtype)


def _pairs_of(index: SplitIndex, users: np.ndarray, codes: dict[Side, np.ndarray], names: Sequence[str]) -> Block:
    starts, stops = index.user_offsets[users], index.user_offsets[users + 1]
    is_range = np.array_equal(starts[1:], stops[:-1])
    places = slice(starts[0], stops[-1]) if is_range else spread(starts, stops - starts)[1]
    rows = {name: index.by_pair(name)[places] for name in names}
    return rows | {"user": np.repeat(codes["user"][users], stops - starts), "item": codes["item"][index.items[places]]}


def _counted_of(index: SplitIndex, items: np.ndarray) -> tuple[Block, np.ndarray]:
    """Their rows, and how many each has."""
    offsets = index.item_offsets[items[0] : items[-1] + 2]
    columns = {"time": index.times, "weight": index.time_weights}
    rows = {name: column[offsets[0] : offsets[-1]] for name, column in columns.items() if column is not None}
    return rows, np.diff(offsets)
