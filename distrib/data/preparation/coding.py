"""Ids as numbers. Until a dataset is written, a code is the id's place in the order of ids."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrib.data.blocks import Piles, even_edges, spread
from distrib.data.database import Database
from distrib.data.dataset import SIDES, Side
from distrib.data.ids import TEXT, exact_codes
from distrib.data.limits import MAX_ID_BYTES, MAX_IDS
from distrib.data.logs.log import Log
from distrib.errors import UserError

Codes = dict[Side, np.ndarray]
# In place of the first split in which an id has a liked row.
NEVER_LIKED, ABSENT = 126, 127
_IDS_AT_ONCE = 100_000


def draw(seed: int, *columns: np.ndarray) -> np.ndarray:
    """A random int64, not negative, for each row: SplitMix64 over the seed and up to three integer columns."""
    state = np.zeros(1, np.uint64)
    for column in (np.array([seed]), *columns, *[np.zeros(1, np.int64)] * (3 - len(columns))):
        state = state + column.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state ^= state >> shift
            state *= np.uint64(factor)
        state ^= state >> 31
    return (state >> 1).view(np.int64)


def text_of(ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The ids as UTF-8: where each begins, and the bytes."""
    text = ids.cast(pa.large_string())
    _, offsets, characters = text.buffers()
    ends = np.frombuffer(offsets, np.int64, len(text) + 1, text.offset * 8)
    return ends - ends[0], np.frombuffer(characters or b"", np.uint8)[ends[0] : ends[-1]]


def keys_of(ids: pa.Array) -> np.ndarray:
    """A uint32 hash of each id as it is written, the same for 7 and "7"."""
    factors, keys = draw(0, np.arange(MAX_ID_BYTES)), np.empty(len(ids), np.uint32)
    for start in range(0, len(ids), _IDS_AT_ONCE):
        offsets, characters = text_of(ids[start : start + _IDS_AT_ONCE])
        places = spread(np.zeros(len(offsets) - 1, np.int64), np.diff(offsets))[1]
        sums = np.append(0, np.cumsum(factors.take(places, mode="wrap") * characters))
        keys[start : start + _IDS_AT_ONCE] = draw(0, np.diff(sums[offsets])) >> 31
    return keys


@dataclass
class IdsByCode:
    """One side's ids by code, and which of them are plain integers."""

    values: pa.Array
    is_number: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def take(self, codes: np.ndarray) -> pa.Array:
        """As int64 if they all are."""
        return self.values.take(codes).cast(pa.int64() if self.is_number[codes].all() else pa.large_string())


def encode_ids(database: Database) -> dict[Side, IdsByCode]:
    """Also makes the tables `user_ids` and `item_ids`."""
    found = {}
    for side in SIDES:
        # Integers sort by value and before any text, so no other id can change the order of two of them.
        database.replace(
            f"{side}_ids",
            f"""SELECT *, (row_number() OVER (ORDER BY number NULLS LAST, id) - 1) AS code FROM (
                SELECT *, CASE WHEN TRY_CAST(id AS BIGINT)::VARCHAR = id THEN id::BIGINT END AS number
                FROM (SELECT {side}_id AS id, count(*) AS size FROM log GROUP BY ALL))""",
        )
        check_count(side, database.value(f"SELECT count(*) FROM {side}_ids"))
        table = database.table(f"SELECT id, number FROM {side}_ids ORDER BY code")
        is_number = pc.is_valid(table["number"]).to_numpy()
        values = table["number"] if is_number.all() else table["id"].cast(pa.large_string())
        found[side] = IdsByCode(values.combine_chunks(), is_number)
    return found


def check_count(side: Side, count: int) -> None:
    if count > MAX_IDS:
        raise UserError(f"the log has {count:,} {side}s; the limit is {MAX_IDS:,}")


def load_rows(database: Database, log: Log, scratch: Path) -> Piles:
    """The view `log` in codes, with each user's rows in one pile. `liked` starts as whether a row can be."""
    columns = ['users.code::INTEGER AS "user"', "items.code::INTEGER AS item", "part::TINYINT AS split"]
    columns += ["positive AS liked", "hit", "seen"] + ["time"] * log.has_times + ["weight"] * log.has_weights
    columns += ["CASE WHEN positive THEN rating ELSE 'NaN'::FLOAT END AS rating"] * log.has_ratings
    piles = Piles(even_edges(database.table("SELECT size FROM user_ids ORDER BY code")["size"].to_numpy()), scratch)
    for rows in database.batches(
        f"""SELECT {", ".join(columns)}
        FROM log JOIN user_ids AS users ON user_id = users.id JOIN item_ids AS items ON item_id = items.id"""
    ):
        piles.add(rows, rows["user"])
    return piles


def joint_codes(old: pa.Array, own: pa.Array) -> np.ndarray:
    """The place of each of the log's ids among the dataset's, and then its new ones."""
    places = exact_codes(old, own) if old.type == own.type else exact_codes(old.cast(TEXT), own.cast(TEXT))
    places[places < 0] = len(old) + np.arange(np.count_nonzero(places < 0))
    return places


def inverse(codes: np.ndarray, count: int) -> np.ndarray:
    """Where each of `count` codes is among `codes`, or −1."""
    places = np.full(count, -1, np.int32)
    places[codes] = np.arange(len(codes))
    return places


def note_firsts(firsts: dict[Side, np.ndarray], rows: dict[str, np.ndarray]) -> None:
    places = np.where(rows["liked"], rows["split"], np.int8(NEVER_LIKED))
    for side in SIDES:
        np.minimum.at(firsts[side], rows[side], places)
