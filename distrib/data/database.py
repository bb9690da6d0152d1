"""The DuckDB session in which a log is read, and how text gets into its SQL."""

import glob
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from distrib import resources
from distrib.errors import UserError, first_line
from distrib.shortage import naming_shortages

# The rest is for the ids, and for what DuckDB does not count.
SHARE_OF_MEMORY = 3 / 8
# Each thread holds its own share of a sort, so more of them need more memory.
MAX_THREADS = 8
BATCH_ROWS = 1 << 20


def literal(text: object) -> str:
    return "NULL" if text is None else "'" + str(text).replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Database:
    def __init__(self, connection: duckdb.DuckDBPyConnection, scratch: Path) -> None:
        self.connection = connection
        self.scratch = scratch

    @staticmethod
    def path(path: Path, pattern: str = "") -> str:
        """A path to read, as SQL. DuckDB takes it as a glob, so its own `*`, `?` and `[` are escaped."""
        return literal(glob.escape(str(path)) + pattern)

    def parquet(self, path: Path, pattern: str = "", by_name: bool = False) -> str:
        """Parquet files as a table, with no column for a folder above them that is named like a partition."""
        return f"read_parquet({self.path(path, pattern)}, hive_partitioning = false, union_by_name = {by_name})"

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


@contextmanager
def open_database(scratch: Path, timezone: str = "UTC") -> Iterator[Database]:
    """An in-memory database within the job's memory and cores. It spills into TMPDIR if on a disk, or `scratch`."""
    scratch.mkdir(exist_ok=True)
    settings: dict[str, Any] = {
        "memory_limit": f"{int(resources.most_host_bytes(1) * SHARE_OF_MEMORY)}B",
        "threads": min(MAX_THREADS, resources.cores_per_rank(1)),
        "preserve_insertion_order": False,
        "autoinstall_known_extensions": False,
        "python_enable_replacements": False,
    }
    with (
        naming_shortages(),
        tempfile.TemporaryDirectory(
            prefix=".popshift-", dir=resources.spill_folder(scratch) if os.environ.get("TMPDIR") else scratch
        ) as spill,
        duckdb.connect(config=settings | {"temp_directory": spill}) as connection,
    ):
        database = Database(connection, scratch)
        database.run("SET enable_progress_bar = false")
        try:
            database.run(f"SET TimeZone = {literal(timezone)}")
        except duckdb.Error as error:
            raise UserError(f"timezone={timezone} is not a zone name such as Europe/Paris") from error
        try:
            yield database
        except duckdb.IOException as error:
            raise UserError(f"cannot use a temporary file: {first_line(error)}") from error
        except RuntimeError as error:
            # This is how DuckDB passes on a Ctrl-C.
            if "interrupted" in str(error).lower():
                raise KeyboardInterrupt from None
            raise


@contextmanager
def scratch_database(timezone: str = "UTC") -> Iterator[Database]:
    """One in a temporary folder, for a small file whose rows keep their order."""
    with (
        tempfile.TemporaryDirectory(prefix="popshift-", dir=resources.spill_folder()) as scratch,
        open_database(Path(scratch), timezone) as database,
    ):
        database.run("SET preserve_insertion_order = true")
        yield database
