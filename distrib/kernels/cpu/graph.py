"""Builds LightGCN's neighbour lists and sparse matrices on the host."""

import numpy as np

from distrib.kernels.cpu.jit import allocating_kernel


@allocating_kernel
def merge(
    offsets: np.ndarray,
    items: np.ndarray,
    split_offsets: np.ndarray,
    split_items: np.ndarray,
    liked: np.ndarray,
    merged: np.ndarray,
) -> np.ndarray:
    """Writes the union of the lists so far and a split's liked pairs, and returns its offsets."""
    merged_offsets = np.zeros(len(offsets), np.int64)
    count = 0
    for user in range(len(offsets) - 1):
        old, stop = offsets[user], offsets[user + 1]
        for pair in range(split_offsets[user], split_offsets[user + 1]):
            while old < stop and items[old] < split_items[pair]:
                merged[count] = items[old]
                old, count = old + 1, count + 1
            if liked[pair] and (old == stop or items[old] != split_items[pair]):
                merged[count] = split_items[pair]
                count += 1
        for rest in range(old, stop):
            merged[count] = items[rest]
            count += 1
        merged_offsets[user + 1] = count
    return merged_offsets


@allocating_kernel
def invert(offsets: np.ndarray, items: np.ndarray, num_items: int) -> tuple[np.ndarray, np.ndarray]:
    cursors = np.zeros(num_items + 2, np.int64)
    for item in items:
        cursors[item + 2] += 1
    for item in range(num_items):
        cursors[item + 2] += cursors[item + 1]
    users = np.empty(len(items), np.int32)
    for user in range(len(offsets) - 1):
        for pair in range(offsets[user], offsets[user + 1]):
            users[cursors[items[pair] + 1]] = user
            cursors[items[pair] + 1] += 1
    return cursors[:-1], users


@allocating_kernel
def normalised_rows(
    offsets: np.ndarray, neighbours: np.ndarray, scales: np.ndarray, other_scales: np.ndarray, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    starts = np.zeros(len(nodes) + 1, np.int64)
    for row in range(len(nodes)):
        starts[row + 1] = starts[row] + offsets[nodes[row] + 1] - offsets[nodes[row]]
    columns, weights = np.empty(starts[-1], np.int64), np.empty(starts[-1], np.float32)
    for row in range(len(nodes)):
        shift, scale = offsets[nodes[row]] - starts[row], scales[nodes[row]]
        for entry in range(starts[row], starts[row + 1]):
            columns[entry] = neighbours[entry + shift]
            weights[entry] = scale * other_scales[columns[entry]]
    return starts, columns, weights


@allocating_kernel
def transpose(
    offsets: np.ndarray, columns: np.ndarray, weights: np.ndarray, num_columns: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # Shifted by one, the array is each column's cursor while it fills, and its offsets afterwards.
    cursors = np.zeros(num_columns + 2, np.int64)
    for column in columns:
        cursors[column + 2] += 1
    for column in range(num_columns):
        cursors[column + 2] += cursors[column + 1]
    rows, moved = np.empty_like(columns), np.empty_like(weights)
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            place = cursors[columns[entry] + 1]
            cursors[columns[entry] + 1] = place + 1
            rows[place], moved[place] = row, weights[entry]
    return cursors[:-1], rows, moved
