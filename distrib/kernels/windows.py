"""For each item, the rows around it in every history that has it."""

import numpy as np

from distrib.kernels.cpu.jit import kernel

WINDOW = np.dtype([("start", "int64"), ("length", "int32"), ("weight", "float32")])


@kernel
def list_windows(
    offsets: np.ndarray,
    items: np.ndarray,
    weights: np.ndarray,
    reach: int,
    first: int,
    cursors: np.ndarray,
    windows: np.ndarray,
) -> None:
    """Of the items from `first` on that have a cursor. A weight is the row's, if any, over √(the history's length)."""
    for user in range(len(offsets) - 1):
        start, stop = offsets[user], offsets[user + 1]
        for row in range(np.uint64(start), np.uint64(stop)):
            own = np.uint64(items[row] - first)
            if own < np.uint64(len(cursors)):
                window, low = windows[cursors[own]], max(np.int64(row) - reach, start)
                window["start"], window["length"] = low, min(np.int64(row) + reach + 1, stop) - low
                window["weight"] = (weights[row] if len(weights) else np.float32(1)) / np.sqrt(stop - start)
                cursors[own] += 1
