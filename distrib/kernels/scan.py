"""CPU kernels that pass tiles of scores through each user's heap of finalists, whose root is the worst of them."""

from typing import NamedTuple

import numpy as np

from distrib.kernels.jit import float_kernel, inline_kernel, tight_kernel
from distrib.kernels.vector_math import inner

# Covers the rounding of a float32 inner product, as a share of the two norms.
_ROUNDING = 1e-4
_LEFT_OUT = np.iinfo(np.int32).min


class Quantised(NamedTuple):
    """Vectors in 8 bits, with enough to bound the error of their inner products."""

    levels: np.ndarray  # int8 [n, D]
    steps: np.ndarray  # the size of a level
    errors: np.ndarray  # the norm of what rounding lost
    norms: np.ndarray

    @classmethod
    def of(cls, vectors: np.ndarray) -> "Quantised":
        made = cls(np.empty(vectors.shape, np.int8), *np.empty((3, len(vectors)), np.float32))
        _quantise(vectors, *made)
        return made


def new_flags(width: int) -> tuple[np.ndarray, np.ndarray]:
    """A byte for each column of a tile, and the same bytes as words: most are 0, and are skipped eight at a time."""
    words = np.zeros(width // 8 + 1, np.uint64)
    return words.view(np.uint8), words


@tight_kernel
def scan(
    scores: np.ndarray,
    start: int,
    seen: tuple[np.ndarray, np.ndarray],
    flags: np.ndarray,
    words: np.ndarray,
    heaps: np.ndarray,
    finalists: np.ndarray,
) -> None:
    """`scores` has the columns from `start` on."""
    width = scores.shape[1]
    _leave_out(scores, start, seen, -np.inf)
    for row in range(len(scores)):
        tile, heap, held = scores[row], heaps[row], finalists[row]
        worst = heap[0]
        for column in range(width):
            flags[column] = tile[column] > worst
        for word in range(len(words)):
            if words[word]:
                for column in range(8 * word, min(8 * word + 8, width)):
                    if tile[column] > heap[0]:
                        _replace_root(heap, held, tile[column], start + column)


@tight_kernel
def scan_bounds(
    products: np.ndarray,
    start: int,
    seen: tuple[np.ndarray, np.ndarray],
    flags: np.ndarray,
    words: np.ndarray,
    heaps: np.ndarray,
    finalists: np.ndarray,
    users: np.ndarray,
    rough_users: Quantised,
    items: np.ndarray,
    rough_items: Quantised,
    biases: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """The same result for u·v + bias, from the levels' products: only a pair whose upper bound passes is scored.

    With û and v̂ the rounded vectors, u·v − û·v̂ = u·(v − v̂) + (u − û)·v̂, and Cauchy–Schwarz bounds both terms.
    """
    width = products.shape[1]
    _leave_out(products, start, seen, _LEFT_OUT)
    steps, errors, norms = rough_items.steps[start:], rough_items.errors[start:], rough_items.norms[start:]
    shifts = biases[start:]
    for row in range(len(products)):
        tile, heap, held = products[row], heaps[row], finalists[row]
        step, error = rough_users.steps[row], rough_users.errors[row]
        reach = rough_users.norms[row] + error
        for column in range(width):
            rough = np.float32(tile[column]) * step * steps[column]
            bounds[column] = rough + reach * errors[column] + error * norms[column] + shifts[column]
        worst = heap[0]
        for column in range(width):
            flags[column] = bounds[column] >= worst
        for word in range(len(words)):
            if words[word]:
                for column in range(8 * word, min(8 * word + 8, width)):
                    if bounds[column] >= heap[0] and tile[column] != _LEFT_OUT:
                        score = inner(users[row], items[start + column]) + shifts[column]
                        if score > heap[0]:
                            _replace_root(heap, held, score, start + column)


@inline_kernel
def _leave_out(tile: np.ndarray, start: int, seen: tuple[np.ndarray, np.ndarray], mark: float) -> None:
    rows, columns = seen
    for pair in range(len(rows)):
        if start <= columns[pair] < start + tile.shape[1]:
            tile[rows[pair], columns[pair] - start] = mark


@inline_kernel
def _replace_root(heap: np.ndarray, held: np.ndarray, score: float, column: int) -> None:
    node, child = 0, 1
    while child < len(heap):
        if child + 1 < len(heap):
            left, right = heap[child], heap[child + 1]
            child += (right < left) | ((right == left) & (held[child + 1] > held[child]))
        # The newcomer has the highest column so far, so it loses a tie.
        if heap[child] >= score:
            break
        heap[node], held[node] = heap[child], held[child]
        node, child = child, 2 * child + 1
    heap[node], held[node] = score, column


@float_kernel
def _quantise(
    vectors: np.ndarray, levels: np.ndarray, steps: np.ndarray, errors: np.ndarray, norms: np.ndarray
) -> None:
    for row in range(len(vectors)):
        vector, largest, lost, whole = vectors[row], 1e-15, 0.0, 0.0
        for value in vector:
            largest = max(largest, abs(value))
        steps[row] = largest / 127
        for column in range(len(vector)):
            value, step = np.float64(vector[column]), np.float64(steps[row])
            level = np.rint(value / step)
            levels[row, column] = level
            lost, whole = lost + (value - level * step) ** 2, whole + value**2
        errors[row], norms[row] = np.sqrt(lost) + _ROUNDING * np.sqrt(whole), np.sqrt(whole)
