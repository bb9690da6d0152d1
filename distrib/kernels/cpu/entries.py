"""A sparse table's entries at a few ids for each user."""

import numpy as np

from distrib.kernels.cpu.jit import kernel


@kernel
def add_entries(
    ids: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    offsets: np.ndarray,
    asked: np.ndarray,
    places: np.ndarray,
    found: np.ndarray,
) -> None:
    """User u's rows [offsets[u], offsets[u + 1]) are ranges of the entries. Each adds its values at `asked[u]` to
    `found[row]`, and all its others to the last column. `places` has that column's number for every id and for −1."""
    for user in range(len(asked)):
        for place in range(asked.shape[1]):
            places[asked[user, place]] = place
        for row in range(offsets[user], offsets[user + 1]):
            rest = 0.0
            for entry in range(starts[row], stops[row]):
                place = places[ids[entry]]
                if place < asked.shape[1]:
                    found[row, place] += values[entry]
                else:
                    rest += values[entry]
            found[row, -1] += rest
        for place in range(asked.shape[1]):
            places[asked[user, place]] = asked.shape[1]
