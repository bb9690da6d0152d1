"""`select=` and `catalog_select=`: a user's query over one file's rows.

A stored run replays its query, and DuckDB can neither count nor interrupt the making of one huge value. So the query
runs in a process of its own, which can open one folder, and whose memory, output and time are limited.
"""

import json
import resource
import subprocess
import sys
from pathlib import Path

import duckdb
import psutil

from distrib import resources
from distrib.data.database import MAX_THREADS, literal, open_database
from distrib.data.logs.cells import typed_rows
from distrib.data.logs.relation import Relation
from distrib.errors import UserError, first_line

# The limits for an empty file, and how they grow with its bytes as Parquet.
SECONDS, BYTES_A_SECOND = 30, 20_000
OUTPUT_BYTES, OUTPUT_GROWTH = 1 << 30, 100


def selected(relation: Relation, folder: Path, key: str, sql: str, if_it_fits: bool = False) -> Relation:
    """The query's rows, of a relation that reads `folder`. With `if_it_fits`, one without its columns is kept."""
    database, size = relation.database, sum(path.stat().st_size for path in folder.iterdir())
    view = f"CREATE VIEW {'log' if key == 'select' else 'catalog'} AS {typed_rows(relation)}"
    task = [str(folder), database.value("SELECT current_setting('TimeZone')"), view, sql, size]
    seconds, command = SECONDS + size // BYTES_A_SECOND, [sys.executable, "-P", "-m", __name__]
    try:
        ended = subprocess.run(command, input=json.dumps(task).encode(), capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as error:
        raise UserError(f"{key}= has not ended after {seconds:,} s on {relation.name}") from error
    if not ended.returncode:
        return relation.over(f"FROM {database.parquet(folder / 'selected')}")
    cause = json.loads(ended.stdout) if ended.stdout else "it ran out of memory or disk space"
    if if_it_fits and cause.startswith("Binder"):
        return relation
    raise UserError(f"{key}= fails on {relation.name}, whose columns are {relation.listed}: {cause}")


def _run(path: str, timezone: str, view: str, sql: str, size: int) -> None:
    with open_database(folder := Path(path), timezone) as database:
        used = getattr(psutil.Process().memory_info(), "data", 0)
        limits = {
            resource.RLIMIT_DATA: used + resources.most_host_bytes(1) // 2,
            resource.RLIMIT_FSIZE: OUTPUT_BYTES + OUTPUT_GROWTH * size,
            # Should the job be killed first.
            resource.RLIMIT_CPU: MAX_THREADS * (SECONDS + size // BYTES_A_SECOND),
        }
        for kind, most in limits.items():
            if not 0 <= (limit := resource.getrlimit(kind))[0] < most:
                resource.setrlimit(kind, (most, limit[1]))
        database.run(
            f"""{view}; SET preserve_insertion_order = true; SET allowed_directories = [{literal(folder)}];
            SET enable_external_access = false; SET lock_configuration = true"""
        )
        # A PIVOT that finds its own columns is a MULTI.
        if [each.type.name for each in database.connection.extract_statements(sql)] not in (["SELECT"], ["MULTI"]):
            raise UserError("it must be one query")
        database.connection.sql(sql).to_parquet(str(folder / "selected"))


if __name__ == "__main__":
    try:
        _run(*json.load(sys.stdin))
    except Exception as error:
        is_denied = isinstance(error, duckdb.PermissionException)
        print(json.dumps("it can read that file alone" if is_denied else first_line(error)))
        sys.exit(1)
