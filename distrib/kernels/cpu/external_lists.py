"""Lays out another system's lists for scoring."""

import numpy as np

from distrib.kernels.cpu.jit import allocating_kernel


@allocating_kernel
def fill_lists(
    offsets: np.ndarray,
    items: np.ndarray,
    places: np.ndarray,
    users: np.ndarray,
    seen: np.ndarray,
    num_items: int,
    lists: np.ndarray,
) -> int:
    """Writes each user's list, and returns how many seen items it took out. `seen` is row << 32 | item, sorted."""
    seen_by, listed_by = np.full(num_items, -1, np.int32), np.full(num_items, -1, np.int32)
    pair, total = 0, 0
    for row in range(len(users)):
        while pair < len(seen) and seen[pair] >> 32 == row:
            seen_by[seen[pair] & 0xFFFFFFFF] = row
            pair += 1
        place, taken_out = -1, 0
        for entry in range(offsets[users[row]], offsets[users[row] + 1]):
            place, item = max(place + 1, places[entry]), items[entry]
            if place - taken_out >= lists.shape[1]:
                break
            if item < 0 or listed_by[item] == row:
                continue
            listed_by[item] = row
            if seen_by[item] == row:
                taken_out += 1
            else:
                lists[row, place - taken_out] = item
        total += taken_out
    return total
