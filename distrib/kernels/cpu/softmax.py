"""The softmax loss and all its gradients in one pass, a group at a time on each thread."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distrib.errors import UserError
from distrib.kernels.cpu import gather, team
from distrib.kernels.cpu.ahead import SlowKernel
from distrib.kernels.cpu.cache_hints import ROWS_AHEAD, will_read
from distrib.kernels.cpu.jit import float_kernel, piece
from distrib.kernels.cpu.matrices import copy_bytes, multiply, padded
from distrib.kernels.cpu.vector_math import exp_nonpositive, maximum
from distrib.kernels.forms import array_of, with_gradients
from distrib.kernels.gather import Picked
from distrib.kernels.softmax import MASKED, TINY, Logits, Term

Shape = tuple[int, ...]

# A thread's gradients are added up while they are still in its cache.
_BYTES_A_TASK = 1 << 20
_USER, _ITEM, _NEGATIVE, _POSITIVE, _PRODUCT = range(5)


def weighted_sum(
    parts: Sequence[Picked], terms: tuple[Term, ...], logits: Logits, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Σ weights × losses, and the losses [G, g], which carry no gradient."""
    tables = list({id(part.rows): part.rows for part in parts}.values())
    owners = tuple(next(number for number, table in enumerate(tables) if table is part.rows) for part in parts)
    shapes, dim = tuple((*part.places.shape, part.rows.shape[1]) for part in parts), max(t.shape[1] for t in tables)
    _check_shapes(terms, shapes, weights.shape, logits.seen.shape, logits.negative_offsets.shape)
    # Zeros change no product or norm.
    tables = [table if table.shape[1] == dim else pad(table, (0, dim - table.shape[1])) for table in tables]
    work = _work_for(
        terms, owners, tuple(own[1] for own in shapes), dim, len(weights), team.size(), threading.get_ident()
    )
    places = np.concatenate([parts[part].places.numpy() for part in work.order], axis=1)
    rows = [array_of(table.float()) for table in tables]
    totals = [np.empty(table.shape, np.float32) for table in tables]
    addresses = places * (4 * dim) + np.array([table.ctypes.data for table in rows]).take(work.tables)
    given = [array_of(each) for each in (logits.seen.view(torch.uint8), weights, *logits[2:])]
    # Where the negatives' offsets need no gradient, a line for each group takes it and stays in the cache.
    offsets_shape = given[3].shape if logits.negative_offsets.requires_grad else given[3][:, :1].shape
    losses, *by_offsets = found = [np.zeros(own, np.float32) for own in (weights.shape, weights.shape, offsets_shape)]
    shared = addresses, dim, np.float32(1 / logits.temperature), *work.layout, *given, *found

    def differentiate(start: int, scratch: tuple[np.ndarray, ...]) -> None:
        _pass(start, min(start + work.groups_a_task, len(places)), *shared, *scratch)

    def scatter(first: int, total: np.ndarray, span: tuple[int, int], low: int, high: int) -> None:
        if not first:
            total[low:high] = 0
        gather.add_rows(total, places[first : first + len(work.gradients)], work.gradients, *span, low, high)

    for first in range(0, len(places), len(work.gradients)):
        team.run(differentiate, list(zip(range(first, len(places), work.groups_a_task), work.scratch, strict=False)))
        scatters = [
            (first, total, span, *part)
            for total, span in zip(totals, work.spans, strict=True)
            for part in team.ranges(len(total), work.gradients.size, among=len(totals))
        ]
        team.run(scatter, scatters, work.gradients.size)
    value = np.asarray((losses * given[1]).sum())
    return with_gradients(value, [*totals, *by_offsets], [*tables, *logits[2:]]), torch.from_numpy(losses)


@lru_cache(maxsize=16)
def _check_shapes(terms: tuple[Term, ...], parts: tuple[Shape, ...], rows: Shape, seen: Shape, offsets: Shape) -> None:
    """The kernel checks no bounds."""
    (groups, size), count = rows, parts[terms[0].negatives[0]][1]
    for term in terms:
        found = [[parts[part] for part in own] for own in term[1:]]
        if found != [[(groups, length, own[-1]) for own in found[0]] for length in (size, size, count)]:
            raise UserError(
                f"softmax takes users and items [{groups}, {size}, D] and negatives [{groups}, {count}, D], with the "
                f"same parts in each; it was given {', '.join(map(str, found))}"
            )
    if seen != (groups, size, count) or offsets not in (seen, (groups, 1, count)):
        raise UserError(f"softmax needs `seen` and offsets of {[groups, size, count]}, not {[*seen]} and {[*offsets]}")


class _Work:
    """Where things are in a group's block of vectors, which has the parts table after table; and the buffers."""

    def __init__(
        self,
        terms: tuple[Term, ...],
        owners: tuple[int, ...],
        lengths: tuple[int, ...],
        dim: int,
        num_groups: int,
        num_threads: int,
        caller: int,
    ) -> None:
        self.order = np.argsort(owners, kind="stable").tolist()
        self.tables = np.sort(np.repeat(owners, lengths))
        starts = dict(zip(self.order, np.cumsum([0, *(lengths[part] for part in self.order)]), strict=False))
        self.spans = list(pairwise(self.tables.searchsorted(np.arange(max(owners) + 2)).tolist()))
        pairs: dict[tuple[int, int], int] = {}
        products: dict[tuple[int, int], int] = {}
        # For each part of each term: the numbers of its three squares and u·i among the pairs, and of its product.
        halves = [
            [pairs.setdefault(pair, len(pairs)) for pair in ((u, u), (i, i), (j, j), (u, i))]
            + [products.setdefault((u, j), len(products))]
            for term in terms
            for u, i, j in zip(term.user, term.item, term.negatives, strict=True)
        ]
        self.layout = (
            np.array([(starts[a], starts[b], lengths[a]) for a, b in pairs]),
            np.array([(starts[u], starts[j]) for u, j in products]),
            np.array(halves),
            np.cumsum([0, *(len(term.user) for term in terms)]),
            np.array([term.weight for term in terms], np.float32),
        )
        block, size, count = len(self.tables), lengths[terms[0].user[0]], lengths[terms[0].negatives[0]]
        self.groups_a_task = min(max(1, _BYTES_A_TASK // (4 * block * dim)), -(-num_groups // num_threads))
        num_tasks = min(num_threads, -(-num_groups // self.groups_a_task))
        self.gradients = padded(num_tasks * self.groups_a_task, block, dim)
        shapes = [(block, dim), (dim, count), (len(products) * size, count), *[(len(pairs), max(size, count))] * 2]
        shapes += [(rows, count) for rows in (2, len(products), len(terms), len(terms))]
        self.scratch = [
            (own.reshape(-1, own.shape[2]), *(padded(*shape) for shape in shapes))
            for own in np.split(self.gradients, num_tasks)
        ]


# Kept from step to step, for each calling thread.
_work_for = lru_cache(maxsize=4)(_Work)


@float_kernel
def _pass(
    first: int, stop: int, addresses: np.ndarray, dim: int, inverse_temperature: np.float32, *arrays: np.ndarray
) -> None:
    """Fills `gradients` with a block for each of those groups. `addresses` are those of their vectors."""
    pairs, factors, halves, bounds, term_weights, seen, weights, item_offsets, offsets = arrays[:9]
    losses, by_item_offset, by_offset, gradients, vectors, transposed, dots, inner, by_inner = arrays[9:18]
    line, products, column_scales, column_totals = arrays[18:]
    size, count = seen.shape[1], seen.shape[2]
    for group in range(first, stop):
        for row in range(len(vectors)):
            will_read(addresses[group, min(row + ROWS_AHEAD, len(vectors) - 1)], 0, 4 * dim)
            copy_bytes(np.int64(vectors.ctypes.data) + row * vectors.strides[0], addresses[group, row], 4 * dim)  # type: ignore[call-arg]
        for product in range(len(factors)):
            users, negatives = factors[product, 0], factors[product, 1]
            if not product or negatives != factors[product - 1, 1]:
                for column in range(dim):
                    for row in range(count):
                        transposed[column, row] = vectors[np.uint64(negatives + row), column]
            multiply((dots, product * size), (vectors, users), (transposed, 0), (size, dim), False, False)  # type: ignore[call-arg]
        _inner_products(vectors, pairs, inner, by_inner)
        _differentiate(
            group,
            dots,
            inner,
            by_inner,
            halves,
            bounds,
            term_weights,
            inverse_temperature,
            seen,
            weights,
            item_offsets,
            offsets,
            losses,
            by_item_offset,
            by_offset,
            line,
            products,
            column_scales,
            column_totals,
        )
        block = (group - first) * len(vectors)
        _inner_gradients(vectors, pairs, by_inner, gradients, block)
        for turn in range(2 * len(factors)):
            # By the users, and then by the negatives.
            product, is_transposed = turn // 2, turn % 2
            target, other = (
                (gradients, block + factors[product, is_transposed]),
                (vectors, factors[product, 1 - is_transposed]),
            )
            shape = (count, size) if is_transposed else (size, count)
            multiply(target, (dots, product * size), other, shape, is_transposed == 1, True)  # type: ignore[call-arg]


@piece
def _inner_products(vectors: np.ndarray, pairs: np.ndarray, inner: np.ndarray, by_inner: np.ndarray) -> None:
    for pair in range(len(pairs)):
        left, right = pairs[pair, 0], pairs[pair, 1]
        for row in range(pairs[pair, 2]):
            total = np.float32(0)
            for column in range(vectors.shape[1]):
                total += vectors[left + row, column] * vectors[right + row, column]
            inner[pair, row], by_inner[pair, row] = total, 0


@piece
def _inner_gradients(
    vectors: np.ndarray, pairs: np.ndarray, by_inner: np.ndarray, gradients: np.ndarray, block: int
) -> None:
    """Every part has a square, which comes before its other pairs and so starts its gradient."""
    for pair in range(len(pairs)):
        is_square = pairs[pair, 0] == pairs[pair, 1]
        for side in range(1 if is_square else 2):
            target, source = block + pairs[pair, side], pairs[pair, 1 - side]
            for row in range(pairs[pair, 2]):
                factor = by_inner[pair, row]
                for column in range(vectors.shape[1]):
                    before = np.float32(0) if is_square else gradients[target + row, column]
                    gradients[target + row, column] = before + factor * vectors[source + row, column]


@piece
def _differentiate(
    group: int,
    dots: np.ndarray,
    inner: np.ndarray,
    by_inner: np.ndarray,
    halves: np.ndarray,
    bounds: np.ndarray,
    term_weights: np.ndarray,
    inverse_temperature: np.float32,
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
    zero, one, tiny, (_, size, count) = np.float32(0), np.float32(1), np.float32(TINY), seen.shape
    for term in range(len(term_weights)):
        for column in range(count):
            square = tiny
            for half in range(bounds[term], bounds[term + 1]):
                square += inner[halves[half, _NEGATIVE], column]
            column_scales[term, column], column_totals[term, column] = one / np.sqrt(square), zero
    for row in range(size):
        offset_row, by_offset_row = row if offsets.shape[1] > 1 else 0, row if by_offset.shape[1] > 1 else 0
        for product in range(len(products)):
            for column in range(count):
                products[product, column], dots[product * size + row, column] = dots[product * size + row, column], 0
        for term in range(len(term_weights)):
            user_square, item_square, positive = tiny, tiny, zero
            for half in range(bounds[term], bounds[term + 1]):
                user_square += inner[halves[half, _USER], row]
                item_square += inner[halves[half, _ITEM], row]
                positive += inner[halves[half, _POSITIVE], row]
                product, first = halves[half, _PRODUCT], half == bounds[term]
                for column in range(count):
                    line[0, column] = products[product, column] + (zero if first else line[0, column])
            scale = inverse_temperature / np.sqrt(user_square)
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
                by_inner[halves[half, _USER], row] -= through_user / user_square
                by_inner[halves[half, _ITEM], row] -= by_positive * positive / item_square
                by_inner[halves[half, _POSITIVE], row] += by_positive * positive_scale
                product = halves[half, _PRODUCT]
                for column in range(count):
                    dots[product * size + row, column] += (
                        to_pull * scale * line[1, column] * column_scales[term, column]
                    )
    for term in range(len(term_weights)):
        for half in range(bounds[term], bounds[term + 1]):
            for column in range(count):
                through = column_totals[term, column] * column_scales[term, column] * column_scales[term, column]
                by_inner[halves[half, _NEGATIVE], column] -= through


def _example() -> None:
    part, ones = Picked(torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int64)), torch.ones(1, 1, 1)
    weighted_sum([part], (Term(1.0, (0,), (0,), (0,)),), Logits(1.0, ones.bool(), ones[0], ones), ones[0])


SLOW = SlowKernel(_pass, _example)
