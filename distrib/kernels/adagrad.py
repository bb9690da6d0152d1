"""Row-wise Adagrad: a row's accumulator adds up its mean squared gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-8


class Update(NamedTuple):
    weights: Tensor  # [rows, dim]
    accumulators: Tensor  # [rows]
    rate: float
    ids: Tensor  # [n]
    gradients: Sequence[Tensor]  # [n, dim] in all: the parts are added up in turn


def slots_of(ids: Tensor, scratch: Tensor) -> Tensor:
    """For each id, one of the places where it occurs, the same for all its repeats. `scratch` has an int32 a row.

    Whichever write wins will do, so this needs neither a sort nor a shape that depends on the ids.
    """
    scratch.index_put_((ids,), torch.arange(len(ids), dtype=torch.int32, device=ids.device))
    return scratch.index_select(0, ids)


def sum_into_slots(slots: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    """[n, dim]: an id's whole gradient at its slot, and zeros at its other places."""
    totals = gradients[0].new_zeros(len(slots), gradients[0].shape[1])
    for own, part in zip(slots.split([len(part) for part in gradients]), gradients, strict=True):
        totals.index_add_(0, own, part)
    return totals


def new_rows(updates: Sequence[Update], slots: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The weights and accumulators to write at each update's ids. Repeats of an id get equal values."""
    found = []
    for update, own in zip(updates, slots, strict=True):
        gradients = sum_into_slots(own, update.gradients).index_select(0, own)
        accumulators = update.accumulators.index_select(0, update.ids) + gradients.square().mean(1)
        steps = update.rate / (accumulators.sqrt() + EPSILON)
        found.append((update.weights.index_select(0, update.ids) - steps.unsqueeze(1) * gradients, accumulators))
    return found
