"""The exact best items of one rank's part of the catalogue, in bounded memory."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distrib.kernels import scan, threads
from distrib.kernels.gather import array_of
from distrib.kernels.jit import float_kernel, kernel
from distrib.models.scoring import Link

# float32 picks this many finalists more than asked for, so that its rounding does not decide the list.
MARGIN = 12
# Scores held at once: on the CPU a tile stays in cache between its matrix product and its scan.
TILE_SCORES = {"cpu": 1 << 18, "cuda": 1 << 27}
_USERS_AT_ONCE = {"cpu": 512, "cuda": 4096}
# Users, items and dimensions. PyTorch's 8-bit product is also wrong for one dimension.
FEWEST_SCREENED = (64, 4096, 16)

# The (row of the users, column) pairs to leave out, sorted by row.
Seen = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class ItemIndex:
    """Column c scores scale[c] · link(user · vectors[c]) + bias[c]."""

    vectors: Tensor  # [n, D] float32, on the device
    link: Link
    scale: np.ndarray | None  # [n] float64
    bias: np.ndarray | None  # [n] float64

    def best(self, users: Tensor, k: int, seen: Seen) -> tuple[np.ndarray, np.ndarray]:
        """Columns and float64 scores [users, k], sorted by (score, column) and padded with −1 and −inf."""
        step = _USERS_AT_ONCE[users.device.type]
        find = self._finalists_on_cpu if users.is_cpu else self._finalists_on_gpu
        if users.is_cpu and self._is_worth_screening(len(users)):
            find = partial(self._finalists_in_8_bits, *self._screen)
        finalists = np.empty((len(users), k + MARGIN), np.int64)

        def find_from(start: int) -> None:
            pairs = slice(*seen[0].searchsorted([start, start + step]))
            own = seen[0][pairs] - start, np.ascontiguousarray(seen[1][pairs])
            find(users[start : start + step], own, finalists[start : start + step])

        starts = range(0, len(users), step)
        threads.run_each(find_from, starts, torch.get_num_threads() if users.is_cpu else 1)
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

    def _finalists_on_cpu(self, users: Tensor, seen: Seen, finalists: np.ndarray) -> None:
        width, heaps = _start_scan(finalists)
        flags = scan.new_flags(width)
        for start in range(0, len(self.vectors), width):
            scan.scan(self._tile(users, start, width).numpy(), start, seen, *flags, heaps, finalists)

    def _is_worth_screening(self, num_users: int) -> bool:
        """With VNNI an 8-bit matrix product is several times faster than a float32 one; without, it is slower."""
        is_large = np.greater_equal((num_users, *self.vectors.shape), FEWEST_SCREENED).all()
        return bool(is_large) and self.link == "identity" and self.scale is None and torch.cpu._is_vnni_supported()

    @cached_property
    def _screen(self) -> tuple[scan.Quantised, np.ndarray]:
        biases = np.zeros(len(self.vectors)) if self.bias is None else self.bias
        return scan.Quantised.of(self._host_vectors), biases.astype(np.float32)

    def _finalists_in_8_bits(
        self, items: scan.Quantised, biases: np.ndarray, users: Tensor, seen: Seen, finalists: np.ndarray
    ) -> None:
        width, heaps = _start_scan(finalists)
        flags, vectors = scan.new_flags(width), array_of(users)
        rough = scan.Quantised.of(vectors)
        user_levels, item_levels = torch.from_numpy(rough.levels), torch.from_numpy(items.levels)
        exact = vectors, rough, self._host_vectors, items, biases, np.empty(width, np.float32)
        room = torch.empty(len(users) * width, dtype=torch.int32)
        for start in range(0, len(item_levels), width):
            tile = item_levels[start : start + width]
            products = torch._int_mm(user_levels, tile.T, out=room[: len(users) * len(tile)].view(len(users), -1))
            scan.scan_bounds(products.numpy(), start, seen, *flags, heaps, finalists, *exact)

    def _finalists_on_gpu(self, users: Tensor, seen: Seen, finalists: np.ndarray) -> None:
        rows, columns = seen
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


def _start_scan(finalists: np.ndarray) -> tuple[int, np.ndarray]:
    """The width of a tile, and empty heaps."""
    finalists.fill(-1)
    return max(1, TILE_SCORES["cpu"] // len(finalists)), np.full(finalists.shape, -np.inf, np.float32)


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
