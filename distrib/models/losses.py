"""The two ranking losses."""

# The compiler cannot follow a nested function's annotations if they are evaluated.
from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from distrib.kernels import gather
from distrib.kernels import softmax as tensor_form
from distrib.kernels.cpu import softmax as numba_form
from distrib.kernels.forms import use_numba
from distrib.kernels.gather import Picked
from distrib.kernels.softmax import TINY, Logits, Term
from distrib.models.batch import Batch

Segment = Tensor | Picked
# A tuple is the concatenation of its parts. They may differ in width.
Vectors = Segment | tuple[Segment, ...]


def bpr(scores: Tensor, unseen: Tensor) -> Tensor:
    """−log σ(positive − negative) [G, g], a mean over the K negatives. Scores [G, g, 1 + K] have the positive first."""
    positive, negatives = scores.split([1, unseen.shape[-1]], -1)
    return (softplus(negatives - positive) * unseen).mean(-1)


def softmax(users: Vectors, items: Vectors, negatives: Vectors) -> SoftmaxLoss:
    """SM on cosines, for users and items [G, g, D] against each group's negatives [G, N, D], but the `seen` ones."""
    return SoftmaxLoss(((1.0, _parts(users), _parts(items), _parts(negatives)),))


@dataclass(frozen=True)
class SoftmaxLoss:
    """A weighted sum of softmax terms. They are computed together, so those that share vectors share products."""

    terms: tuple[tuple[float, tuple[Segment, ...], tuple[Segment, ...], tuple[Segment, ...]], ...]

    def __add__(self, other: SoftmaxLoss) -> SoftmaxLoss:
        return SoftmaxLoss(self.terms + other.terms)

    def __rmul__(self, factor: float) -> SoftmaxLoss:
        return SoftmaxLoss(tuple((factor * term[0], *term[1:]) for term in self.terms if factor))

    def mean(
        self,
        batch: Batch,
        temperature: float,
        *,
        item_offsets: Tensor | None = None,
        negative_offsets: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        """This rank's part of the batch's mean.

        The offsets are added to the logits: [G, g] for the positives, and [G, N] or [G, g, N] for the negatives, where
        −inf leaves one out.
        `weights` [G, g] stand in for the batch's own, and get no gradient.
        """
        logits = _logits(batch, temperature, self._num_negatives(), item_offsets, negative_offsets)
        return self._compute(logits, batch.weights if weights is None else weights.detach())[0]

    def of_rows(self, batch: Batch, temperature: float) -> Tensor:
        """Each row's loss [G, g], with no gradient."""
        return self._compute(_logits(batch, temperature, self._num_negatives(), None, None), batch.weights)[1].detach()

    def _num_negatives(self) -> int:
        negatives = self.terms[0][3][0]
        return (negatives.places if isinstance(negatives, Picked) else negatives).shape[1]

    def _compute(self, logits: Logits, weights: Tensor) -> tuple[Tensor, Tensor]:
        parts: list = []

        def number(part: Segment) -> int:
            for place, known in enumerate(parts):
                if known is part:
                    return place
            parts.append(part)
            return len(parts) - 1

        terms = tuple(
            Term(term[0], *[tuple([number(part) for part in own]) for own in term[1:]]) for term in self.terms
        )
        if use_numba(weights):
            return numba_form.weighted_sum([gather.picked(part) for part in parts], terms, logits, weights)
        losses = tensor_form.losses(parts, terms, logits)
        return (losses * weights).sum(), losses


def _parts(vectors: Vectors) -> tuple[Segment, ...]:
    return (vectors,) if isinstance(vectors, (Tensor, Picked)) else vectors


def _logits(
    batch: Batch, temperature: float, count: int, of_items: Tensor | None, of_negatives: Tensor | None
) -> Logits:
    weights = batch.weights
    seen = batch["seen"] if "seen" in batch.drawn else weights.new_zeros((*weights.shape, count), dtype=torch.bool)
    of_items = torch.zeros_like(weights) if of_items is None else of_items.to(weights.dtype).expand_as(weights)
    of_negatives = weights.new_zeros(len(seen), count) if of_negatives is None else of_negatives.to(weights.dtype)
    return Logits(temperature, seen, of_items, of_negatives.reshape(len(seen), -1, count))


def dot(left: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.vecdot(left, right)


def inverse_norm(squares: Tensor) -> Tensor:
    return (squares + TINY).rsqrt()
