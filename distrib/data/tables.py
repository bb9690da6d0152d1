"""A dataset from a table that is already in memory."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from distrib import files
from distrib.data.dataset import Dataset
from distrib.data.logs.readers import TABLE
from distrib.data.preparation.prepare import build_dataset
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError, first_line
from distrib.resources import spill_folder

_UNCONVERTIBLE = (pa.ArrowException, TypeError, ValueError, OverflowError)


def arrow_of(table: Any) -> pa.Table:
    """A sparse matrix has a row for each user, a column for each item, and weights as its values."""
    if hasattr(table, "tocoo") and len(table.shape) == 2:
        cells = table.tocoo()
        filled = cells.data != 0
        columns = {"user_id": cells.row, "item_id": cells.col, "value": cells.data.astype(float)}
        return pa.table({name: values[filled] for name, values in columns.items()})
    # Arrow would leave out an index of consecutive ids.
    if getattr(getattr(table, "index", None), "name", None) is not None and table.index.name not in table:
        table = table.reset_index()
    try:
        try:
            return pa.table(table)
        except _UNCONVERTIBLE:
            if not hasattr(table, "items"):
                raise
            columns = {name: _as_one_type(column) for name, column in table.items()}
            return pa.table(table.assign(**columns) if hasattr(table, "assign") else columns)
    except _UNCONVERTIBLE as error:
        raise UserError(f"cannot read a {type(table).__name__} as a table: {first_line(error)}") from error


@contextmanager
def located(table: Any) -> Iterator[Any]:
    """A table becomes a file that lasts as long as the block, and a path stays as it is."""
    if isinstance(table, str | os.PathLike | files.S3Path):
        yield table
        return
    with tempfile.TemporaryDirectory(prefix="popshift-", dir=spill_folder()) as folder:
        pq.write_table(arrow_of(table), Path(folder) / "table.parquet")
        yield Path(folder) / "table.parquet"


def _as_one_type(column: Any) -> Any:
    """A column that mixes numbers and text, such as 9 and "guest", becomes text."""

    def text(value: Any) -> str | None:
        if not isinstance(value, int | str) and not pa.scalar(value, from_pandas=True).is_valid:
            return None
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    try:
        pa.array(column, from_pandas=True)
    except _UNCONVERTIBLE:
        return [text(value) for value in column]
    return column


def prepare_table(
    table: Any, out: str | os.PathLike[str] | files.S3Path, options: SplitOptions | None = None, overwrite: bool = False
) -> Dataset:
    """Like `prepare`, for a pandas or Polars data frame, an Arrow table, or a dict of columns."""
    options = options or SplitOptions()
    if options.split == "given":
        raise UserError("split=given needs a folder of train*, val* and test* files, not a table")
    arrow = arrow_of(table)
    if not arrow.num_rows:
        raise UserError(f"{TABLE} has no rows")
    location = files.location_of(out)
    return build_dataset(TABLE, lambda reader: reader.add_files([[arrow]]), [], location, overwrite, options)
