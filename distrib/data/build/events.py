"""The table `events`: the log with its ids as numbers, and the filters that work on pairs.

Its columns are user_code, item_code, time, rating and split. Until the dataset is written, a code is the id's place in
the order of ids, as the tables `user_ids` and `item_ids` record.
"""

import numpy as np
import pyarrow as pa

from distrib.data.database import Database
from distrib.data.dataset import SIDES, Side
from distrib.data.limits import MAX_IDS
from distrib.errors import UserError


def encode_ids(database: Database, log: str = "log") -> None:
    for side in SIDES:
        # Integers sort by value and before any text, so no other id can change the order of two of them.
        database.replace(
            f"{side}_ids",
            f"""SELECT id, number, row_number() OVER (ORDER BY number NULLS LAST, id) - 1 AS code FROM (
                SELECT id, CASE WHEN TRY_CAST(id AS BIGINT)::VARCHAR = id THEN id::BIGINT END AS number
                FROM (SELECT DISTINCT {side}_id AS id FROM {log}))""",
        )
        if (count := count_ids(database, side)) > MAX_IDS:
            raise UserError(f"the log has {count:,} {side}s; the limit is {MAX_IDS:,}")
    database.replace(
        "events",
        f"""SELECT users.code::INTEGER AS user_code, items.code::INTEGER AS item_code, time, rating, part AS split
        FROM {log} JOIN user_ids AS users ON user_id = users.id JOIN item_ids AS items ON item_id = items.id""",
    )


def count_ids(database: Database, side: Side) -> int:
    return database.value(f"SELECT count(*) FROM {side}_ids")


def count_events(database: Database) -> int:
    return database.value("SELECT count(*) FROM events")


def build_by_slices(database: Database, name: str, query: str) -> None:
    """Makes the table `name` from `query`, which reads `{events}` and never mixes two users' rows."""
    for place, events in enumerate(database.user_slices("events")):
        database.run(f"{'INSERT INTO sliced' if place else 'CREATE TABLE sliced AS'} {query.format(events=events)}")
    database.run(f"DROP TABLE IF EXISTS {name}; ALTER TABLE sliced RENAME TO {name}")


def keep_core(database: Database, min_count: int) -> int:
    """Drops users and items with too few distinct partners until none is left. Returns the rows dropped."""
    before = count_events(database)
    build_by_slices(database, "pairs", "SELECT DISTINCT user_code, item_code FROM {events}")
    alive = {side: np.ones(count_ids(database, side), bool) for side in SIDES}
    while True:
        counts = {side: np.zeros(len(alive[side]), np.int64) for side in SIDES}
        for batch in database.batches("FROM pairs"):
            kept = alive["user"][batch["user_code"]] & alive["item"][batch["item_code"]]
            for side in SIDES:
                np.add.at(counts[side], batch[f"{side}_code"][kept], 1)
        survivors = {side: counts[side] >= min_count for side in SIDES}
        if all(np.array_equal(survivors[side], alive[side]) for side in SIDES):
            break
        alive = survivors
    if not alive["user"].any():
        raise UserError(f"min_count={min_count} leaves no rows; lower it")
    for side in SIDES:
        database.store(f"core_{side}s", pa.table({f"{side}_code": np.flatnonzero(alive[side]).astype(np.int32)}))
    database.run("DROP TABLE pairs")
    database.replace(
        "events", "FROM events SEMI JOIN core_users USING (user_code) SEMI JOIN core_items USING (item_code)"
    )
    return before - count_events(database)


def latest_rows(rows: str) -> str:
    """A query for each pair's latest row in each split. Of two at one time, the higher rating stands."""
    return f"""SELECT user_code, item_code, last.time AS time, last.rating AS rating, split FROM (
        SELECT user_code, item_code, split, max(struct_pack(time, rating)) AS last FROM {rows} GROUP BY ALL)"""


def keep_latest(database: Database) -> int:
    """Returns the rows dropped."""
    before = count_events(database)
    build_by_slices(database, "events", latest_rows("{events}"))
    return before - count_events(database)


def count_repeated_pairs(database: Database, splits: list[str]) -> dict[str, int]:
    """For each held-out split, its pairs that train, or for a test set train or valid, already has."""
    counts = dict.fromkeys(splits[1:], 0)
    for events in database.user_slices("events") if counts else []:
        for split, count in database.rows(
            f"""SELECT held.split, count(*)
            FROM (SELECT DISTINCT user_code, item_code, split FROM {events} WHERE split > 0) AS held
            SEMI JOIN {events} AS known ON held.user_code = known.user_code AND held.item_code = known.item_code
                AND known.split < least(held.split, 2) GROUP BY ALL"""
        ):
            counts[splits[split]] += count
    return counts
