"""A dataset's catalogue, opened for reading. Everything is indexed by item code.

catalog.json           the id, name and listing columns, and how each other column is encoded
table.parquet          the catalogue's own columns, and `ITEM_CODE`
vocabulary.parquet     each feature's `id`, `field` (its column), `token` and `rarity`
present.npy, listed.npy, features.npy, feature_weights.npy, vectors.npy       see `Catalog`
"""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib import files
from distrib.errors import UserError, first_line

ITEM_CODE = "popshift code"
# As SQL, the columns that a catalogue's table has beside its own while it is built.
ID, LISTED, CODE = '"popshift id"', '"popshift listed"', f'"{ITEM_CODE}"'
# The listing date of an item that has none.
ALWAYS = np.iinfo(np.int64).min
_MOST_MILLISECONDS = 20_000


class Catalog:
    def __init__(self, stored: Callable[[str], files.CheckedFile]) -> None:
        self._stored, schema = stored, stored("catalog.json").checked()
        self.schema: dict[str, Any] = json.loads(schema.read_at(schema.size(), 0))
        # Fixed when the first dataset is built, with room for the features that updates bring.
        self.num_features: int = self.schema["num_features"]
        self.present = self._mapped("present")  # bool [items]
        self.listed = self._mapped("listed") if self.schema["listed"] else None  # int64 [items], in nanoseconds
        # An item's weights have a norm of 1, or are all 0. They descend, and 0 pads.
        self.features = self._mapped("features")  # int32 [items, F]
        self.feature_weights = self._mapped("feature_weights")  # float32 [items, F]
        self.vectors = self._mapped("vectors") if self.schema["vector_size"] else None  # float32 [items, V], or zeros

    def names(self, codes: Sequence[int] | np.ndarray) -> list[str | None]:
        """What people call these items; None where the catalogue does not say."""
        return self._names.take(np.asarray(codes, np.int64)).to_pylist() if self.schema["name"] else [None] * len(codes)

    def column(self, name: str, key: str) -> pa.ChunkedArray:
        """Each item's cell in the column that the option `key` names, in any case. It is null if there is none."""
        found = [own for own in self._columns if own.lower() == name.lower()]
        if not found:
            raise UserError(f"{key}= names {name!r}, and the catalogue's columns are {', '.join(self._columns[:40])}")
        return self._by_code(self._read(found))

    def values(self, sql: str, key: str, sql_type: str) -> pa.ChunkedArray:
        """The option `key`, an expression on the catalogue's columns, for each item. It is null if there is none."""
        # Serving without an expression does not wait for DuckDB's import.
        import duckdb

        from distrib.data.expressions import row_expression

        expression = row_expression(sql, key)
        # Vectors and descriptions are most of the file.
        table = self._read([name for name in self._columns if name.replace('"', '""').lower() in expression.lower()])
        settings: dict[str, Any] = {"enable_external_access": False, "python_enable_replacements": False}
        try:
            with duckdb.connect(config=settings) as connection:
                connection.register("catalog", table)
                connection.execute("SET TimeZone = ?", [self.schema["timezone"]])
                connection.execute(f"SET max_execution_time = {_MOST_MILLISECONDS}")
                query = f"SELECT ({expression})::{sql_type}, {CODE} FROM catalog"
                return self._by_code(connection.sql(query).to_arrow_table())
        except duckdb.Error as error:
            problem = f"{key}={sql[:200]!r} fails on the catalogue, whose columns are {', '.join(self._columns[:40])}"
            raise UserError(f"{problem}: {first_line(error)}") from error

    def where(self, sql: str) -> np.ndarray:
        """Which items meet a condition on the catalogue's columns. An item that it lacks meets none."""
        return self.values(sql, "items_where", "BOOLEAN").fill_null(False).to_numpy()

    @cached_property
    def feature_columns(self) -> np.ndarray:
        """For each feature, the place of its column in `schema["fields"]`, which has its `kind`; −1 if it is unused."""
        vocabulary = pq.ParquetFile(self._stored("vocabulary.parquet").checked()).read(["id", "field"])
        places = {field["columns"][0]: place for place, field in enumerate(self.schema["fields"])}
        columns = np.full(self.num_features, -1, np.int32)
        columns[vocabulary["id"].to_numpy()] = [places[name] for name in vocabulary["field"].to_pylist()]
        return columns

    def path_of(self, name: str) -> Path:
        """For DuckDB, which opens a file itself."""
        self._stored(name).checked()
        return self._stored(name).path

    @cached_property
    def _columns(self) -> list[str]:
        return [name for name in pq.read_schema(self._stored("table.parquet").checked()).names if name != ITEM_CODE]

    @cached_property
    def _names(self) -> pa.ChunkedArray:
        return self._by_code(self._read([self.schema["name"]])).cast(pa.large_string())

    def _read(self, columns: list[str]) -> pa.Table:
        return pq.ParquetFile(self._stored("table.parquet").checked()).read([*columns, ITEM_CODE])

    def _by_code(self, table: pa.Table) -> pa.ChunkedArray:
        rows = np.full(len(self.present), -1)
        rows[table[ITEM_CODE].to_numpy()] = np.arange(len(table))
        return table[0].take(pa.array(rows, mask=rows < 0))

    def _mapped(self, name: str) -> np.ndarray:
        return self._stored(f"{name}.npy").array()
