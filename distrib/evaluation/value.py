"""What a hit on each item is worth, as `value=` says."""

import numpy as np

from distrib.data.dataset import Dataset
from distrib.errors import UserError


def item_values(dataset: Dataset, column: str | None) -> np.ndarray | None:
    """By item code. An item with no value above 0 has 0."""
    if column is None:
        return None
    if dataset.catalog is None:
        raise UserError(f"value={column} names a column of the catalogue, and there is none; add catalog=")
    cells = dataset.catalog.column(column, "value")
    if not str(cells.type).startswith(("int", "uint", "float", "double", "decimal")):
        raise UserError(
            f"value={column} must name a column of numbers, and it has {str(cells.drop_null()[:1].to_pylist())[:80]}"
        )
    return np.nan_to_num(cells.cast("float64", safe=False).to_numpy(), posinf=0).clip(min=0)
