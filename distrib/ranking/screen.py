"""The top items for one vector at a time, where reading the catalogue is the whole cost.

An 8-bit copy, a quarter of the bytes, gives an upper bound on each score, and only items whose bound could make the
list are read in full. The finalists are rescored as in `ItemIndex.best`, so the lists are the same.
"""

from typing import get_args

import numpy as np
import torch

from distrib.kernels.jit import float_kernel, inline_kernel, tight_kernel
from distrib.kernels.scan import Quantised
from distrib.kernels.vector_math import fill, inner
from distrib.models.scoring import Link
from distrib.ranking import topk

_LANES = 256
_IDENTITY, _SOFTPLUS, _ELU_PLUS_ONE = (get_args(Link).index(name) for name in ("identity", "softplus", "elu_plus_one"))


class Screen:
    def __init__(self, item_index: topk.ItemIndex) -> None:
        self.item_index = item_index
        self._link = get_args(Link).index(item_index.link)
        self._vectors = np.ascontiguousarray(item_index.vectors.cpu().numpy())
        count, dim = self._vectors.shape
        blocks = -(-count // _LANES)
        # Lanes are items, so that a block's sums vectorise; dimensions are padded to be read four at a time.
        rough = Quantised.of(self._vectors)
        levels = np.pad(rough.levels, ((0, -count % _LANES), (0, -dim % 4)))
        self._levels = levels.reshape(blocks, _LANES, levels.shape[1]).swapaxes(1, 2).copy()
        # For each item: the size of a level, the norm of what rounding lost, the scale and the bias.
        self._terms = np.zeros((4, blocks * _LANES), np.float32)
        self._terms[:2, :count] = rough.steps, rough.errors
        self._terms[2, :count] = 1 if item_index.scale is None else item_index.scale
        self._terms[3, :count] = 0 if item_index.bias is None else item_index.bias

    def best(self, vector: np.ndarray, k: int, left_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """At most k columns and their float64 scores, sorted by (score, column)."""
        count = min(k + topk.MARGIN, len(self._vectors))
        columns = _finalists(vector, self._vectors, self._levels, self._terms, self._link, left_out, count)
        scores = self.item_index.exact_scores(torch.from_numpy(vector[None]), np.zeros_like(columns), columns)
        order = (-scores).argsort(kind="stable")[:k]
        return columns[order], scores[order]


@float_kernel
def _finalists(
    user: np.ndarray,
    vectors: np.ndarray,
    levels: np.ndarray,
    terms: np.ndarray,
    link: int,
    left_out: np.ndarray,
    count: int,
) -> np.ndarray:
    """The columns of the `count` best scores, ascending."""
    is_out = np.zeros(terms.shape[1], np.bool_)
    is_out[len(vectors) :] = True
    for column in left_out:
        if column < len(vectors):
            is_out[column] = True
    padded, bounds = np.zeros(levels.shape[1], np.float32), np.empty(_LANES, np.float32)
    padded[: len(user)] = user
    norm = np.float32(np.sqrt((user.astype(np.float64) ** 2).sum()))
    # Candidates pile up, and are cut back to the best `count` whenever there are twice as many.
    columns, scores, held, worst = np.empty(2 * count, np.int64), np.empty(2 * count), 0, -np.inf
    for block in range(len(levels)):
        start = block * _LANES
        _bound(padded, norm, levels[block], terms, start, link, bounds)
        if not _any_above(bounds, np.float32(worst)):
            continue
        for item in range(start, start + _LANES):
            if bounds[item - start] < worst or is_out[item]:
                continue
            score = terms[2, item] * _linked(np.float64(inner(user, vectors[item])), link) + terms[3, item]
            if score > worst:
                columns[held], scores[held] = item, score
                held += 1
                if held == len(columns):
                    held, worst = count, _cut(columns, scores, count)
    if held > count:
        _cut(columns[:held], scores[:held], count)
    return columns[: min(held, count)]


@tight_kernel
def _bound(
    user: np.ndarray, norm: float, levels: np.ndarray, terms: np.ndarray, start: int, link: int, bounds: np.ndarray
) -> None:
    fill(bounds, np.float32(0))
    for first in range(0, len(user), 4):
        a, b, c, d = user[first], user[first + 1], user[first + 2], user[first + 3]
        of_a, of_b, of_c, of_d = levels[first], levels[first + 1], levels[first + 2], levels[first + 3]
        for lane in range(len(bounds)):
            front = a * np.float32(of_a[lane]) + b * np.float32(of_b[lane])
            bounds[lane] += front + c * np.float32(of_c[lane]) + d * np.float32(of_d[lane])
    steps, errors, scales, biases = terms[0, start:], terms[1, start:], terms[2, start:], terms[3, start:]
    # A link lies under max(x, 0) + c / (1 + c·d). c is its value at 0, and d is |x|, or for elu max(−x, 0).
    zero, one, at_zero = np.float32(0), np.float32(1), np.float32(0.6932 if link == _SOFTPLUS else 1)
    for lane in range(len(bounds)):
        x = bounds[lane] * steps[lane] + norm * errors[lane]
        distance = abs(x) if link == _SOFTPLUS else max(-x, zero)
        linked = x if link == _IDENTITY else max(x, zero) + at_zero / (one + at_zero * distance)
        bounds[lane] = scales[lane] * linked + biases[lane] if scales[lane] >= 0 else np.float32(np.inf)


@inline_kernel
def _any_above(values: np.ndarray, floor: float) -> bool:
    above = 0
    for place in range(len(values)):
        above += values[place] >= floor
    return above > 0


@float_kernel
def _linked(dot: float, link: int) -> float:
    if link == _SOFTPLUS:
        return max(dot, 0) + np.log1p(np.exp(-abs(dot)))
    return max(dot, 0) + np.exp(min(dot, 0)) if link == _ELU_PLUS_ONE else dot


@float_kernel
def _cut(columns: np.ndarray, scores: np.ndarray, count: int) -> float:
    """Moves the best `count` to the front, in their order; earlier ones win ties. Returns the lowest score kept."""
    worst, kept = np.sort(scores)[len(scores) - count], 0
    ties = count - (scores > worst).sum()
    for place in range(len(scores)):
        if scores[place] > worst or (scores[place] == worst and ties > 0):
            ties -= scores[place] == worst
            columns[kept], scores[kept] = columns[place], scores[place]
            kept += 1
    return worst
