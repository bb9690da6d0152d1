"""Refuses a log for which the disk has no room, before the work and not in the middle of it."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from distrib.data.logs.log import Log
from distrib.data.logs.sources import Source
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError

# Bytes a row at the peak, of files that are being sorted and the dataset so far.
_LEAST_BYTES, _BYTES_OF = 16, {"time": 12, "rating": 4, "weight": 8}
_SAMPLE_BYTES = 1 << 16


def check_for_files(scratch: Path, sources: Sequence[Source], options: SplitOptions) -> None:
    """From the rows that local files show without being read. A filter may leave any number, so then it waits."""
    if not (options.select or options.where or options.since or options.until):
        _check(scratch, sum(map(_rows_in, sources)), _LEAST_BYTES)


def check_for_rows(scratch: Path, log: Log) -> None:
    row_bytes = _LEAST_BYTES + sum(_BYTES_OF[role] for role in ("time", "rating") if role in log.columns)
    # What the log was read into is removed before the peak.
    freed = sum(path.stat().st_size for path in scratch.rglob("*.parquet"))
    _check(scratch, log.rows_read - sum(log.dropped.values()), row_bytes + _BYTES_OF["weight"] * log.has_weights, freed)


def _check(scratch: Path, rows: int, row_bytes: int, freed: int = 0) -> None:
    if rows * row_bytes > (free := shutil.disk_usage(scratch).free + freed):
        raise UserError(
            f"preparing {rows:,} rows takes at least {rows * row_bytes / 1e9:.3g} GB of disk, and {free / 1e9:.3g} GB "
            "is free beside out=; make room or choose another disk"
        )


def _rows_in(source: Source) -> int:
    """0 where it cannot be told cheaply."""
    if not isinstance(source.location, Path):
        return 0
    # The reader will say what is wrong with a file.
    with suppress(OSError, pa.ArrowException), open(source.location, "rb") as file:
        sample = file.read(_SAMPLE_BYTES)
        if sample.startswith(b"PAR1"):
            return pq.read_metadata(file).num_rows
        return source.size * sample.count(b"\n") // max(len(sample), 1)
    return 0
