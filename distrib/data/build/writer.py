"""Writes `events` as a dataset's files. `dataset.py` describes the format."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib import console
from distrib.data.build.events import count_repeated_pairs
from distrib.data.database import Database, draw
from distrib.data.dataset import FORMAT, SIDES, Side
from distrib.data.parts import SHUFFLED_ROW_GROUP

Batch = dict[str, np.ndarray]
TYPES = {"user": "int32", "item": "int32", "split": "int8", "liked": "bool", "time": "int64", "rating": "float32"}


@dataclass
class Contents:
    """What `events` holds. `kept_codes` has, for each side, a table of ids that must keep their `code`."""

    rule: str
    splits: list[str]
    has_times: bool
    has_ratings: bool
    min_rating: float | None
    repeats: bool
    seed: int
    kept_codes: dict[Side, str] = field(default_factory=dict)

    @property
    def liked(self) -> str:
        return "true" if self.min_rating is None else f"(rating >= '{self.min_rating!r}'::DOUBLE::FLOAT)"

    @property
    def time_column(self) -> list[str]:
        return ["time"] if self.has_times else []

    @property
    def rating_column(self) -> list[str]:
        return ["rating"] if self.has_ratings else []


def write_dataset(database: Database, folder: Path, contents: Contents) -> dict[str, Any]:
    """Writes all but the manifest, and returns the manifest's entries that follow from the rows."""
    digest = hashlib.sha256(repr((contents.rule, contents.splits, contents.repeats)).encode())
    splits, sizes = contents.splits, {}
    with console.progress("Writing", 2 + 2 * len(splits), "part") as bar:
        repeated = count_repeated_pairs(database, splits)
        for side in SIDES:
            ids = _assign_codes(database, side, contents)
            pq.write_table(pa.table({"id": ids}), folder / f"{side}s.parquet")
            sizes[side] = len(ids)
            digest.update(_digest_ids(ids))
        database.replace(
            "events",
            f"""SELECT users.final AS user_code, items.final AS item_code, time, rating, split,
                {contents.liked} AS liked
            FROM events JOIN user_codes AS users ON user_code = users.code
                JOIN item_codes AS items ON item_code = items.code""",
        )
        bar.update()
        digest.update(_write_rows(database, folder / "rows.parquet", contents))
        bar.update()
        (folder / "shuffled").mkdir()
        by_split, item_counts = {}, {}
        for place, name in enumerate(splits):
            rows = f"(FROM events WHERE split = {place})"
            write_shuffled(database, rows, folder / "shuffled" / f"{name}.parquet", contents)
            bar.update()
            by_split[name], item_counts[name] = _write_index(database, rows, folder / "index" / name, sizes, contents)
            bar.update()
    tally = database.rows(
        "SELECT count(*), min(time), max(time), max(rating) FROM events GROUP BY split ORDER BY split"
    )
    warm = {side: int(np.count_nonzero(by_split["train"][side][1])) for side in SIDES}
    return {
        "popshift": "dataset",
        "format": FORMAT,
        "fingerprint": digest.hexdigest(),
        "split": contents.rule,
        "users": sizes["user"],
        "items": sizes["item"],
        "rows": {name: row[0] for name, row in zip(splits, tally, strict=True)},
        "has_times": contents.has_times,
        "has_ratings": contents.has_ratings,
        "top_rating": max(row[3] for row in tally) if contents.has_ratings else None,
        "min_rating": contents.min_rating,
        "repeats": contents.repeats,
        "time_spans": {name: list(row[1:3]) for name, row in zip(splits, tally, strict=True) if contents.has_times},
        "splits": {
            name: {
                "liked_rows": int(item_counts[name].sum()),
                **{f"{side}s": int(by_split[name][side][0].sum()) for side in SIDES},
                **{f"cold_{side}s": int(by_split[name][side][0][warm[side] :].sum()) for side in SIDES},
            }
            for name in splits
        },
        "repeated_pairs": repeated,
        "kl_from_train": {name: popularity_shift(item_counts["train"], item_counts[name]) for name in splits[1:]},
    }


def popularity_shift(train_counts: np.ndarray, other_counts: np.ndarray) -> float:
    """KL(train ‖ other) over item counts, with one added to each."""
    train, other = ((counts + 1) / (counts + 1).sum() for counts in (train_counts, other_counts))
    return float(np.sum(train * np.log(train / other)))


def write_shuffled(database: Database, rows: str, path: Path, contents: Contents) -> None:
    names = ["user", "item", *contents.time_column]
    keys = ["user_code", "item_code", *contents.time_column]
    query = f"SELECT {_select(names)} FROM {rows} WHERE liked ORDER BY {draw(contents.seed, *keys)}"
    _write_parquet(path, names, database.batches(query), SHUFFLED_ROW_GROUP)


def _select(names: list[str]) -> str:
    return ", ".join(f'{name}_code AS "{name}"' if name in SIDES else name for name in names)


def _assign_codes(database: Database, side: Side, contents: Contents) -> pa.Array:
    """Makes the table of final codes for the ids that still have a row, and returns those ids in order."""
    kept = contents.kept_codes.get(side, "(SELECT '' AS id, 0 AS code WHERE false)")
    firsts = f"SELECT {side}_code AS code, min(split) FILTER ({contents.liked}) AS first FROM events GROUP BY ALL"
    database.replace(
        f"{side}_codes",
        f"""SELECT ids.code, id, number,
            (row_number() OVER (ORDER BY kept.code NULLS LAST, first NULLS LAST, ids.code) - 1)::INTEGER AS final
        FROM ({firsts}) JOIN {side}_ids AS ids USING (code) LEFT JOIN {kept} AS kept USING (id)""",
    )
    all_numbers = database.value(f"SELECT count(number) = count(*) FROM {side}_codes")
    ids = database.table(f"SELECT {'number' if all_numbers else 'id'} FROM {side}_codes ORDER BY final").column(0)
    return (ids if all_numbers else ids.cast(pa.large_string())).combine_chunks()


def _digest_ids(ids: pa.Array) -> bytes:
    text = ids.cast(pa.large_string())
    _, offsets, characters = text.buffers()
    ends = np.frombuffer(offsets, np.int64, len(text) + 1)
    return hashlib.sha256(ends.data).digest() + hashlib.sha256(characters[: ends[-1]]).digest()


def _write_rows(database: Database, path: Path, contents: Contents) -> bytes:
    """Returns a digest of the rows. Each column has its own, so that batch sizes leave no trace."""
    names = ["user", "item", "split", "liked", *contents.time_column, *contents.rating_column]
    order = ", ".join([*contents.time_column, "user_code", "item_code", "split", *contents.rating_column])
    digests = {name: hashlib.sha256(name.encode()) for name in names}

    def digested() -> Iterator[Batch]:
        for batch in database.batches(f"SELECT {_select(names)} FROM events ORDER BY {order}"):
            for name in names:
                digests[name].update(batch[name].data)
            yield batch

    _write_parquet(path, names, digested(), 16 * SHUFFLED_ROW_GROUP)
    return b"".join(digest.digest() for digest in digests.values())


def _write_parquet(path: Path, names: list[str], batches: Iterable[Batch], group_rows: int) -> None:
    """Every row group but the last has exactly `group_rows` rows."""
    schema = pa.schema([(name, pa.from_numpy_dtype(np.dtype(TYPES[name]))) for name in names])
    pending = schema.empty_table()
    with pq.ParquetWriter(path, schema, use_dictionary=False, write_page_checksum=True) as writer:
        for batch in batches:
            pending = pa.concat_tables([pending, pa.table(batch, schema=schema)])
            if whole := len(pending) // group_rows * group_rows:
                writer.write_table(pending[:whole], group_rows)
                pending = pending[whole:]
        if len(pending):
            writer.write_table(pending, group_rows)


class _ArrayFile:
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


def _write_index(
    database: Database, rows: str, folder: Path, sizes: Mapping[Side, int], contents: Contents
) -> tuple[dict[Side, tuple[np.ndarray, np.ndarray]], np.ndarray]:
    """Returns, for each side, which ids have a row and which a liked row; and the items' liked counts."""
    folder.mkdir(parents=True)
    stored = {"items": "item", "liked": "liked"} | ({"ratings": "rating"} if contents.has_ratings else {})
    arrays = {column: _ArrayFile(folder / f"{name}.npy", TYPES[column]) for name, column in stored.items()}
    pair_counts = np.zeros(sizes["user"], np.int64)
    liked_counts = {side: np.zeros(sizes[side], np.int64) for side in SIDES}
    has_item = np.zeros(sizes["item"], bool)
    order = "user_code, item_code" + (", time, rating" if contents.repeats or contents.kept_codes else "")
    query = f"SELECT {_select(['user', *stored.values()])} FROM {rows} ORDER BY {order}"
    for batch, is_latest in _with_pair_ends(database.batches(query)):
        for side in SIDES:
            np.add.at(liked_counts[side], batch[side][batch["liked"]], 1)
        np.add.at(pair_counts, batch["user"][is_latest], 1)
        has_item[batch["item"]] = True
        for column, array in arrays.items():
            array.append(batch[column][is_latest])
    np.save(folder / "user_offsets.npy", np.append(0, pair_counts.cumsum()))
    np.save(folder / "user_counts.npy", liked_counts["user"])
    np.save(folder / "item_offsets.npy", np.append(0, liked_counts["item"].cumsum()))
    if contents.has_times:
        times = _ArrayFile(folder / "times.npy", "int64")
        for batch in database.batches(f"SELECT time FROM {rows} WHERE liked ORDER BY item_code, time"):
            times.append(batch["time"])
    present: dict[Side, np.ndarray] = {"user": pair_counts > 0, "item": has_item}
    return {side: (present[side], liked_counts[side] > 0) for side in SIDES}, liked_counts["item"]


def _with_pair_ends(batches: Iterator[Batch]) -> Iterator[tuple[Batch, np.ndarray]]:
    """Marks the last row of each pair in batches that are sorted by pair."""

    def keys(batch: Batch) -> np.ndarray:
        return batch["user"].astype(np.int64) << 32 | batch["item"]

    batch = next(batches, None)
    while batch is not None:
        following = next(batches, None)
        steps = np.diff(keys(batch), append=keys(following)[0] if following else np.iinfo(np.int64).max)
        assert (steps >= 0).all(), "the index is not sorted"
        yield batch, steps > 0
        batch = following
