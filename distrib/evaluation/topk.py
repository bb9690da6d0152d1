"""The exact best items of one rank's part of the catalogue, in bounded memory."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distrib.jit import float_kernel, kernel
from distrib.models.gather import array_of
from distrib.models.method import Link

# float32 picks this many finalists more than asked for, so that its rounding does not decide the list.
MARGIN = 12
# Scores held at once: on the CPU a tile stays in cache between its matrix product and its scan.
TILE_SCORES = {"cpu": 1 << 20, "cuda": 1 << 27}
_USERS_AT_ONCE = {"cpu": 512, "cuda": 4096}
_LANES = 64


@dataclass(frozen=True)
class Catalogue:
    """Column c scores scale[c] · link(user · vectors[c]) + bias[c]."""

    vectors: Tensor  # [n, D] float32, on the device
    link: Link
    scale: np.ndarray | None  # [n] float64
    bias: np.ndarray | None  # [n] float64

    def best(self, users: Tensor, k: int, seen: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Columns and float64 scores [users, k], sorted by (score, column) and padded with −1 and −inf.

        `seen` is the (row of `users`, column) pairs to leave out, sorted by row.
        """
        step = _USERS_AT_ONCE[users.device.type]
        find = self._finalists_on_cpu if users.is_cpu else self._finalists_on_gpu
        finalists = np.empty((len(users), k + MARGIN), np.int64)
        for start in range(0, len(users), step):
            pairs = slice(*seen[0].searchsorted([start, start + step]))
            find(users[start : start + step], seen[0][pairs] - start, seen[1][pairs], finalists[start : start + step])
        finalists.sort(axis=1)
        rows, places = np.nonzero(finalists >= 0)
        scores = np.full(finalists.shape, -np.inf)
        scores[rows, places] = self.exact_scores(users, rows, finalists[rows, places])
        return keep_best(finalists, scores, k)

    def exact_scores(self, users: Tensor, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """float64 scores of these (row of `users`, column) pairs."""
        scores = _exact_dots(array_of(users.cpu()), np.ascontiguousarray(rows), self._host_vectors, columns)
        if self.link == "softplus":
            scores = np.logaddexp(0, scores)
        elif self.link == "elu_plus_one":
            scores = np.exp(np.minimum(scores, 0)) + np.maximum(scores, 0)
        if self.scale is not None:
            scores *= self.scale[columns]
        return scores if self.bias is None else scores + self.bias[columns]

    @cached_property
    def _host_vectors(self) -> np.ndarray:
        return array_of(self.vectors.cpu())

    @cached_property
    def _rough_terms(self) -> list[Tensor | None]:
        return [None if terms is None else self.vectors.new_tensor(terms) for terms in (self.scale, self.bias)]

    def _tile(self, users: Tensor, start: int, width: int) -> Tensor:
        scale, bias = self._rough_terms
        scores = users @ self.vectors[start : start + width].T
        if self.link == "softplus":
            scores = functional.softplus(scores)
        elif self.link == "elu_plus_one":
            scores = scores.clamp(max=0).exp_().add_(scores.clamp_(min=0))
        if scale is not None:
            scores.mul_(scale[start : start + width])
        return scores if bias is None else scores.add_(bias[start : start + width])

    def _finalists_on_cpu(self, users: Tensor, rows: np.ndarray, columns: np.ndarray, finalists: np.ndarray) -> None:
        width = max(1, TILE_SCORES["cpu"] // len(users))
        finalists.fill(-1)
        heaps = np.full(finalists.shape, -np.inf, np.float32)
        for start in range(0, len(self.vectors), width):
            _scan(self._tile(users, start, width).numpy(), start, rows, columns, heaps, finalists)

    def _finalists_on_gpu(self, users: Tensor, rows: np.ndarray, columns: np.ndarray, finalists: np.ndarray) -> None:
        width, count = max(1, TILE_SCORES["cuda"] // len(users)), finalists.shape[1]
        best = users.new_full(finalists.shape, -torch.inf)
        best_columns = torch.full_like(best, -1, dtype=torch.int64)
        for start in range(0, len(self.vectors), width):
            scores = self._tile(users, start, width)
            inside = (columns >= start) & (columns < start + width)
            scores.view(-1)[best_columns.new_tensor(rows[inside] * scores.shape[1] + columns[inside] - start)] = -np.inf
            values, places = scores.topk(min(count, scores.shape[1]), sorted=False)
            best, kept = torch.cat([best, values], 1).topk(count, sorted=False)
            best_columns = torch.cat([best_columns, places + start], 1).gather(1, kept)
        finalists[:] = best_columns.masked_fill(best == -torch.inf, -1).cpu().numpy()


def keep_best(items: np.ndarray, scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's k highest scores; equal ones keep their order."""
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(items, order, 1), np.take_along_axis(scores, order, 1)


@kernel
def first_unseen(order: np.ndarray, rows: np.ndarray, places: np.ndarray, num_rows: int, k: int) -> np.ndarray:
    """For each row, the first k of `order` whose (row, place in `order`) is not among the pairs, sorted by row."""
    found = np.full((num_rows, k), -1, np.int64)
    pair = 0
    for row in range(num_rows):
        first = pair
        while pair < len(rows) and rows[pair] == row:
            pair += 1
        taken = np.zeros(min(len(order), k + pair - first), np.bool_)
        for place in places[first:pair]:
            if place < len(taken):
                taken[place] = True
        free = np.flatnonzero(~taken)[:k]
        found[row, : len(free)] = order[free]
    return found


@float_kernel
def _exact_dots(users: np.ndarray, rows: np.ndarray, items: np.ndarray, columns: np.ndarray) -> np.ndarray:
    dots = np.empty(len(rows))
    for pair in range(len(rows)):
        user, item = users[rows[pair]], items[columns[pair]]
        total = 0.0
        for column in range(len(user)):
            total += np.float64(user[column]) * np.float64(item[column])
        dots[pair] = total
    return dots


@kernel
def _scan(
    scores: np.ndarray, start: int, rows: np.ndarray, columns: np.ndarray, heaps: np.ndarray, finalists: np.ndarray
) -> None:
    """Adds a tile to each row's heap, whose root is its worst finalist. Most runs of scores never pass that root."""
    width = scores.shape[1]
    for pair in range(len(rows)):
        if start <= columns[pair] < start + width:
            scores[rows[pair], columns[pair] - start] = -np.inf
    for row in range(len(scores)):
        heap, held = heaps[row], finalists[row]
        worst = heap[0]
        for base in range(0, width, _LANES):
            run = scores[row, base : base + _LANES]
            passing = np.uint64(0)
            if len(run) == _LANES:
                for lane in range(_LANES):
                    passing |= np.uint64(run[lane] > worst)
                if not passing:
                    continue
            for lane in range(len(run)):
                if run[lane] > worst:
                    _replace_root(heap, held, run[lane], start + base + lane)
                    worst = heap[0]


@kernel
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
