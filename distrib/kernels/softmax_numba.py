"""The numba form of softmax.py: the loss and all its gradients in one pass, a few groups at a time on each thread."""

import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import gather, team
from distrib.kernels.forms import array_of, with_gradients
from distrib.kernels.gather import Picked
from distrib.kernels.jit import float_kernel
from distrib.kernels.softmax import MASKED, TINY, Logits, Term
from distrib.kernels.vector_math import exp_nonpositive, maximum

# Their buffers then stay in the CPU's cache.
_GROUPS_A_TASK = 4
_USER, _ITEM, _NEGATIVE, _POSITIVE, _PRODUCT = range(5)


def weighted_sum(
    parts: Sequence[Picked], terms: tuple[Term, ...], logits: Logits, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Σ weights × losses, and the losses [G, g], which carry no gradient."""
    tables = list({id(part.rows): part.rows for part in parts}.values())
    owners = tuple(next(number for number, table in enumerate(tables) if table is part.rows) for part in parts)
    shape = tuple(part.places.shape[1] for part in parts), tables[0].shape[1]
    work = _work_for(terms, owners, *shape, min(team.size(), -(-len(weights) // _GROUPS_A_TASK)), threading.get_ident())
    places = np.concatenate([parts[part].places.numpy() for part in work.order], axis=1)
    rows, totals = (
        [array_of(table.float()) for table in tables],
        [np.empty(table.shape, np.float32) for table in tables],
    )
    given = [array_of(each) for each in (logits.seen.view(torch.uint8), weights, *logits[2:])]
    # Where the negatives' offsets need no gradient, a line for each group takes it and stays in the cache.
    offsets_shape = given[3].shape if logits.negative_offsets.requires_grad else given[3][:, :1].shape
    losses, *by_offsets = found = [np.zeros(own, np.float32) for own in (weights.shape, weights.shape, offsets_shape)]

    def differentiate(task: _Task, groups: slice) -> None:
        own = places[groups]
        for table, span in zip(rows, work.spans, strict=True):
            gather.copy_rows(table, own, task.vectors, *span)
        task.run(len(own), np.float32(1 / logits.temperature), [each[groups] for each in (*given, *found)])

    def scatter(first: int, total: np.ndarray, span: tuple[int, int], low: int, high: int) -> None:
        if not first:
            total[low:high] = 0
        gather.add_rows(total, places[first : first + len(work.gradients)], work.gradients, *span, low, high)

    for first in range(0, len(places), len(work.gradients)):
        starts = range(first, len(places), _GROUPS_A_TASK)
        team.run(
            differentiate,
            [(task, slice(at, at + _GROUPS_A_TASK)) for task, at in zip(work.tasks, starts, strict=False)],
        )
        scatters = [
            (first, total, span, *part)
            for total, span in zip(totals, work.spans, strict=True)
            for part in team.ranges(len(total), work.gradients.size, among=len(totals))
        ]
        team.run(scatter, scatters, work.gradients.size)
    value = np.asarray((losses * given[1]).sum())
    return with_gradients(value, [*totals, *by_offsets], [*tables, *logits[2:]]), torch.from_numpy(losses)


class _Work:
    """Where things are in a group's block of vectors, which has the parts table after table; and the buffers."""

    def __init__(
        self, terms: tuple[Term, ...], owners: tuple[int, ...], lengths: tuple[int, ...], dim: int, num_tasks: int
    ) -> None:
        self.order = np.argsort(owners, kind="stable").tolist()
        ends = np.cumsum([lengths[part] for part in self.order]).tolist()
        self.parts = {part: slice(end - lengths[part], end) for part, end in zip(self.order, ends, strict=True)}
        table_ends = list({owners[part]: end for part, end in zip(self.order, ends, strict=True)}.values())
        self.spans = list(zip([0, *table_ends], table_ends, strict=False))
        pairs: dict[tuple[int, int], int] = {}
        self.products: dict[tuple[int, int], int] = {}
        # For each part of each term: the numbers of its three squares and u·i among the pairs, and of its product.
        self.halves = np.array(
            [
                [pairs.setdefault(pair, len(pairs)) for pair in ((u, u), (i, i), (j, j), (u, i))]
                + [self.products.setdefault((u, j), len(self.products))]
                for term in terms
                for u, i, j in zip(term.user, term.item, term.negatives, strict=True)
            ]
        )
        self.pairs = np.array([(self.parts[a].start, self.parts[b].start, lengths[a]) for a, b in pairs])
        self.bounds = np.cumsum([0, *(len(term.user) for term in terms)])
        self.term_weights = np.array([term.weight for term in terms], np.float32)
        self.gradients = np.empty((num_tasks * _GROUPS_A_TASK, ends[-1], dim), np.float32)
        sizes = lengths[terms[0].user[0]], lengths[terms[0].negatives[0]]
        self.tasks = [_Task(self, own, *sizes) for own in np.split(self.gradients, num_tasks)]


@lru_cache(maxsize=4)
def _work_for(
    terms: tuple[Term, ...], owners: tuple[int, ...], lengths: tuple[int, ...], dim: int, num_tasks: int, caller: int
) -> _Work:
    """Kept from step to step, for each calling thread."""
    return _Work(terms, owners, lengths, dim, num_tasks)


class _Task:
    def __init__(self, work: _Work, gradients: np.ndarray, size: int, count: int) -> None:
        self._pairs, self._terms = work.pairs, (work.halves, work.bounds, work.term_weights)
        self.vectors, self._gradients = np.empty_like(gradients), gradients
        self._inner, self._by_inner = np.empty((2, len(gradients), len(work.pairs), max(size, count)), np.float32)
        self._dots = np.empty((len(work.products), len(gradients), size, count), np.float32)
        self._scratch = [
            np.empty((rows, count), np.float32) for rows in (2, len(work.products), *[len(work.bounds)] * 2)
        ]
        blocks = [torch.from_numpy(each) for each in (self.vectors, gradients)]
        self._factors = [
            [dots, *(block[:, work.parts[part]] for part in pair for block in blocks)]
            for pair, dots in zip(work.products, torch.from_numpy(self._dots), strict=True)
        ]

    def run(self, num_groups: int, sharpness: np.float32, arrays: list[np.ndarray]) -> None:
        vectors, factors = self.vectors[:num_groups], self._factors
        if num_groups < len(self.vectors):
            factors = [[each[:num_groups] for each in own] for own in factors]
        for dots, users, _, negatives, _ in factors:
            torch.bmm(users, negatives.mT, out=dots)
        _inner_products(vectors, self._pairs, self._inner, self._by_inner)
        _differentiate(self._dots, self._inner, self._by_inner, *self._terms, sharpness, *arrays, *self._scratch)
        _inner_gradients(vectors, self._pairs, self._by_inner, self._gradients)
        for by_dot, users, by_user, negatives, by_negative in factors:
            by_user.baddbmm_(by_dot, negatives)
            by_negative.baddbmm_(by_dot.mT, users)


@float_kernel
def _inner_products(vectors: np.ndarray, pairs: np.ndarray, inner: np.ndarray, by_inner: np.ndarray) -> None:
    for group in range(len(vectors)):
        for pair in range(len(pairs)):
            left, right = pairs[pair, 0], pairs[pair, 1]
            for row in range(pairs[pair, 2]):
                total = np.float32(0)
                for column in range(vectors.shape[2]):
                    total += vectors[group, left + row, column] * vectors[group, right + row, column]
                inner[group, pair, row], by_inner[group, pair, row] = total, 0


@float_kernel
def _inner_gradients(vectors: np.ndarray, pairs: np.ndarray, by_inner: np.ndarray, gradients: np.ndarray) -> None:
    """Every part has a square, which comes before its other pairs and so starts its gradient."""
    for group in range(len(vectors)):
        for pair in range(len(pairs)):
            left, right = pairs[pair, 0], pairs[pair, 1]
            for row in range(pairs[pair, 2]):
                factor = by_inner[group, pair, row]
                if left == right:
                    for column in range(vectors.shape[2]):
                        gradients[group, left + row, column] = factor * vectors[group, left + row, column]
                    continue
                for column in range(vectors.shape[2]):
                    gradients[group, left + row, column] += factor * vectors[group, right + row, column]
                for column in range(vectors.shape[2]):
                    gradients[group, right + row, column] += factor * vectors[group, left + row, column]


@float_kernel
def _differentiate(
    dots: np.ndarray,
    inner: np.ndarray,
    by_inner: np.ndarray,
    halves: np.ndarray,
    bounds: np.ndarray,
    term_weights: np.ndarray,
    sharpness: np.float32,
    seen: np.ndarray,
    weights: np.ndarray,
    item_offsets: np.ndarray,
    offsets: np.ndarray,
    losses: np.ndarray,
    by_item_offset: np.ndarray,
    by_offset: np.ndarray,
    line: np.ndarray,
    products: np.ndarray,
    column_scales: np.ndarray,
    column_totals: np.ndarray,
) -> None:
    """Replaces `dots` by the gradient by them. A square's entry in `by_inner` is twice the gradient by it."""
    zero, one, tiny, count = np.float32(0), np.float32(1), np.float32(TINY), seen.shape[2]
    for group in range(len(seen)):
        for term in range(len(term_weights)):
            for column in range(count):
                square = tiny
                for half in range(bounds[term], bounds[term + 1]):
                    square += inner[group, halves[half, _NEGATIVE], column]
                column_scales[term, column], column_totals[term, column] = one / np.sqrt(square), zero
        for row in range(seen.shape[1]):
            offset_row, by_offset_row = row if offsets.shape[1] > 1 else 0, row if by_offset.shape[1] > 1 else 0
            for product in range(len(dots)):
                for column in range(count):
                    products[product, column], dots[product, group, row, column] = dots[product, group, row, column], 0
            for term in range(len(term_weights)):
                user_square, item_square, positive = tiny, tiny, zero
                for half in range(bounds[term], bounds[term + 1]):
                    user_square += inner[group, halves[half, _USER], row]
                    item_square += inner[group, halves[half, _ITEM], row]
                    positive += inner[group, halves[half, _POSITIVE], row]
                    product, first = halves[half, _PRODUCT], half == bounds[term]
                    for column in range(count):
                        line[0, column] = products[product, column] + (zero if first else line[0, column])
                scale = sharpness / np.sqrt(user_square)
                positive_scale = scale / np.sqrt(item_square)
                positive *= positive_scale
                top = own = positive + item_offsets[group, row]
                # line[0] becomes the cosines over the temperature, and line[1] the logits and then their exponentials.
                for column in range(count):
                    line[0, column] *= scale * column_scales[term, column]
                for column in range(count):
                    logit = line[0, column] + offsets[group, offset_row, column]
                    line[1, column] = logit = np.float32(MASKED) if seen[group, row, column] else logit
                    top = maximum(top, logit)  # type: ignore[call-arg]
                rest = zero
                for column in range(count):
                    line[1, column] = share = exp_nonpositive(line[1, column] - top)
                    rest += share
                total = rest + exp_nonpositive(own - top)
                losses[group, row] += term_weights[term] * (np.log(total) + (top - own))
                to_pull = term_weights[term] * weights[group, row] / total
                by_positive = -to_pull * rest
                by_item_offset[group, row] += by_positive
                # A logit z has dz/dv = −z·v/|v|² through the norm of either of its vectors.
                through_user = by_positive * positive
                for column in range(count):
                    pull = to_pull * line[1, column]
                    through_user += pull * line[0, column]
                    column_totals[term, column] += pull * line[0, column]
                    by_offset[group, by_offset_row, column] += pull
                for half in range(bounds[term], bounds[term + 1]):
                    by_inner[group, halves[half, _USER], row] -= through_user / user_square
                    by_inner[group, halves[half, _ITEM], row] -= by_positive * positive / item_square
                    by_inner[group, halves[half, _POSITIVE], row] += by_positive * positive_scale
                    product = halves[half, _PRODUCT]
                    for column in range(count):
                        dots[product, group, row, column] += (
                            to_pull * scale * line[1, column] * column_scales[term, column]
                        )
        for term in range(len(term_weights)):
            for half in range(bounds[term], bounds[term + 1]):
                for column in range(count):
                    through = column_totals[term, column] * column_scales[term, column] * column_scales[term, column]
                    by_inner[group, halves[half, _NEGATIVE], column] -= through
