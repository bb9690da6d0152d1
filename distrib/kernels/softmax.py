"""The one softmax: a weighted sum of cosine softmax losses over a group's shared negatives.

A vector may be a concatenation. The dot product of two concatenations is the sum of their parts' dot products, so
terms that share parts share their products.
"""

# The compiler cannot follow a nested function's annotations if they are evaluated.
from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Keeps the cosine of a zero vector finite.
TINY = 1e-24
MASKED = -1e30


class Term(NamedTuple):
    """weight × SM(user, item, negatives). Each is the concatenation of the parts with these numbers."""

    weight: float
    user: tuple[int, ...]  # parts [G, g, D]
    item: tuple[int, ...]  # parts [G, g, D]
    negatives: tuple[int, ...]  # parts [G, N, D]


class Logits(NamedTuple):
    """A logit is cosine / temperature + offset. A seen negative has none."""

    temperature: float
    seen: Tensor  # [G, g, N]
    item_offsets: Tensor  # [G, g]
    negative_offsets: Tensor  # [G, g or 1, N]


def losses(parts: Sequence[Tensor], terms: Sequence[Term], logits: Logits) -> Tensor:
    """[G, g]"""
    shared: dict[tuple[int, int, bool], Tensor] = {}

    def dots(lefts: tuple[int, ...], rights: tuple[int, ...], crossed: bool = False) -> Tensor:
        found = []
        for left, right in zip(lefts, rights, strict=True):
            if (left, right, crossed) not in shared:
                a, b = parts[left], parts[right]
                shared[left, right, crossed] = a @ b.mT if crossed else (a * b).sum(-1)
            found.append(shared[left, right, crossed])
        return sum(found[1:], found[0])

    def loss(term: Term) -> Tensor:
        by_user, by_item, by_negative = ((dots(vector, vector) + TINY).rsqrt() for vector in term[1:])
        by_user = by_user / logits.temperature
        positive = dots(term.user, term.item) * by_user * by_item + logits.item_offsets
        rivals = dots(term.user, term.negatives, crossed=True) * by_user.unsqueeze(2) * by_negative.unsqueeze(1)
        rivals = (rivals + logits.negative_offsets.clamp(min=MASKED)).masked_fill(logits.seen, MASKED)
        return term.weight * (torch.logaddexp(positive, rivals.logsumexp(2)) - positive)

    return sum(map(loss, terms[1:]), loss(terms[0]))
