"""The DuckDB session in which a dataset is built, and how text gets into its SQL."""

import glob
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from duckdb.func import PythonUDFType
from duckdb.sqltypes import BIGINT

from distrib.errors import UserError

MEMORY_LIMIT = "3GB"
# Each thread holds its own share of a sort, so more of them need more memory.
MAX_THREADS = 8
BATCH_ROWS = 1 << 20
# Hash tables over pairs are built for about this many rows at a time.
SLICE_ROWS = 10_000_000


def literal(text: object) -> str:
    return "NULL" if text is None else "'" + str(text).replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0]


def draw(seed: int, *columns: str) -> str:
    """SQL for a random BIGINT, not negative, that depends on the seed and up to three integer columns alone."""
    return f"draw({', '.join([str(seed), *columns, *['0'] * (3 - len(columns))])})"


def _draw(seed: pa.Array, first: pa.Array, second: pa.Array, third: pa.Array) -> pa.Array:
    """SplitMix64 over each value in turn. DuckDB's own `hash` may change between versions, and its MD5 is slow."""
    state = np.zeros(len(seed), np.uint64)
    for column in (seed, first, second, third):
        state += column.to_numpy().view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return pa.array((state >> 1).view(np.int64))


class Database:
    def __init__(self, connection: duckdb.DuckDBPyConnection, scratch: Path) -> None:
        self.connection = connection
        self.scratch = scratch

    @staticmethod
    def path(path: Path, pattern: str = "") -> str:
        """A path to read, as SQL. DuckDB takes it as a glob, so its own `*`, `?` and `[` are escaped."""
        return literal(glob.escape(str(path)) + pattern)

    def run(self, query: str) -> None:
        self.connection.execute(query)

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.connection.execute(query).fetchall()

    def row(self, query: str) -> tuple[Any, ...]:
        return self.rows(query)[0]

    def value(self, query: str) -> Any:
        return self.row(query)[0]

    def table(self, query: str) -> pa.Table:
        return self.connection.sql(query).to_arrow_table()

    def batches(self, query: str) -> Iterator[dict[str, np.ndarray]]:
        # `execute` would lose the query's ORDER BY here; `sql` keeps it.
        for batch in self.connection.sql(query).to_arrow_reader(BATCH_ROWS):
            yield {name: batch[name].to_numpy(zero_copy_only=False) for name in batch.schema.names}

    def store(self, name: str, table: pa.Table) -> None:
        self.connection.register("incoming", table)
        self.run(f"CREATE OR REPLACE TABLE {name} AS FROM incoming")
        self.connection.unregister("incoming")

    def replace(self, name: str, query: str) -> None:
        self.run(f"CREATE OR REPLACE TABLE {name} AS {query}")

    def user_slices(self, table: str) -> Iterator[str]:
        """Relations that share out `table`, each with all the rows of its users."""
        count = self.value(f"SELECT count(*) FROM {table}") // SLICE_ROWS + 1
        if count == 1:
            yield f"(FROM {table})"
            return
        # Filtering the table once for each slice would take quadratic time.
        folder = self.scratch / "slices"
        self.run(
            f"""COPY (SELECT *, user_code % {count} AS slice FROM {table}) TO {literal(folder)}
            (FORMAT parquet, PARTITION_BY slice)"""
        )
        for part in sorted(folder.iterdir()):
            yield f"(FROM read_parquet({self.path(part, '/*.parquet')}, hive_partitioning = false))"
        shutil.rmtree(folder)


@contextmanager
def open_database(scratch: Path, timezone: str = "UTC") -> Iterator[Database]:
    """An in-memory database that spills into `scratch`."""
    settings: dict[str, Any] = {
        "memory_limit": MEMORY_LIMIT,
        "temp_directory": str(scratch / "spill"),
        "preserve_insertion_order": False,
        "autoinstall_known_extensions": False,
        "python_enable_replacements": False,
    }
    with duckdb.connect(config=settings) as connection:
        connection.create_function("draw", _draw, [BIGINT] * 4, BIGINT, type=PythonUDFType.ARROW)
        database = Database(connection, scratch)
        threads = min(MAX_THREADS, database.value("SELECT current_setting('threads')"))
        database.run(f"SET threads = {threads}; SET enable_progress_bar = false")
        try:
            database.run(f"SET TimeZone = {literal(timezone)}")
        except duckdb.Error as error:
            raise UserError(f"timezone={timezone} is not a zone name such as Europe/Paris") from error
        try:
            yield database
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise UserError(f"out of memory or disk space under {scratch.parent}: {first_line(error)}") from error
