"""A scored period, as a backtest and the series of nights both record it."""

from typing import Any

import numpy as np

from distrib.data.dataset import NANOSECONDS, Dataset


def describe_period(dataset: Dataset, split: str) -> dict[str, Any]:
    """Its `rows`, and its `start` and `end` in UTC; they are None without times. A row at `end` is the next one's."""
    start, end = map(_iso, dataset.bounds[split]) if dataset.bounds.get(split) else (None, None)
    return {"start": start, "end": end, "rows": dataset.manifest["rows"][split]}


def _iso(nanoseconds: int) -> str:
    unit = "ns" if nanoseconds % NANOSECONDS else "s"
    return f"{np.datetime_as_string(np.datetime64(nanoseconds, 'ns'), unit)}+00:00"  # type: ignore[call-overload]
