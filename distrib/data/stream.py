"""Training rows as a pure function of (seed, step): each row once an epoch, in bounded memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib.data.dataset import SHUFFLED_ROW_GROUP
from distrib.data.history import History
from distrib.errors import UserError
from distrib.kernels import randomness


@dataclass(frozen=True)
class Layout:
    """How a global batch is cut into groups. The last group is short if the sizes do not divide."""

    batch_size: int
    group_size: int

    @property
    def num_groups(self) -> int:
        return math.ceil(self.batch_size / self.group_size)

    def share(self, rank: int, num_ranks: int) -> np.ndarray:
        return np.array_split(np.arange(self.num_groups), num_ranks)[rank]

    def group_sizes(self, num_rows: int) -> np.ndarray:
        return np.clip(num_rows - np.arange(self.num_groups) * self.group_size, 0, self.group_size)


@dataclass(frozen=True)
class Rows:
    """One rank's share of a step: G groups of g rows. A short group repeats its rows, with no weight."""

    users: np.ndarray  # [G, g]
    items: np.ndarray  # [G, g]
    times: np.ndarray | None  # [G, g]
    weights: np.ndarray  # [G, g]: 1 / batch size, or 0 for padding
    groups: np.ndarray  # [G]: each group's place in the global batch
    layout: Layout
    epoch: int
    key: int  # from (seed, step)

    def uniform(self, purpose: str, *shape: int) -> np.ndarray:
        """[G, *shape] numbers in [0, 1), fixed by (seed, step, group, purpose)."""
        values = randomness.uniform(randomness.key_of(self.key, purpose), self.groups, math.prod(shape))
        return values.reshape(len(self.groups), *shape)

    def integers(self, purpose: str, high: int, *shape: int) -> np.ndarray:
        values = self.uniform(purpose, *shape)
        values *= high
        return values.astype(np.int64)


class Stream(ABC):
    def __init__(self, num_rows: int, layout: Layout, groups: np.ndarray, seed: int, with_times: bool) -> None:
        self.num_rows = num_rows
        self.layout = layout
        self.steps_per_epoch = math.ceil(num_rows / layout.batch_size)
        self._groups = groups
        self._seed = seed
        self._columns = ["user", "item", "time"] if with_times else ["user", "item"]

    def rows_before(self, step: int) -> int:
        """How many rows all ranks train on in the first `step` steps."""
        epochs, steps = divmod(step, self.steps_per_epoch)
        return epochs * self.num_rows + steps * self.layout.batch_size

    def steps(self, start: int, stop: int) -> Iterator[Rows]:
        """Steps [start, stop), counted from the start of the first epoch."""
        step = start
        while step < stop:
            epoch, position = divmod(step, self.steps_per_epoch)
            end = min(stop, (epoch + 1) * self.steps_per_epoch)
            blocks = self._epoch(epoch, position)
            for current in range(step, end):
                yield self._rows(current, next(blocks)) if len(self._groups) else self.idle(current)
            step = end

    def idle(self, step: int) -> Rows:
        """One group with no weight, so that a rank without work runs the same code and joins every exchange."""
        zeros = np.zeros((1, self.layout.group_size), np.int64)
        return self._make(step, [zeros] * len(self._columns), zeros.astype(np.float32), np.zeros(1, np.int64))

    @abstractmethod
    def _epoch(self, epoch: int, position: int) -> Iterator[np.ndarray]:
        """From that step on, [columns, G, g] for each step; places past a group's rows hold zeros."""

    def _rows(self, step: int, block: np.ndarray) -> Rows:
        sizes = self.layout.group_sizes(self.rows_before(step + 1) - self.rows_before(step))[self._groups, None]
        places = np.arange(self.layout.group_size)
        if sizes[-1] < len(places):
            block = np.take_along_axis(block, (places % np.maximum(sizes, 1))[None], axis=2)
        weights = (places < sizes) * np.float32(1 / self.layout.batch_size)
        return self._make(step, list(np.ascontiguousarray(block)), weights, self._groups)

    def _make(self, step: int, columns: list[np.ndarray], weights: np.ndarray, groups: np.ndarray) -> Rows:
        users, items, *times = columns
        epoch, key = step // self.steps_per_epoch, randomness.key_of(self._seed, "step", step)
        return Rows(users, items, times[0] if times else None, weights, groups, self.layout, epoch, key)


class ShuffledStream(Stream):
    """An epoch permutes the files' row groups and the rows inside them, then cuts one lane for each group."""

    def __init__(self, paths: Sequence[Path], layout: Layout, groups: np.ndarray, seed: int, with_times: bool) -> None:
        self._pieces = [(file, index) for file in map(_Parquet, paths) for index in range(len(file.sizes))]
        self._sizes = np.array([file.sizes[index] for file, index in self._pieces])
        super().__init__(int(self._sizes.sum()), layout, groups, seed, with_times)

    def _epoch(self, epoch: int, position: int) -> Iterator[np.ndarray]:
        layout = self.layout
        key = randomness.key_of(self._seed, "epoch", epoch)
        order = randomness.permutation(key, len(self._pieces), len(self._pieces))
        bounds = np.concatenate([[0], np.cumsum(self._sizes[order])])
        widths = layout.group_sizes(layout.batch_size)
        full_steps, rest = divmod(self.num_rows, layout.batch_size)
        lane_ends = np.cumsum(full_steps * widths + layout.group_sizes(rest))
        lane_starts = np.concatenate([[0], lane_ends[:-1]])
        steps_at_once = max(1, SHUFFLED_ROW_GROUP // layout.group_size)
        loaded: dict[int, np.ndarray] = {}
        for first in range(position, self.steps_per_epoch, steps_at_once):
            count = min(steps_at_once, self.steps_per_epoch - first)
            blocks = np.zeros((count, len(self._columns), len(self._groups), layout.group_size), np.int64)
            unfinished = {}
            for place, lane in enumerate(self._groups):
                start = lane_starts[lane] + first * widths[lane]
                stop = min(start + count * widths[lane], lane_ends[lane])
                rows = np.zeros((len(self._columns), count * widths[lane]), np.int64)
                for piece in range(bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop)):
                    if piece not in loaded:
                        loaded[piece] = self._load(key, order[piece])
                    low, high = max(start, bounds[piece]), min(stop, bounds[piece + 1])
                    rows[:, low - start : high - start] = loaded[piece][:, low - bounds[piece] : high - bounds[piece]]
                    if bounds[piece + 1] > stop:
                        unfinished[piece] = loaded[piece]
                blocks[:, :, place, : widths[lane]] = rows.reshape(len(rows), count, -1).swapaxes(0, 1)
            loaded = unfinished
            yield from blocks

    def _load(self, key: int, piece: int) -> np.ndarray:
        file, index = self._pieces[piece]
        rows = file.read(index, self._columns)
        return rows.take(randomness.permutation(key, piece, rows.shape[1]), axis=1)


class TimeStream(Stream):
    """Step s of an epoch is rows [sB, (s + 1)B) of the history."""

    def __init__(self, history: History, layout: Layout, groups: np.ndarray, seed: int, with_times: bool) -> None:
        super().__init__(history.num_rows, layout, groups, seed, with_times)
        self._file = _Parquet(history.dataset.path / "rows.parquet")
        self._split_codes = [history.dataset.splits.index(split) for split in history.splits]

    def _epoch(self, epoch: int, position: int) -> Iterator[np.ndarray]:
        size = self.layout.batch_size
        to_skip = position * size
        waiting = np.zeros((len(self._columns), 0), np.int64)
        for index in range(len(self._file.sizes)):
            splits, liked = self._file.read(index, ["split", "liked"])
            kept = np.flatnonzero(np.isin(splits, self._split_codes) & (liked > 0))
            kept, to_skip = kept[to_skip:], max(0, to_skip - len(kept))
            if len(kept):
                waiting = np.concatenate([waiting, self._file.read(index, self._columns)[:, kept]], axis=1)
            while waiting.shape[1] >= size:
                yield self._own_groups(waiting[:, :size])
                waiting = waiting[:, size:]
        if waiting.shape[1]:
            yield self._own_groups(waiting)

    def _own_groups(self, rows: np.ndarray) -> np.ndarray:
        block = np.zeros((len(rows), self.layout.num_groups * self.layout.group_size), np.int64)
        block[:, : rows.shape[1]] = rows
        return block.reshape(len(rows), self.layout.num_groups, -1)[:, self._groups]


def open_stream(history: History, order: str, layout: Layout, groups: np.ndarray, seed: int, times: bool) -> Stream:
    if order == "time":
        return TimeStream(history, layout, groups, seed, times)
    paths = [history.dataset.path / "shuffled" / f"{split}.parquet" for split in history.splits]
    return ShuffledStream(paths, layout, groups, seed, times)


class _Parquet:
    """Reads one row group at a time; pyarrow's dataset scanner would read ahead without bound."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = pq.ParquetFile(path, pre_buffer=False, page_checksum_verification=True)
        except pa.ArrowInvalid as error:
            raise UserError(f"{path} is damaged; prepare the dataset again") from error
        metadata = self._file.metadata
        self.sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]

    def read(self, index: int, columns: list[str]) -> np.ndarray:
        try:
            table = self._file.read_row_group(index, columns, use_threads=False)
        except (pa.ArrowInvalid, OSError) as error:
            raise UserError(f"cannot read {self._path}: {error}") from error
        return np.stack([table.column(name).to_numpy() for name in columns], dtype=np.int64)
