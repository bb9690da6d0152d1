"""Rows as a dict of NumPy columns, and how more of them than fit in memory are sorted and kept."""

import itertools
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from distrib.resources import local_ranks, spill_folder

Block = dict[str, np.ndarray]
# How many rows are sorted or worked on at once.
PILE_ROWS = 2_000_000
# How many rows of a few bytes each a node keeps in memory, rather than in temporary files.
MOST_HELD = 32_000_000
# So many rows stay in a core's cache through a few passes.
CACHED_ROWS = 1 << 17


def size(batch: Block) -> int:
    return len(next(iter(batch.values())))


def take(batch: Block, places: np.ndarray | slice) -> Block:
    if isinstance(places, np.ndarray) and places.dtype == bool:
        places = slice(None) if places.all() else np.flatnonzero(places)
    return {name: column[places] for name, column in batch.items()}


def joined(batches: Sequence[Block]) -> Block:
    if len(batches) == 1:
        return dict(batches[0])
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def run_starts(*keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys begins."""
    is_start = np.zeros(len(keys[0]), bool)
    is_start[:1] = True
    for key in keys:
        is_start[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(is_start)


def order_by(*keys: np.ndarray) -> np.ndarray:
    """The stable order by integer keys, of which the first counts most.

    As many bits as fit are packed beside each row's place and sorted as one number, many times faster than `lexsort`.
    """
    count = len(keys[0])
    order, place_bits = None, count.bit_length()
    places = np.arange(count, dtype=np.uint64)
    for digits in _digits(keys, 64 - place_bits) if count else ():
        packed = np.sort((digits if order is None else digits[order]) << place_bits | places)
        step = (packed & (1 << place_bits) - 1).view(np.int64)
        order = step if order is None else order[step]
    return places.view(np.int64) if order is None else order


def best_first(scores: np.ndarray) -> np.ndarray:
    """The stable order by falling score. NumPy's own stable sort of floats takes five times as long."""
    order = np.argsort(-scores)
    ordered = scores[order]
    levels = np.cumsum(np.append(False, ordered[1:] != ordered[:-1]))[: len(order)]
    return np.sort(levels << 32 | order) & 0xFFFFFFFF


def _digits(keys: Sequence[np.ndarray], width: int) -> Iterator[np.ndarray]:
    """The keys as one long number, `width` bits at a time from the lowest."""
    digits, used = np.zeros(len(keys[0]), np.uint64), 0
    for key in reversed(keys):
        rest = np.subtract(key, key.min(), dtype=np.int64).view(np.uint64)
        left = int(rest.max()).bit_length()
        while left:
            taken = min(left, width - used)
            digits |= (rest if taken == left else rest & (1 << taken) - 1) << used
            used, left = used + taken, left - taken
            if left:
                rest >>= taken
            if used == width:
                yield digits
                digits, used = np.zeros_like(digits), 0
    if used:
        yield digits


def even_edges(counts: np.ndarray, rows: int | None = None) -> np.ndarray:
    """Where to cut ids, given each one's rows, so that a range holds about that many rows, or else a pile."""
    totals, rows = np.cumsum(counts), rows or PILE_ROWS
    return np.unique(totals.searchsorted(np.arange(rows, totals[-1] if len(totals) else 0, rows), "right"))


def ranges_of(counts: np.ndarray) -> list[slice]:
    """All ids, given each one's rows, in ranges whose rows about fit in the cache."""
    edges = [0, *even_edges(counts, CACHED_ROWS).tolist(), len(counts)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges) if start < stop]


class Piles:
    """Rows dealt out by ranges of a key, each range in the order of arrival. Several piles are files in `scratch`."""

    def __init__(self, edges: np.ndarray, scratch: Path | None = None) -> None:
        self.edges = edges
        self._folder = Path(tempfile.mkdtemp(prefix="popshift-", dir=scratch or spill_folder())) if len(edges) else None
        self._held: list[Block] = []
        self._written: dict[int, list[int]] = defaultdict(list)
        self._types: dict[int, dict[str, np.dtype]] = {}

    def __enter__(self) -> "Piles":
        return self

    def __exit__(self, *_: object) -> None:
        self._held.clear()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def add(self, batch: Block, keys: np.ndarray) -> None:
        if not self._folder:
            self._put(0, batch)
            return
        piles = self.edges.searchsorted(keys, "right").astype(np.uint16 if len(self.edges) < 2**16 else np.int64)
        order = piles.argsort(kind="stable")
        batch, piles = take(batch, order), piles[order]
        starts = run_starts(piles)
        for start, stop in zip(starts, np.append(starts, len(piles))[1:], strict=True):
            self._put(int(piles[start]), take(batch, slice(start, stop)))

    def __iter__(self) -> Iterator[Block]:
        """Piles without rows are left out."""
        return map(self._get, self._filled())

    def drain(self) -> Iterator[Block]:
        """Each pile once, freeing its room."""
        return map(self._pop, self._filled())

    def holding(self, key: int) -> Block | None:
        pile = int(self.edges.searchsorted(key, "right"))
        return self._get(pile) if pile in self._filled() else None

    def update(self, change: Callable[[Block], Block]) -> None:
        for pile in self._filled():
            self._put(pile, change(self._pop(pile)))

    def keep(self, wanted: Callable[[Block], np.ndarray]) -> int:
        """Drops the other rows, and returns how many."""
        before = self.num_rows
        self.update(lambda rows: take(rows, wanted(rows)))
        return before - self.num_rows

    @property
    def num_rows(self) -> int:
        return sum(map(size, self._held)) + sum(map(sum, self._written.values()))

    def _filled(self) -> list[int]:
        return sorted(self._written) if self._folder else [0] * bool(self._held)

    def _put(self, pile: int, batch: Block) -> None:
        if not size(batch):
            return
        if not self._folder:
            self._held.append(batch)
            return
        self._written[pile].append(size(batch))
        types = self._types.setdefault(pile, {name: column.dtype for name, column in batch.items()})
        with open(self._folder / str(pile), "ab") as file:
            for name, dtype in types.items():
                file.write(np.ascontiguousarray(batch[name], dtype).data)

    def _get(self, pile: int) -> Block:
        if not self._folder:
            self._held = [joined(self._held)]
            return dict(self._held[0])
        batch = {name: np.empty(sum(self._written[pile]), dtype) for name, dtype in self._types[pile].items()}
        with open(self._folder / str(pile), "rb") as file:
            start = 0
            for count in self._written[pile]:
                for column in batch.values():
                    file.readinto(column[start : start + count].data)
                start += count
        return batch

    def _pop(self, pile: int) -> Block:
        batch = self._get(pile)
        self._held.clear()
        if self._folder:
            (self._folder / str(pile)).unlink()
            del self._written[pile], self._types[pile]
        return batch


def is_held(num_rows: int) -> bool:
    """Whether that many rows stay in memory. A node's ranks each have their own."""
    return num_rows * local_ranks() <= MOST_HELD


def mapped(
    batches: Iterable[Block], types: Mapping[str, DTypeLike], most_rows: int | None = None, scratch: Path | None = None
) -> Block:
    """Those columns of all the batches, read-only. Unless the rows are known to be few, they are temporary files."""
    if most_rows is not None and is_held(most_rows):
        columns, count = {name: np.empty(most_rows, dtype) for name, dtype in types.items()}, 0
        for batch in batches:
            for name, column in columns.items():
                column[count : count + size(batch)] = batch[name]
            count += size(batch)
        columns = take(columns, slice(count))
    else:
        with ExitStack() as held:
            files = {name: held.enter_context(tempfile.TemporaryFile(dir=scratch or spill_folder())) for name in types}
            for batch in batches:
                for name, file in files.items():
                    file.write(np.ascontiguousarray(batch[name], types[name]).view(np.uint8).data)
                    file.flush()
            columns = {
                name: np.asarray(np.memmap(file, types[name], "r")) if file.tell() else np.empty(0, types[name])
                for name, file in files.items()
            }
    for column in columns.values():
        column.flags.writeable = False
    return columns


def joined_lists(
    parts: Iterable[tuple[np.ndarray, Block]], types: Mapping[str, DTypeLike], most_rows: int
) -> tuple[np.ndarray, Block]:
    """The offsets and the `mapped` rows of some lists, from their lengths and rows in parts."""
    lengths = [np.empty(0, np.int64)]

    def noted() -> Iterator[Block]:
        for own, rows in parts:
            lengths.append(own)
            yield rows

    rows = mapped(noted(), types, most_rows)
    return offsets_of(np.concatenate(lengths)), rows


def merged_lists(earlier: Block, earlier_lengths: np.ndarray, later: Block, later_lengths: np.ndarray) -> Block:
    """Each list's rows of both, in time order if they have times. Among those of one time the earlier come first."""
    ends, has_rows = earlier_lengths.cumsum().repeat(later_lengths), earlier_lengths.repeat(later_lengths) > 0
    if "time" in later and (later["time"][has_rows] < earlier["time"][ends[has_rows] - 1]).any():
        rows, lists = joined([earlier, later]), np.arange(len(earlier_lengths))
        return take(rows, order_by(np.append(lists.repeat(earlier_lengths), lists.repeat(later_lengths)), rows["time"]))
    return {name: np.insert(earlier[name], ends, later[name]) for name in later}


def spread(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For every entry of these ranges: which range it is in, and its own place."""
    owners = np.repeat(np.arange(len(starts)), lengths)
    return owners, np.arange(len(owners)) + (starts - (np.cumsum(lengths) - lengths))[owners]


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(lengths, dtype=np.int64))
