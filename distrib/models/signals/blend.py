"""The score as a weighted sum of signals. Ranking, fitting the weights, exports and explanations all follow from here.

A term's weight is linear in a few traits of the user, with one set of weights for each kind of user. What a visitor
does next follows from their latest row far more, and from the trend far less, than what a returning user does.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from distrib.data.history import History
from distrib.data.sharing import Sharing
from distrib.kernels.index import Index
from distrib.models.scoring import ItemTerms, PairTerms, Pick, Read, ReadAt
from distrib.models.signals import counts
from distrib.models.signals.arrays import Array, at_least, at_most, floats, library_of, like
from distrib.models.signals.counts import Counts
from distrib.models.signals.history_rows import HistoryRows
from distrib.models.signals.signal import ItemSignal, Pairs, PairSignal, Signal, VectorSignal

KINDS = RETURNING, VISITING = "returning", "visiting"
TRAITS = "base", "length", "popularity", "age", "burst"
# An item's own values are columns of its vector, divided by this to be of the size of the others.
_COLUMN_SCALE = 8.0
_TYPICAL_LENGTH, _TYPICAL_BURST, _LONGEST = 10, 3, 200
# In time scales: the age of a typical latest row, and how long before it a row is of the same burst.
_TYPICAL_AGE, _BURST = 25, 0.25

# By kind of user: the `weights` by term and trait, and the `hits` that they rest on.
Fitted = dict[str, dict[str, Any]]


class Blend(torch.nn.Module):
    weights: Tensor  # [kinds, traits, terms]
    _floors: Tensor

    def __init__(
        self, signals: Sequence[Signal], history: History, time_scale: float | None, without: set[str]
    ) -> None:
        """The terms that `without` names keep a weight of 0."""
        super().__init__()
        self._history, self._time_scale, self._is_per_user = history, time_scale, history.dataset.is_per_user
        self._vector_signals = [each for each in signals if isinstance(each, VectorSignal)]
        self._item_signals = [each for each in signals if isinstance(each, ItemSignal)]
        self._pair_signals = [each for each in signals if isinstance(each, PairSignal)]
        self.signals = torch.nn.ModuleDict({each.name.replace(".", "_"): each for each in signals})
        in_order = [*self._vector_signals, *self._item_signals, *self._pair_signals]
        self.terms = [term for signal in in_order for term in signal.terms]
        self.signal_of_term = [signal.name.partition(".")[0] for signal in in_order for _ in signal.terms]
        self.is_used = torch.tensor([term.name not in without for term in self.terms])
        first = len(self._vector_signals)
        self._of_items = slice(first, first + sum(len(signal.terms) for signal in self._item_signals))
        floors = torch.tensor([0 if term.is_positive else -torch.inf for term in self.terms])
        self.register_buffer("_floors", floors, persistent=False)
        self.register_buffer("weights", self._default_weights() * self.is_used, persistent=False)
        self.hits = dict.fromkeys(KINDS, 0.0)
        self.counts: Counts | None = None
        self.takes_arrays = all(signal.takes_arrays for signal in signals)

    def __iter__(self) -> Iterator[Signal]:
        return iter(self.signals.values())  # type: ignore[arg-type]

    @property
    def width(self) -> int:
        """Of an item's vector."""
        spaces = sum(signal.width() for signal in self._vector_signals if not signal.shares)
        return spaces + self._of_items.stop - self._of_items.start

    @property
    def history_tables(self) -> list[str]:
        return sorted({table for signal in self._vector_signals for table in signal.reads})

    def fitted(self) -> Fitted:
        return {
            kind: {
                "hits": self.hits[kind],
                "weights": {
                    term.name: dict(zip(TRAITS, values, strict=True))
                    for term, values in zip(self.terms, own.T.tolist(), strict=True)
                },
            }
            for kind, own in zip(KINDS, self.weights, strict=True)
        }

    def load(self, fitted: Fitted) -> None:
        """A term or a trait that was not fitted has no weight."""
        for kind, own in zip(KINDS, self.weights, strict=True):
            self.hits[kind], stored = fitted[kind]["hits"], fitted[kind]["weights"]
            own.copy_(torch.tensor([[stored.get(term.name, {}).get(by, 0.0) for term in self.terms] for by in TRAITS]))

    def prepare(self, ranks: Sharing) -> None:
        """For scoring with the tables as they now are, and counts up to the history's end. All ranks call it."""
        for signal in self:
            signal.reset()
        self.counts = counts.brought_up(self.counts, list(self), self._history, ranks)

    def traits(self, rows: HistoryRows) -> Array:
        """[users, traits], each near 0 for a typical user but the first."""
        xp, lengths = library_of(rows.items), floats(rows.lengths)
        length = xp.log((at_most(lengths, _LONGEST) + 1) / _TYPICAL_LENGTH)
        popularity = rows.sums(self._popularity[rows.items]) / at_least(lengths, 1)
        age = burst = zeros = length * 0
        if scale := self._time_scale:
            age = xp.log((at_least(rows.latest_ages, 0) / scale + 1) / _TYPICAL_AGE) * ~rows.is_visiting
            in_burst = rows.ages - rows.latest_ages[rows.owners] < _BURST * scale
            burst = xp.log(at_most(at_least(rows.sums(floats(in_burst)), 1), _LONGEST) / _TYPICAL_BURST)
        return xp.concatenate([zeros + 1, length, popularity, age, burst]).reshape(len(TRAITS), rows.num_users).T

    def weights_of(self, rows: HistoryRows) -> Array:
        """[users, terms]"""
        xp, by_kind = library_of(rows.items), self.traits(rows) @ like(rows.items, self.weights)
        own = by_kind[0] if self._is_per_user else xp.where(rows.is_visiting[:, None], by_kind[1], by_kind[0])
        return xp.maximum(own, like(own, self._floors))

    def item_terms(self, read: Read, items: np.ndarray) -> ItemTerms:
        """The typical user's part of the items' own values is a bias, by which the top k can skip most items."""
        vectors, values = self._of(read, items)
        bias = (values * self.weights[0, 0, self._of_items]).sum(1)
        return ItemTerms(torch.cat([*vectors.values(), values / _COLUMN_SCALE], 1), bias=bias)

    def user_terms(self, pick: Pick, rows: HistoryRows) -> tuple[Array, list[PairTerms]]:
        weights, vectors = self.weights_of(rows), dict[str, Array]()
        for place, signal in enumerate(self._vector_signals):
            own, space = signal.user_vectors(pick, rows) * weights[:, place : place + 1], signal.shares or signal.name
            vectors[space] = vectors[space] + own if space in vectors else own
        beyond_bias = (weights[:, self._of_items] - like(weights, self.weights)[0, 0, self._of_items]) * _COLUMN_SCALE
        terms = []
        for at, (items, values) in self.pairs(rows):
            if items.ndim == 1:
                terms.append(PairTerms(rows.offsets, items, _weighted(values, weights[rows.owners, at])))
            else:
                offsets = library_of(items).arange(rows.num_users + 1, device=items.device) * items.shape[1]
                terms.append(PairTerms(offsets, items.flatten(), _weighted(values, weights[:, None, at]).flatten()))
        return library_of(weights).concatenate([*vectors.values(), beyond_bias], 1), terms

    def values(self, read_at: ReadAt, pick: Pick, rows: HistoryRows, items: np.ndarray) -> Tensor:
        """[users, C, terms]: each term for each user's distinct items, or −1. A score is these · `weights_of`."""
        distinct, places = np.unique(items.clip(min=0), return_inverse=True)
        vectors, own = self._of(lambda table: read_at(table, distinct), distinct)
        at, asked = (
            torch.from_numpy(each).view(items.shape).to(own.device) for each in (places, items.astype(np.int64))
        )
        found = own.new_zeros((len(self.terms), *items.shape))
        for space, of_items in vectors.items():
            sharing = [n for n, signal in enumerate(self._vector_signals) if space in (signal.name, signal.shares)]
            users = torch.stack([self._vector_signals[n].user_vectors(pick, rows) for n in sharing], 2)
            found[sharing] = (embedding(at, of_items) @ users).permute(2, 0, 1)
        found[self._of_items] = embedding(at, own).permute(2, 0, 1)
        for terms, pairs in self.pairs(rows):
            found[terms] = _values_at(pairs, rows, asked).permute(2, 0, 1)
        return found.permute(1, 2, 0) * self.is_used.to(found.device)

    def _of(self, read: Read, items: np.ndarray) -> tuple[dict[str, Tensor], Tensor]:
        """The items' vectors by signal, and their own values."""
        device, own = self.weights.device, [signal for signal in self._vector_signals if not signal.shares]
        columns = [values.take(items, axis=0, mode="clip") for values in self.item_values]
        values = torch.from_numpy(np.concatenate([np.empty((len(items), 0)), *columns], 1, dtype=np.float32))
        return {signal.name: signal.item_vectors(read, items).to(device) for signal in own}, values.to(device)

    def pairs(self, rows: HistoryRows) -> list[tuple[slice, Pairs]]:
        """Each with its terms. The rows keep them, so that an explanation need not work them out again."""
        if "pairs" not in rows.kept:
            first, found = self._of_items.stop, (each for signal in self._pair_signals for each in signal.pairs(rows))
            rows.kept["pairs"] = [(slice(first, first := first + each.values.shape[-1]), each) for each in found]
        return rows.kept["pairs"]

    def _default_weights(self) -> Tensor:
        dataset, weights = self._history.dataset, torch.zeros(len(KINDS), len(TRAITS), len(self.terms))
        kinds = ["untimed"] * 2 if not self._time_scale else [VISITING] * 2 if dataset.is_per_user else KINDS
        weights[:, 0] = torch.tensor([[getattr(term, kind) for term in self.terms] for kind in kinds])
        return weights

    @cached_property
    def item_values(self) -> list[np.ndarray]:
        return [signal.of_items() for signal in self._item_signals]

    @cached_property
    def _popularity(self) -> Index:
        """By item, the log of its count, less the mean of that over the log's rows."""
        counts, logs = self._history.item_counts, np.zeros(self._history.dataset.num_items, np.float32)
        logs[: len(counts)] = np.log(counts) - np.average(np.log(counts), weights=counts)
        return Index(logs)


def _weighted(values: Array, weights: Array) -> Array:
    """The sum over the last axis, which is of terms."""
    return (values * weights)[..., 0] if values.shape[-1] == 1 else (values * weights).sum(-1)


def _values_at(pairs: Pairs, rows: HistoryRows, asked: Tensor) -> Tensor:
    """[users, C, terms]"""
    users = torch.arange(len(asked), device=asked.device).unsqueeze(1)
    wanted, order = ((users << 32) + asked).sort(1)
    if pairs.items.dim() == 1:
        keys = rows.owners << 32 | pairs.items
        places = torch.searchsorted(wanted.flatten(), keys).clamp_(max=asked.numel() - 1)
    else:
        keys = (users << 32) + pairs.items
        places = torch.searchsorted(wanted, keys).clamp_(max=asked.shape[1] - 1) + users * asked.shape[1]
    values = (pairs.values * (wanted.take(places) == keys).unsqueeze(-1)).flatten(0, -2)
    targets = (order + users * asked.shape[1]).take(places).flatten()
    columns = [values.new_zeros(asked.numel()).index_add_(0, targets, column) for column in values.T]
    return torch.stack(columns, 1).view(*asked.shape, len(columns))
