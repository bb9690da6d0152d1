"""Ids from outside a dataset: reading them from a file, and finding their codes."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrib.data.limits import MAX_ID_BYTES
from distrib.errors import UserError


def read_ids(path: Path) -> list[str]:
    """The ids of a UTF-8 file with one a line, as written and in order. Blank lines are skipped."""
    ids = []
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ID_BYTES + 1), ""), 1):
                text = line.removesuffix("\n")
                if len(text.encode()) > MAX_ID_BYTES:
                    raise UserError(f"{path}, line {number}: an id is at most {MAX_ID_BYTES:,} bytes long")
                if text.strip():
                    ids.append(text)
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text with one id a line") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    return ids


def codes_of(known: pa.Array, ids: Iterable[str | int] | np.ndarray | pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Each id's place in `known`, a dataset's `ids(side)`, or -1. As in a log, 7 is "7" but not "007"."""
    if not isinstance(ids, pa.Array | pa.ChunkedArray):
        is_integers = isinstance(ids, np.ndarray) and ids.dtype.kind in "iu"
        ids = pa.array(ids) if is_integers else pa.array([str(id) for id in ids], pa.large_string())
    if ids.type != known.type:
        known, ids = known.cast(pa.large_string()), ids.cast(pa.large_string())
    return np.array(pc.index_in(ids, value_set=known).fill_null(-1), np.int64)
