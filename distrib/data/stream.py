"""Training rows as a pure function of (seed, step): each row once an epoch, in bounded memory."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distrib.data.blocks import Block, joined, offsets_of, size, take
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.data.parts import SHUFFLED_ROW_GROUP, ParquetFile
from distrib.data.rows import Layout, Rows
from distrib.kernels import randomness
from distrib.kernels.cpu import shuffle
from distrib.resources import on_cores

# Files of up to this many rows are decoded once, rather than in every epoch.
_MOST_ROWS_HELD = 4_000_000
_TYPES = {"user": np.int64, "item": np.int64, "time": np.int64, "weight": np.float32, "key": np.int64}


@dataclass(frozen=True)
class Chunk:
    """One rank's share of S steps of one epoch. A short group repeats its rows, with no weight."""

    users: np.ndarray  # [S, G, g]
    items: np.ndarray  # [S, G, g]
    times: np.ndarray | None  # [S, G, g]
    weights: np.ndarray  # [S, G, g]: the row's weight / batch size, or 0 for padding
    row_keys: np.ndarray | None  # [S, G, g]: from (seed, epoch, user's id, item's id); None on format 1
    epoch: int
    keys: list[int]  # [S]: from (seed, step)


class Stream(ABC):
    """A rank without groups gets one with no weight, so that it runs the same code and joins every exchange."""

    _has_lanes = False  # whether a group's rows can be read without the others'

    def __init__(self, num_rows: int, layout: Layout, groups: np.ndarray, seed: int, with_times: bool) -> None:
        self.num_rows = num_rows
        self.layout = layout
        self.groups = groups if len(groups) else np.zeros(1, np.int64)
        self.steps_per_epoch = math.ceil(num_rows / layout.batch_size)
        self._is_idle = not len(groups)
        self._seed = seed
        self._with_times = with_times
        self._with_keys = False
        self._steps_at_once = max(1, SHUFFLED_ROW_GROUP // layout.group_size)

    def rows_before(self, step: int) -> int:
        """How many rows all ranks train on in the first `step` steps."""
        epochs, steps = divmod(step, self.steps_per_epoch)
        return epochs * self.num_rows + steps * self.layout.batch_size

    def chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        """Steps [start, stop), counted from the start of the first epoch."""
        step = start
        while step < stop:
            epoch, position = divmod(step, self.steps_per_epoch)
            end = min(self.steps_per_epoch, position + stop - step)
            counts = [min(self._steps_at_once, end - first) for first in range(position, end, self._steps_at_once)]
            blocks = self._epoch(epoch, position, counts)
            for count in counts:
                yield self._idle(step, count) if self._is_idle else self._padded(step, next(blocks))
                step += count

    def chunks_in_parts(self, start: int, stop: int, count: int) -> Iterator[list[Chunk]]:
        """The same chunks, each in up to `count` parts of successive groups, which threads read side by side."""
        sources = []
        for groups in np.array_split(self.groups, min(count, len(self.groups)) if count and self._has_lanes else 1):
            (part := copy.copy(self)).groups = groups
            sources.append(part.chunks(start, stop))
        while parts := [*filter(None, on_cores(lambda source: next(source, None), sources))]:
            yield parts

    def steps(self, start: int, stop: int) -> Iterator[Rows]:
        for chunk in self.chunks(start, stop):
            for place in range(len(chunk.keys)):
                yield self._rows(chunk, place, self.groups)

    def idle(self, step: int) -> Rows:
        return self._rows(self._idle(step, 1), 0, np.zeros(1, np.int64))

    @abstractmethod
    def _epoch(self, epoch: int, position: int, counts: list[int]) -> Iterator[Block]:
        """From that step on, columns [S, G, g] for each S in `counts`; places past a group's rows hold zeros."""

    def _rows(self, chunk: Chunk, place: int, groups: np.ndarray) -> Rows:
        times = None if chunk.times is None else chunk.times[place]
        columns = chunk.users[place], chunk.items[place], times, chunk.weights[place]
        row_keys = None if chunk.row_keys is None else chunk.row_keys[place]
        return Rows.of(*columns, groups, self.layout, chunk.epoch, chunk.keys[place], row_keys)

    def _idle(self, step: int, count: int) -> Chunk:
        names = ["user", "item", "weight", *["time"] * self._with_times, *["key"] * self._with_keys]
        return self._chunk(step, {name: np.zeros((count, 1, self.layout.group_size), _TYPES[name]) for name in names})

    def _padded(self, step: int, block: Block) -> Chunk:
        layout, count = self.layout, size(block)
        share, places = np.float32(1 / layout.batch_size), np.arange(layout.group_size)
        weights = block.pop("weight") * share if "weight" in block else np.full(block["user"].shape, share)
        sizes = np.tile(layout.group_sizes(layout.batch_size)[self.groups], (count, 1))
        sizes[-1] = layout.group_sizes(self.rows_before(step + count) - self.rows_before(step + count - 1))[self.groups]
        short = np.nonzero(sizes < layout.group_size)
        if len(sizes := sizes[short][:, None]):
            weights[short] *= places < sizes
            for column in block.values():
                column[short] = np.take_along_axis(column[short], places % np.maximum(sizes, 1), axis=1)
        return self._chunk(step, block | {"weight": weights})

    def _chunk(self, step: int, block: Block) -> Chunk:
        # Counting steps from each epoch's start keeps later epochs' draws when the log grows by a step.
        epoch, position = divmod(step, self.steps_per_epoch)
        seed, first = (self._epoch_key(epoch), position) if self._with_keys else (self._seed, step)
        keys = [randomness.key_of(seed, "step", each) for each in range(first, first + size(block))]
        columns = block["user"], block["item"], block.get("time"), block["weight"], block.get("key")
        return Chunk(*columns, self._epoch_of(step), keys)

    def _epoch_of(self, step: int) -> int:
        return step // self.steps_per_epoch

    def _epoch_key(self, epoch: int) -> int:
        return randomness.key_of(self._seed, "epoch", epoch)


class PairKeys:
    """A pair's two id hashes in one number."""

    def __init__(self, users: np.ndarray, items: np.ndarray) -> None:
        self._users, self._items = users, items

    @classmethod
    def of(cls, dataset: Dataset) -> "PairKeys | None":
        users, items = dataset.keys("user"), dataset.keys("item")
        return None if users is None or items is None else cls(users, items)

    def __call__(self, rows: Block) -> np.ndarray:
        return self._users.take(rows["user"]).astype(np.uint64) << 32 | self._items.take(rows["item"])


class Pieces:
    """The row groups of shuffled files. Each is a random sample of its file, chosen by a hash of the row."""

    def __init__(self, paths: Sequence[Path], with_times: bool, pair_keys: PairKeys | None = None) -> None:
        self._pieces = [(file, group) for file in map(ParquetFile, paths) for group in range(len(file.sizes))]
        self.sizes = np.array([file.sizes[group] for file, group in self._pieces], np.int64)
        self.num_rows = int(self.sizes.sum())
        self.with_times, self.pair_keys = with_times, pair_keys
        self._held: dict[int, Block] = {}

    @classmethod
    def of(cls, dataset: Dataset, splits: Sequence[str], with_times: bool) -> "Pieces":
        return cls(dataset.shuffled_files(splits), with_times, PairKeys.of(dataset))

    def load(self, key: int, piece: int) -> Block:
        """In a random order that `key` fixes."""
        rows = dict(self._held.get(piece) or self._read(piece))
        if not self.pair_keys:
            return take(rows, randomness.permutation(key, piece, size(rows)))
        rows["key"] = shuffle.row_keys(key, rows.pop("pair"))
        return take(rows, shuffle.order_of(rows["key"]))

    def _read(self, piece: int) -> Block:
        file, group = self._pieces[piece]
        rows = file.read(group, [name for name in file.names if self.with_times or name != "time"])
        if self.pair_keys:
            rows["pair"] = self.pair_keys(rows)
        if self.num_rows <= _MOST_ROWS_HELD:
            self._held[piece] = rows
        return rows


class ShuffledStream(Stream):
    """An epoch permutes the pieces and the rows inside them, then cuts one lane for each group."""

    _has_lanes = True

    def __init__(
        self, pieces: Pieces, layout: Layout, groups: np.ndarray, seed: int, sizes: np.ndarray | None = None
    ) -> None:
        self._pieces, self._sizes = pieces, pieces.sizes if sizes is None else sizes
        super().__init__(int(self._sizes.sum()), layout, groups, seed, pieces.with_times)
        self._with_keys = pieces.pair_keys is not None

    def _epoch(self, epoch: int, position: int, counts: list[int]) -> Iterator[Block]:
        layout, key = self.layout, self._epoch_key(epoch)
        order = randomness.permutation(key, len(self._sizes), len(self._sizes))
        bounds = offsets_of(self._sizes[order])
        widths = layout.group_sizes(layout.batch_size)
        full_steps, rest = divmod(self.num_rows, layout.batch_size)
        lanes = offsets_of(full_steps * widths + layout.group_sizes(rest))
        loaded = {0: self._load(key, order[0])}
        names = list(loaded[0])
        for count in counts:
            block = {name: np.zeros((count, len(self.groups), layout.group_size), _TYPES[name]) for name in names}
            unfinished = {}
            for place, lane in enumerate(self.groups):
                width = widths[lane]
                start = lanes[lane] + position * width
                stop = min(start + count * width, lanes[lane + 1])
                parts = []
                for piece in range(bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop)):
                    if piece not in loaded:
                        loaded[piece] = self._load(key, order[piece])
                    parts.append(take(loaded[piece], slice(max(start - bounds[piece], 0), stop - bounds[piece])))
                    if bounds[piece + 1] > stop:
                        unfinished[piece] = loaded[piece]
                for name, column in joined(parts).items() if parts else ():
                    _fill(block[name][:, place, :width], column)
            loaded, position = unfinished, position + count
            yield block

    def _load(self, key: int, piece: int) -> Block:
        return self._pieces.load(key, piece)


class TimeStream(Stream):
    """Step s of an epoch is rows [sB, (s + 1)B) of the history."""

    def __init__(self, history: History, layout: Layout, groups: np.ndarray, seed: int, with_times: bool) -> None:
        super().__init__(history.num_rows, layout, groups, seed, with_times)
        self._history, self._pair_keys = history, PairKeys.of(history.dataset)
        self._with_keys = self._pair_keys is not None

    def _epoch(self, epoch: int, position: int, counts: list[int]) -> Iterator[Block]:
        layout, batches = self.layout, self._batches(epoch, position * self.layout.batch_size)
        waiting: list[Block] = []
        for count in counts:
            wanted = count * layout.batch_size
            while sum(map(size, waiting)) < wanted and (batch := next(batches, None)):
                waiting.append(batch)
            rows, block = joined(waiting), {}
            for name, column in rows.items():
                whole = np.zeros((count, layout.num_groups * layout.group_size), _TYPES[name])
                _fill(whole[:, : layout.batch_size], column[:wanted])
                block[name] = whole.reshape(count, layout.num_groups, -1).take(self.groups, axis=1)
            waiting = [take(rows, slice(wanted, None))]
            yield block

    def _batches(self, epoch: int, to_skip: int) -> Iterator[Block]:
        for rows in self._history.liked_rows(self._with_times):
            if to_skip < size(rows):
                if self._pair_keys:
                    rows["key"] = shuffle.row_keys(self._epoch_key(epoch), self._pair_keys(rows))
                yield take(rows, slice(to_skip, None))
            to_skip = max(0, to_skip - size(rows))


def open_stream(history: History, order: str, layout: Layout, groups: np.ndarray, seed: int, times: bool) -> Stream:
    if order == "time":
        return TimeStream(history, layout, groups, seed, times)
    return ShuffledStream(Pieces.of(history.dataset, history.splits, times), layout, groups, seed)


def _fill(target: np.ndarray, values: np.ndarray) -> None:
    """Lays `values` into the first rows of a matrix."""
    full, rest = divmod(len(values), target.shape[1])
    target[:full] = values[: len(values) - rest].reshape(full, target.shape[1])
    if rest:
        target[full, :rest] = values[-rest:]
