"""Writes a dataset's rows by user, from a part's rows or from its parent's too. `rows_by_user.py` reads them."""

import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np

from distrib.data.blocks import Block, even_edges, merged_lists, offsets_of, spread, take
from distrib.data.dataset import NANOSECONDS, Side, load_array
from distrib.data.preparation.indexes import ArrayFile, count_sorted
from distrib.data.preparation.settle import Contents
from distrib.data.rows_by_user import TYPES, by_user, nanoseconds

_MERGED_AT_ONCE = 1 << 18


class HistoryWriter:
    """Takes the rows of rising ranges of users. `skipped` splits come before those that the rows' numbers count."""

    def __init__(self, folder: Path, contents: Contents, num_users: int, skipped: int, in_seconds: bool) -> None:
        self._folder, self._min_rating, self._skipped = folder, contents.min_rating, skipped
        self._files = _column_files(folder, ["tag", *contents.columns], in_seconds)
        self._counts = np.zeros(num_users, np.int32)

    def add(self, rows: Block) -> None:
        """In time order."""
        rows = by_user(rows, self._min_rating)
        rows["tag"] += 2 * self._skipped
        count_sorted(self._counts, rows["user"])
        for name, file in self._files.items():
            file.append(rows[name] // NANOSECONDS if name == "time" and file.dtype == np.uint32 else rows[name])

    def finish(self) -> None:
        np.save(self._folder / "offsets.npy", offsets_of(self._counts))


def put_before(folder: Path, old: Block, codes: dict[Side, np.ndarray], new_splits: np.ndarray) -> None:
    """Adds a parent's rows to the new ones in `folder`. `codes` and `new_splits` are what the parent's have become."""
    aside = folder.rename(folder.with_name("new_histories"))
    new, old = {path.stem: load_array(path) for path in aside.iterdir()}, dict(old)
    old_offsets, new_offsets = old.pop("offsets"), new.pop("offsets")
    starts, lengths = np.zeros((2, len(new_offsets) - 1), np.int64)
    users = codes["user"][: len(old_offsets) - 1]
    starts[users], lengths[users] = old_offsets[:-1], np.diff(old_offsets)
    tags, offsets = (2 * new_splits[:, None] + [0, 1]).astype(np.uint8).ravel(), offsets_of(lengths)
    in_seconds = "time" in new and new["time"].dtype == old["time"].dtype == np.uint32
    files = _column_files(folder, [*new], in_seconds)
    for first, stop in pairwise([0, *even_edges(lengths, _MERGED_AT_ONCE), len(lengths)]):
        earlier = take(old, _places(starts[first:stop], lengths[first:stop]))
        earlier |= {"item": codes["item"].take(earlier["item"]), "tag": tags.take(earlier["tag"])}
        later = take(new, slice(new_offsets[first], new_offsets[stop]))
        for rows in (earlier, later) if "time" in new and not in_seconds else ():
            rows["time"] = nanoseconds(rows["time"])
        merged = merged_lists(earlier, lengths[first:stop], later, np.diff(new_offsets[first : stop + 1]))
        for name, file in files.items():
            file.append(merged[name])
    np.save(folder / "offsets.npy", offsets + new_offsets)
    shutil.rmtree(aside)


def _column_files(folder: Path, names: list[str], in_seconds: bool) -> dict[str, ArrayFile]:
    folder.mkdir()
    types = TYPES | ({"time": "uint32"} if in_seconds else {})
    return {name: ArrayFile(folder / f"{name}.npy", types[name]) for name in names if name in types}


def _places(starts: np.ndarray, lengths: np.ndarray) -> slice | np.ndarray:
    """Only users who had no like have moved, so most ranges lie in one piece."""
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    if len(starts) and np.array_equal(starts[1:], starts[:-1] + lengths[:-1]):
        return slice(starts[0], starts[-1] + lengths[-1])
    return spread(starts, lengths)[1]
