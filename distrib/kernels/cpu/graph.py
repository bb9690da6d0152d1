"""The sparse matrices that a step of LightGCN builds on the host."""

import numpy as np

from distrib.kernels.cpu.jit import allocating_kernel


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
