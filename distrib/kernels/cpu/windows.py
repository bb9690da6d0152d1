"""Users' histories in order: for each item, the rows around it; and for a time, the rows before it."""

import numpy as np

from distrib.kernels.cpu.jit import kernel

WINDOW = np.dtype([("start", "int64"), ("length", "int32"), ("weight", "float32")])


@kernel
def list_windows(
    offsets: np.ndarray,
    num_old: np.ndarray,
    items: np.ndarray,
    weights: np.ndarray,
    reaches: np.ndarray,
    length_power: float,
    first: int,
    cursors: np.ndarray,
    windows: np.ndarray,
) -> None:
    """A window for each reach (before, after, weight) and each row of the items from `first` on that have a cursor.

    The window of one of a user's `num_old` first rows holds none of the others.
    """
    for user in range(len(offsets) - 1):
        start, stop, by_length = offsets[user], offsets[user + 1], 0.0
        for row in range(start, stop):
            own = np.uint64(items[np.uint64(row)] - first)
            if own < np.uint64(len(cursors)):
                by_length = by_length or float(stop - start) ** -length_power
                lowest = start + num_old[user] if row < start + num_old[user] else start
                for reach in range(len(reaches)):
                    window, low = windows[cursors[own]], max(row - int(reaches[reach, 0]), lowest)
                    window["start"], window["length"] = low, max(min(row + int(reaches[reach, 1]) + 1, stop) - low, 0)
                    window["weight"] = (weights[row] if len(weights) else 1.0) * by_length * reaches[reach, 2]
                    cursors[own] += 1


@kernel
def count_before(
    offsets: np.ndarray, times: np.ndarray, users: np.ndarray, asked: np.ndarray, found: np.ndarray
) -> None:
    for place in range(len(users)):
        low, high = offsets[users[place]], offsets[users[place] + 1]
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if times[middle] < asked[place] else (low, middle)
        found[place] = low - offsets[users[place]]
