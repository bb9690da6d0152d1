"""A dataset that continues another with more log, for `popshift update`."""

import os

import numpy as np
import pyarrow as pa

from distrib.console import logger
from distrib import console, files
from distrib.data.build import events
from distrib.data.database import Database, open_database
from distrib.data.dataset import SIDES, Dataset, Side
from distrib.data.logs.log import LogReader
from distrib.data.build.prepare import dataset_target
from distrib.data.build.prepare import log_entries
from distrib.data.prepare_options import Columns, SplitOptions
from distrib.data.logs.sources import find_sources
from distrib.data.build.writer import Contents
from distrib.data.build.writer import write_dataset
from distrib.data.build.writer import write_shuffled
from distrib.errors import UserError

CARRIED_OPTIONS = ("seed", "where", "repeats", "timezone", "time_format", "format", "encoding")
# Until the rows are merged, `split` tells the old dataset's from the new log's.
OLD, NEW = 0, 1
SAME_PAIR = "new.user_code = old.user_code AND new.item_code = old.item_code"


def extend(dataset: Dataset, warm_users: int, warm_items: int, input: str, out: str | os.PathLike[str]) -> Dataset:
    """All of `dataset`'s rows and the log's, unsplit. The first `warm_users` and `warm_items` codes keep their ids.

    `shuffled/new.parquet` holds the liked rows that the log added, and the manifest's `update` counts them.
    """
    options, sources = _carried_options(dataset), find_sources(input)
    target = dataset_target(os.fspath(out), sources)
    warm: dict[Side, int] = {"user": warm_users, "item": warm_items}
    contents = Contents(
        rule="none",
        splits=["train"],
        has_times=dataset.has_times,
        has_ratings=dataset.has_ratings,
        min_rating=dataset.manifest["min_rating"],
        repeats=dataset.repeats,
        seed=options.seed,
        kept_codes={side: f"(FROM old_{side}s WHERE code < {warm[side]})" for side in SIDES},
    )
    with (
        files.staged_folder(target, "dataset", overwrite=False) as folder,
        open_database(folder.parent, options.timezone) as database,
    ):
        reader = LogReader(database, input, options)
        reader.add_files([sources])
        log = reader.finish()
        for note in log.notes:
            logger.info(f"Note: {note}")
        for role in dataset.manifest["columns"].keys() - log.columns.keys():
            raise UserError(f"{input} has no {role} column, and the log that it continues has one")
        _load_both(database, dataset)
        log.rows_read += sum(dataset.manifest["rows"].values())
        log.dropped["seen_before"] = seen = _drop_seen(database, dataset)
        if not dataset.repeats:
            log.dropped["duplicate"] = _keep_latest(database, contents)
        database.replace("added", f"FROM events WHERE split = {NEW}")
        database.replace("events", "SELECT * REPLACE (0::TINYINT AS split) FROM events")
        manifest = write_dataset(database, folder, contents) | log_entries(log, options)
        added = f"""(SELECT users.final AS user_code, items.final AS item_code, time, {contents.liked} AS liked
            FROM added JOIN user_codes AS users ON user_code = users.code
                JOIN item_codes AS items ON item_code = items.code)"""
        write_shuffled(database, added, folder / "shuffled" / "new.parquet", contents)
        new_rows, new_liked_rows = database.row(f"SELECT count(*), count(*) FILTER (liked) FROM {added}")
        manifest["update"] = {
            "parent": dataset.fingerprint,
            "new_rows": new_rows,
            "new_liked_rows": new_liked_rows,
            "seen_rows": seen,
            "new_users": manifest["users"] - dataset.num_users,
            "new_items": manifest["items"] - dataset.num_items,
        }
        assert manifest["rows_read"] == manifest["rows"]["train"] + sum(manifest["dropped"].values())
        files.write_json(folder / "manifest.json", manifest)
    return Dataset(target)


def _carried_options(dataset: Dataset) -> SplitOptions:
    """How the old log was read, with what it settled and one day of log could not, such as the day-month order."""
    recorded = dataset.manifest["options"] | dataset.manifest["settled"]
    absent = {role: "none" for role in ("time", "rating") if role not in dataset.manifest["columns"]}
    return SplitOptions(
        split="none",
        columns=Columns(**recorded["columns"] | absent),
        min_rating=dataset.manifest["min_rating"],
        **{key: recorded[key] for key in CARRIED_OPTIONS},
    )


def _load_both(database: Database, dataset: Dataset) -> None:
    for side in SIDES:
        ids = dataset.ids(side).cast(pa.large_string())
        database.store(f"old_{side}s", pa.table({"id": ids, "code": np.arange(len(ids))}))
    # Without times, all that is known is that the new log is later.
    old_time, new_time = ("time", "time") if dataset.has_times else ("0::BIGINT", "1::BIGINT")
    database.run(
        f"""CREATE VIEW both_logs AS
        SELECT users.id AS user_id, items.id AS item_id, {old_time} AS time,
            {"rating" if dataset.has_ratings else "0::FLOAT"} AS rating, {OLD}::TINYINT AS part
        FROM read_parquet({database.path(dataset.path / "rows.parquet")}, hive_partitioning = false) AS old
            JOIN old_users AS users ON old.user = users.code JOIN old_items AS items ON old.item = items.code
        UNION ALL SELECT user_id, item_id, {new_time}, rating, {NEW}::TINYINT FROM log"""
    )
    events.encode_ids(database, "both_logs")


def _drop_seen(database: Database, dataset: Dataset) -> int:
    """Drops the log's rows that the dataset has, or has a later word on. Returns how many."""
    if dataset.repeats:
        covered = "new.time = old.time AND new.rating = old.rating"
    elif dataset.has_times:
        covered = "(new.time < old.time OR (new.time = old.time AND new.rating <= old.rating))"
    else:
        covered = "new.rating = old.rating"
    before = events.count_events(database)
    events.build_by_slices(
        database,
        "events",
        f"""SELECT * FROM {{events}} WHERE split = {OLD} UNION ALL
        SELECT new.* FROM (FROM {{events}} WHERE split = {NEW}) AS new
            ANTI JOIN (FROM {{events}} WHERE split = {OLD}) AS old ON {SAME_PAIR} AND {covered}""",
    )
    return before - events.count_events(database)


def _keep_latest(database: Database, contents: Contents) -> int:
    """Keeps each pair's latest row. Returns the rows dropped.

    A kept code must stay learnable, so where a dislike would replace its last like, one like stays as history.
    """
    before = events.count_events(database)
    order = "ORDER BY time DESC, rating DESC, user_code, item_code"
    events.build_by_slices(
        database,
        "events",
        f"SELECT *, row_number() OVER (PARTITION BY user_code, item_code {order}) = 1 AS kept FROM {{events}}",
    )
    rescued = " UNION ".join(
        f"""(FROM events SEMI JOIN (
                SELECT {side}_code FROM events WHERE {contents.liked} GROUP BY ALL HAVING NOT bool_or(kept)
            ) USING ({side}_code) SEMI JOIN (
                SELECT ids.code AS {side}_code FROM {side}_ids AS ids JOIN {contents.kept_codes[side]} USING (id)
            ) USING ({side}_code)
            WHERE {contents.liked} QUALIFY row_number() OVER (PARTITION BY {side}_code {order}) = 1)"""
        for side in SIDES
    )
    database.replace("events", f"SELECT * EXCLUDE (kept) FROM (FROM events WHERE kept UNION ALL ({rescued}))")
    return before - events.count_events(database)
