"""What a signal declares. Its part of the score is an inner product or a few pair terms, so the top k stays exact."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.models.backbones.backbone import VectorSource
from distrib.models.batch import Batch, Draw
from distrib.models.losses import SoftmaxLoss
from distrib.models.needs import Sizes
from distrib.models.scoring import Pick, Read
from distrib.models.sequences import Sequences
from distrib.models.signals.history_rows import HistoryRows


class Term(NamedTuple):
    """One value of a signal for a user and an item, and its weight until held-out rows say otherwise."""

    name: str
    returning: float = 0.0
    visiting: float = 0.0  # for a user with rows that the model has not seen, and under split=last
    untimed: float = 0.0  # on a log without times
    prior_hits: float = 50  # how many hits the weight that it had counts as, in a fit
    # Among items that the fit saw few of, such as one category's, a negative weight would list the worst first.
    is_positive: bool = False


class Signal(torch.nn.Module):
    """Subclass one of the three forms below. Its parameters are trained as dense ones."""

    name: ClassVar[str]
    terms: tuple[Term, ...]
    needs_times: ClassVar[bool] = False
    # Whether its users' side also runs on NumPy arrays; see arrays.py. One user's request is faster if all do.
    takes_arrays: ClassVar[bool] = False

    def __init__(self, method: Any) -> None:
        super().__init__()
        self.options = method.options
        self.history: History = method.history
        # In seconds, or None where times are not read.
        self.time_scale: float | None = self.options.time_scale if method.reads_times else None
        self.sequences: Sequences = method.sequences

    @classmethod
    def applies(cls, history: History) -> bool:
        """Whether the log has what it needs."""
        return True

    def tables(self) -> dict[str, int]:
        """The numbers of rows of any embedding tables that it has besides the method's `item`."""
        return {}

    def lookups(self, sizes: Sizes) -> dict[str, int]:
        """By table, the ids that it draws in a step."""
        return {}

    def draw(self, rows: Rows, drawn: Mapping[str, Any]) -> Draw:
        """What its loss needs besides `drawn`, which is the method's and the earlier signals'."""
        return {}

    def loss(self, batch: Batch) -> Tensor | None:
        return None

    def reset(self) -> None:
        """Forgets whatever it has worked out from the tables, which may have been trained since."""

    def refine(self, sources: Mapping[str, VectorSource]) -> Mapping[str, VectorSource]:
        """The vectors by item that it adds or replaces for ranking, made from the tables'."""
        return {}


class ItemSignal(Signal):
    """Values that are the same for every user."""

    takes_arrays = True

    def of_items(self) -> np.ndarray:
        """[items, terms] float32, by item code. The last row also stands for every later code."""
        raise NotImplementedError


class VectorSignal(Signal):
    """One term: the inner product of a vector of the user's and a vector of the item's."""

    # The name of an earlier signal whose items' vectors it uses, so that ranking pays for them once.
    shares: ClassVar[str | None] = None
    # The tables that it reads for a history's items.
    reads: ClassVar[tuple[str, ...]] = ()

    def width(self) -> int:
        return self.options.dim

    def item_vectors(self, read: Read, items: np.ndarray) -> Tensor:
        """[items, width]"""
        raise NotImplementedError

    def user_vectors(self, pick: Pick, rows: HistoryRows) -> Tensor:
        """[users, width]"""
        raise NotImplementedError


class Pairs(NamedTuple):
    """A few items of each user [users, M], or one for each row of the histories [rows]. The item −1 pads."""

    items: Tensor
    values: Tensor  # [*shape of the items, one or more terms]. Repeats of an item add up.


class PairSignal(Signal):
    """Values that are 0 for all but a few of a user's items."""

    def pairs(self, rows: HistoryRows) -> list[Pairs]:
        """All its terms, in order."""
        raise NotImplementedError


def mean_of_some(loss: SoftmaxLoss, batch: Batch, some: slice, counts: Tensor, temperature: float) -> Tensor:
    """Of a softmax for `some` of each group's rows, where `counts` is 1, against the negatives of the method's draw."""
    offsets = batch["offsets"]
    part = dataclasses.replace(batch, weights=batch.weights[:, some] * counts, drawn={"seen": batch["seen"][:, some]})
    return loss.mean(part, temperature, negative_offsets=offsets[:, some] if offsets.shape[1] > 1 else offsets)
