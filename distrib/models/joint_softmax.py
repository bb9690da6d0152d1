"""A weighted sum of cosine softmax losses on concatenated vectors.

The dot product of two concatenations is the sum of their parts' dot products, so terms that share parts share their
matrix products. On the CPU one kernel gives the loss and its gradients together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import gather
from distrib.kernels.joint_softmax_kernel import loss_and_gradients
from distrib.models.batch import Batch
from distrib.models.losses import dot, inverse_norm

# The vectors of some drawn ids in a table: (table, ids).
Part = tuple[str, str]

# Their buffers then stay in the CPU's cache.
_GROUPS_AT_ONCE = 4


class Term(NamedTuple):
    """weight × SM(user, item) against the negatives, each the concatenation of its parts."""

    weight: float
    user: tuple[Part, ...]
    item: tuple[Part, ...]
    negative: tuple[Part, ...]


PLAIN = Term(1.0, user=(("user", "user"),), item=(("item", "item"),), negative=(("item", "negative"),))


@dataclass(frozen=True, eq=False)
class _Plan:
    """The distinct parts and products, and which of them each term adds up."""

    users: list[Part]
    items: list[Part]
    negatives: list[Part]
    pairs: np.ndarray  # [L, 2]: (user, item)
    products: np.ndarray  # [M, 2]: (user, negative)
    halves: np.ndarray  # [H, 5]: (user, item, negative, pair, product), term after term
    bounds: np.ndarray  # [T + 1]: each term's range of `halves`
    weights: np.ndarray  # [T]

    @property
    def parts(self) -> list[Part]:
        return self.users + self.items + self.negatives


def joint_softmax(batch: Batch, terms: Sequence[Term], temperature: float) -> Tensor:
    """This rank's part of the batch's mean. The batch has `seen`, and all parts have one width."""
    plan = _plan(tuple(term for term in terms if term.weight))
    names = list(dict.fromkeys(table for table, _ in plan.parts))
    tables = [batch.tables[name] for name in names]
    if not tables[0].is_cpu or tables[0].dtype != torch.float32:
        return _with_tensors(batch, plan, temperature)
    reads = [(names.index(table), batch.places(table, ids)) for table, ids in plan.parts]
    return _Fused.apply(plan, reads, batch["seen"], batch.weights, temperature, *tables)


@cache
def _plan(terms: tuple[Term, ...]) -> _Plan:
    found: list[dict[Any, int]] = [{} for _ in range(5)]

    def number(kind: int, key: Any) -> int:
        return found[kind].setdefault(key, len(found[kind]))

    halves = []
    for term in terms:
        for parts in zip(term.user, term.item, term.negative, strict=True):
            user, item, negative = (number(kind, part) for kind, part in enumerate(parts))
            halves.append([user, item, negative, number(3, (user, item)), number(4, (user, negative))])
    users, items, negatives, pairs, products = map(list, found)
    bounds, weights = np.cumsum([0, *(len(term.user) for term in terms)]), [term.weight for term in terms]
    return _Plan(
        users, items, negatives, np.array(pairs), np.array(products), np.array(halves), bounds, np.array(weights, "f")
    )


@cache
def _on_device(plan: _Plan, device: torch.device, dtype: torch.dtype) -> tuple[list[Tensor], Tensor]:
    """For each column of `halves`, the matrix [T, distinct] that adds up each term's halves; and the weights."""
    sums = [np.add.reduceat(np.eye(column.max() + 1)[column], plan.bounds[:-1]) for column in plan.halves.T]
    return [torch.tensor(each).to(device, dtype) for each in sums], torch.tensor(plan.weights).to(device, dtype)


def _with_tensors(batch: Batch, plan: _Plan, temperature: float) -> Tensor:
    """All terms at once, since a GPU's time here goes into launching kernels."""
    users, items, negatives = (
        [batch.vectors(*part) for part in parts] for parts in (plan.users, plan.items, plan.negatives)
    )
    stacks = [torch.stack(vectors) for vectors in (users, items, negatives)]
    distinct = [
        *(dot(stack, stack) for stack in stacks),
        torch.stack([dot(users[user], items[item]) for user, item in plan.pairs]),
        torch.stack([users[user] @ negatives[negative].mT for user, negative in plan.products]),
    ]
    sums, weights = _on_device(plan, users[0].device, users[0].dtype)
    uu, ii, jj, ui, uj = (torch.tensordot(adding, each, dims=1) for adding, each in zip(sums, distinct, strict=True))
    scale = inverse_norm(uu) / temperature  # [T, G, g]
    others = (uj * scale.unsqueeze(3) * inverse_norm(jj).unsqueeze(2)).masked_fill(batch["seen"], -torch.inf)
    logits = torch.cat([(ui * scale * inverse_norm(ii)).unsqueeze(3), others], dim=3)
    return batch.mean(torch.tensordot(-weights, logits.log_softmax(3)[..., 0], dims=1))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        plan: _Plan,
        reads: list[tuple[int, Tensor]],
        seen: Tensor,
        weights: Tensor,
        temperature: float,
        *tables: Tensor,
    ) -> Tensor:
        rows, totals = [gather.array_of(table) for table in tables], [np.zeros(table.shape, "f") for table in tables]
        places = [(table, gather.array_of(each)) for table, each in reads]
        masks, row_weights, loss = gather.array_of(seen).view(np.uint8), gather.array_of(weights), 0.0
        work = None
        for start in range(0, len(masks), _GROUPS_AT_ONCE):
            groups = slice(start, start + _GROUPS_AT_ONCE)
            if work is None or len(masks) - start < _GROUPS_AT_ONCE:
                work = _Work(plan, masks[groups].shape, rows[0].shape[1])
            for (table, each), vectors in zip(places, work.vectors, strict=True):
                gather.copy_rows(rows[table], each[groups].ravel(), vectors)
            loss += work.run(masks[groups], row_weights[groups], temperature)
            for (table, each), gradients in zip(places, work.gradients, strict=True):
                gather.add_rows(totals[table], each[groups].ravel(), gradients)
        ctx.totals = totals
        return torch.tensor(loss)

    @staticmethod
    def backward(ctx: Any, by_loss: Tensor) -> tuple[Tensor | None, ...]:
        totals, ctx.totals = map(torch.from_numpy, ctx.totals), None
        return *[None] * 5, *(totals if by_loss.item() == 1 else (total * by_loss for total in totals))


class _Work:
    """Buffers for a few groups. Each holds values at [0] and the loss's gradient by them at [1]."""

    def __init__(self, plan: _Plan, shape: tuple[int, ...], dim: int) -> None:
        groups, size, count = shape
        self._plan = plan
        self._arrays = users, items, negatives, _ = [
            np.empty((2, len(plan.users), groups, size, dim), "f"),
            np.empty((2, len(plan.items), groups, size, dim), "f"),
            np.empty((2, len(plan.negatives), groups, count, dim), "f"),
            np.empty((2, len(plan.products), groups, size, count), "f"),
        ]
        self.vectors, self.gradients = (
            [part.reshape(-1, dim) for array in (users, items, negatives) for part in array[which]] for which in (0, 1)
        )
        u, j, uj = (self._arrays[which] for which in (0, 2, 3))
        self._factors = [
            [torch.from_numpy(each) for each in (*u[:, user], *j[:, negative], *uj[:, product])]
            for product, (user, negative) in enumerate(plan.products)
        ]
        self._by_row = np.empty((2, 3, len(plan.halves)), "f")
        self._by_column = np.empty((2, len(plan.weights), count), "f")
        self._logits = np.empty((2, count), "f")

    def run(self, seen: np.ndarray, weights: np.ndarray, temperature: float) -> float:
        plan = self._plan
        for users, _, negatives, _, dots, _ in self._factors:
            torch.bmm(users, negatives.mT, out=dots)
        layout, scratch = (
            (plan.pairs, plan.halves, plan.bounds, plan.weights),
            (self._by_row, self._by_column, self._logits),
        )
        loss = loss_and_gradients(*self._arrays, seen, weights, np.float32(1 / temperature), *layout, *scratch)
        for users, by_user, negatives, by_negative, _, by_dot in self._factors:
            by_user.baddbmm_(by_dot, negatives)
            by_negative.baddbmm_(by_dot.mT, users)
        return loss
