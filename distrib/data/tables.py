"""A dataset from a table that is already in memory."""

import os
from typing import Any

import pyarrow as pa

from distrib.data.build.prepare import build_dataset, dataset_target
from distrib.data.database import first_line
from distrib.data.dataset import Dataset
from distrib.data.logs.log import LogReader
from distrib.data.logs.readers import Relation
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError

NAME = "the table"


def arrow_of(table: Any) -> pa.Table:
    try:
        arrow = pa.table(table)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"cannot read a {type(table).__name__} as a table: {first_line(error)}") from error
    if not arrow.num_rows:
        raise UserError(f"{NAME} has no rows")
    return arrow


def prepare_table(
    table: Any, out: str | os.PathLike[str], options: SplitOptions | None = None, overwrite: bool = False
) -> Dataset:
    """Like `prepare`, for a pandas or Polars data frame, an Arrow table, or a dict of columns."""
    options = options or SplitOptions()
    if options.split == "given":
        raise UserError("split=given needs a folder of train*, val* and test* files, not a table")
    arrow = arrow_of(table)

    def read(reader: LogReader) -> None:
        reader.database.connection.register("in_memory", arrow)
        reader.add(NAME, Relation("FROM in_memory"))

    return build_dataset(NAME, read, [], dataset_target(os.fspath(out), []), overwrite, options)
