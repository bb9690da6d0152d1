"""A dataset's catalogue, opened for reading. Everything is indexed by item code.

catalog.json           the id, name and listing columns, and how each other column is encoded
table.parquet          the catalogue's own columns, and `ITEM_CODE`
vocabulary.parquet     each feature's `id`, `field` (its column), `token` and `rarity`
present.npy, listed.npy, features.npy, feature_weights.npy, vectors.npy       see `Catalog`
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib import files
from distrib.errors import UserError

ITEM_CODE = "popshift code"
# The listing date of an item that has none.
ALWAYS = np.iinfo(np.int64).min


class Catalog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.schema: dict[str, Any] = files.read_json(path / "catalog.json")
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
        if self.schema["name"] is None:
            return [None] * len(codes)
        names, rows = self._names
        wanted = rows[np.asarray(codes, np.int64)]
        return names.take(pa.array(wanted, mask=wanted < 0)).to_pylist()

    def where(self, sql: str) -> np.ndarray:
        """Which items meet a condition on the catalogue's columns. An item that it lacks meets none."""
        # Serving without a filter does not wait for DuckDB's import.
        import duckdb

        from distrib.data.database import identifier
        from distrib.data.logs.where import filter_condition, mentioned
        from distrib.errors import first_line

        condition, file = str(filter_condition(sql, "items_where")), pq.ParquetFile(self.path / "table.parquet")
        names = [name for name in file.schema_arrow.names if name != ITEM_CODE]
        # Vectors and descriptions are most of the file.
        table = file.read([*mentioned(names, condition), ITEM_CODE])
        settings: dict[str, Any] = {"enable_external_access": False, "python_enable_replacements": False}
        try:
            with duckdb.connect(config=settings) as connection:
                connection.register("catalog", table)
                connection.execute("SET TimeZone = ?", [self.schema["timezone"]])
                chosen = connection.sql(f"SELECT {identifier(ITEM_CODE)} FROM catalog WHERE {condition}")
                codes = chosen.fetchnumpy()[ITEM_CODE]
        except duckdb.Error as error:
            columns = ", ".join(names[:40])
            message = f"items_where={sql} fails on the catalogue, whose columns are {columns}: {first_line(error)}"
            raise UserError(message) from error
        meets = np.zeros(len(self.present), bool)
        meets[codes] = True
        return meets

    @cached_property
    def _names(self) -> tuple[pa.ChunkedArray, np.ndarray]:
        """The names, and each item's place among them or -1."""
        table = pq.ParquetFile(self.path / "table.parquet").read([self.schema["name"], ITEM_CODE])
        rows = np.full(len(self.present), -1)
        rows[table[ITEM_CODE].to_numpy()] = np.arange(len(table))
        return table[self.schema["name"]].cast(pa.large_string()), rows

    def _mapped(self, name: str) -> np.ndarray:
        try:
            return np.asarray(np.load(self.path / f"{name}.npy", mmap_mode="r"))
        except (ValueError, EOFError) as error:
            raise UserError(f"{self.path / name}.npy is damaged; prepare the dataset again") from error
