"""The default: a weighted sum of the signals in models/signals/, whose few weights are fitted on held-out rows.

A user is their history: there is no row for a user to learn. The signals that learn share this file's draw. Its
negatives are what was popular when the row was made, so the vectors keep only what popularity does not explain.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrib.data.dataset import NANOSECONDS
from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.errors import UserError
from distrib.kernels.cpu import softmax, strongest
from distrib.models.backbones.backbone import VectorSource
from distrib.models.batch import Batch, Draw, Ids
from distrib.models.method import EmbeddingOptions, Method
from distrib.models.needs import Needs, Sizes
from distrib.models.registry import custom_class
from distrib.models.scoring import ItemTerms, Read
from distrib.models.signals.blend import Blend
from distrib.models.signals.content import Content, NewContent
from distrib.models.signals.follows import Follows
from distrib.models.signals.habit import Habit
from distrib.models.signals.hubs import Hubs
from distrib.models.signals.kind import Kind, OwnKind
from distrib.models.signals.near import NEIGHBOURS, Near
from distrib.models.signals.order import Order
from distrib.models.signals.popularity import Popularity, PopularityThen, default_time_scale
from distrib.models.signals.rebought import Rebought
from distrib.models.signals.signal import Signal
from distrib.models.signals.taste import DistinctTaste, Taste
from distrib.models.signals.voters import Voters
from distrib.models.table import Table
from distrib.options import option

SIGNALS: tuple[type[Signal], ...] = (
    *(Taste, DistinctTaste, Order, Content, NewContent, PopularityThen),
    *(Popularity, Voters, Hubs, Kind),
    *(Near, Follows, OwnKind, Habit, Rebought),
)
# A few items say little of a long history, so the context is this times the root of the length of a row's history.
_CONTEXT_FACTOR, _LEAST_CONTEXT, _MOST_CONTEXT = 1.5, 12, 48
# With the least context the fit runs √(this / rows) epochs: a small log needs more passes than a large one.
_ROWS_OF_ONE_EPOCH, _FEWEST_EPOCHS, _MOST_EPOCHS = 5_000_000, 2, 20
# Sharper vectors memorise a small log. τ falls with this power of the rows, between these bounds.
_ROWS_OF_HIGHEST, _TEMPERATURE_POWER, _LOWEST_TEMPERATURE, _HIGHEST_TEMPERATURE = 200_000, 0.4, 0.15, 0.25
# Without times the negatives are easier, and a sharper softmax finds the hard ones among them.
_UNTIMED_TEMPERATURE = 0.75
_TINY = 1e-30


@dataclass(kw_only=True)
class RobustOptions(EmbeddingOptions):
    rate: float = option("Row-wise Adagrad's learning rate.", 0.03, above=0)
    dense_rate: float = option("Adagrad's learning rate for the encoder of the history.", 0.02, above=0)
    temperature: float | None = option(
        "The softmax's τ. By default it is between 0.11 and 0.25, and lower on a large log or without times.",
        None,
        above=0,
    )
    context: int | None = option(
        "How many of the user's other items stand for them in a step. By default 12, or up to 48 for long histories.",
        None,
        minimum=1,
        maximum=256,
    )
    neighbours: int = option("How many neighbours each item keeps.", NEIGHBOURS, minimum=1, maximum=2048)
    time_scale: float | None = option(
        "The middle one of the scales of time, in seconds. By default it is 1/500 of the log's span.", None, above=0
    )
    without: list[str] = option("Signals, or terms of them, to leave out of the score, such as [order,trend].", [])
    signals: list[str] = option("Signals of your own to add, each a file in the folder POPSHIFT_METHODS.", [])

    def __post_init__(self) -> None:
        known = {name for signal in SIGNALS for term in signal.terms for name in _names(signal, term.name)}
        if unknown := set(self.without) - known:
            raise UserError(f"method.without has {min(unknown)}, which is not one of {', '.join(sorted(known))}")


class Robust(Method):
    Options = RobustOptions
    ranks_by_history = ranks_new_items = True
    slow_kernels = strongest.SLOW, softmax.SLOW

    def __init__(self, options: RobustOptions, history: History) -> None:
        super().__init__(options, history)
        unwanted = set(options.without)
        left_out = {term.name for each in SIGNALS for term in each.terms if unwanted & _names(each, term.name)}
        # Others use the vectors of these two, so they are trained whether or not they have a weight.
        wanted = [each for each in SIGNALS if each in (Taste, Content) or {term.name for term in each.terms} - left_out]
        classes: list[type[Signal]] = [*wanted, *_own_signals(options.signals)]
        classes = [each for each in classes if each.applies(history) and (self.reads_times or not each.needs_times)]
        signals = [signal(self) for signal in classes]
        self._blend = Blend(signals, history, options.time_scale if self.reads_times else None, left_out)
        self.compared_width = options.dim * (2 if history.catalog else 1)

    @classmethod
    def derive(cls, options: RobustOptions, history: History) -> dict[str, Any]:
        derived: dict[str, Any] = {}
        length = np.average(history.user_counts, weights=history.user_counts)
        context = min(max(round(_CONTEXT_FACTOR * math.sqrt(length)), _LEAST_CONTEXT), _MOST_CONTEXT)
        epochs = round(math.sqrt(_ROWS_OF_ONE_EPOCH / history.num_rows * _LEAST_CONTEXT / context))
        derived["train.default_epochs"] = min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS)
        # That split's held-out rows are from all times, so a user's latest rows say no more than the others.
        uses_times = history.dataset.has_times and history.dataset.split_rule != "longtail"
        if not Hubs.helps(history):
            derived["without"] = sorted({*options.without, *(term.name for term in Hubs.terms)})
        if options.context is None:
            derived["context"] = context
        if options.temperature is None:
            falling = _HIGHEST_TEMPERATURE * min(1, _ROWS_OF_HIGHEST / history.num_rows) ** _TEMPERATURE_POWER
            share = 1 if uses_times else _UNTIMED_TEMPERATURE
            derived["temperature"] = round(max(falling, _LOWEST_TEMPERATURE) * share, 2)
        if options.time_scale is None and uses_times:
            derived["time_scale"] = default_time_scale(history)
        return derived

    @property
    def reads_times(self) -> bool:
        return self.history.dataset.has_times and self.options.time_scale is not None

    @property
    def draws_slowly(self) -> bool:
        return self.reads_times

    def tables(self) -> list[Table]:
        # A user's row serves only to pass their items' vectors on to each other.
        own = self.encoder() if self.is_propagated else [self.table("item", "item")]
        others = [each for signal in self._blend for each in signal.tables().items()]
        return [*own, *(self.table(name, None, num_nodes=count) for name, count in others)]

    def needs(self, sizes: Sizes) -> Needs:
        with_context = sizes.groups * self._rows_with_context(sizes.rows // sizes.groups)
        ids = {"item": sizes.rows + with_context * (1 + self.options.context)} | (
            {"user": sizes.rows} if self.is_propagated else {}
        )
        for signal in self._blend:
            ids |= {name: ids.get(name, 0) + count for name, count in signal.lookups(sizes).items()}
        floats = 4 * sizes.rows * (sizes.rows // sizes.groups) + 2 * sum(ids.values()) * self.options.dim
        return Needs(ids, floats, item_width=self._blend.width)

    def draw(self, rows: Rows) -> Draw:
        """Every row of a group is a negative. The first ones get a `context`, and `order` learns from the others."""
        count, targets = self.options.context, rows.items.unsqueeze(2)
        some = slice(self._rows_with_context(rows.layout.group_size))
        lengths = self.sequences.lengths(rows)[:, some, None]
        # One from each of `count` equal parts of the history.
        shares = (rows.uniform_per_row("context", count)[:, some] + torch.arange(count, device=lengths.device)) / count
        context = self.sequences.at(rows.users[:, some], torch.minimum((shares * lengths).long(), lengths - 1))
        draw: Draw = {
            "item": Ids("item", rows.items),
            "context_of": Ids("item", rows.items[:, some]),
            "context": Ids("item", context),
            "is_other": (context != targets[:, some]).float(),
            "seen": targets.int() == targets.int().mT,
            "offsets": self._log_chances(rows),
        }
        if self.is_propagated:
            draw["user"] = Ids("user", rows.users)
        for signal in self._blend.signals.values():
            draw.update(signal.draw(rows, draw))  # type: ignore[operator]
        return draw

    def loss(self, batch: Batch) -> Tensor:
        losses = [signal.loss(batch) for signal in self._blend.signals.values()]  # type: ignore[operator]
        return torch.stack([loss for loss in losses if loss is not None]).sum()

    def refine(self, sources: Mapping[str, VectorSource]) -> Mapping[str, VectorSource]:
        for signal in self._blend:
            sources = {**sources, **signal.refine(sources)}
        return sources

    def item_terms(self, read: Read, items: np.ndarray, mode: str) -> ItemTerms:
        return self._blend.item_terms(read, items)

    def _rows_with_context(self, group_size: int) -> int:
        return -(-group_size // 2) if "order" in self._blend.signals else group_size

    def _log_chances(self, rows: Rows) -> Tensor:
        """[G, g, g], or [G, 1, g] without times: how much each of a group's rows counts as a negative for each."""
        weights = rows.weights.unsqueeze(1)
        if rows.times is None:
            return (weights / weights.mean(2, keepdim=True).clamp(min=_TINY)).log()
        # Halved, as two int64 times can be more than 2^63 apart.
        times = ((rows.times >> 1) - (self.history.end_time >> 1)) * (2 / NANOSECONDS / self.options.time_scale)
        chances = weights / (times.unsqueeze(2) - times.unsqueeze(1)).abs_().add_(1)
        of_others = (chances.sum(2, keepdim=True) - weights.mT) / times.shape[1]
        return chances.div_(of_others.clamp(min=_TINY)).log_()


def _own_signals(files: list[str]) -> list[type[Signal]]:
    """Signals and weights are kept by name, so one that reused a name would take the other's place."""
    known = list(SIGNALS)
    for file in files:
        own = custom_class(file, Signal)
        if not (getattr(own, "name", None) and getattr(own, "terms", None)):
            raise UserError(f"the signal in {file}.py needs a name and its terms")
        for signal in known:
            terms = {term.name for term in own.terms} & {term.name for term in signal.terms}
            if shared := terms | ({own.name} & {signal.name}):
                raise UserError(f"{file}.py uses the name {min(shared)}, as the signal {signal.name} does; rename it")
        known.append(own)
    return known[len(SIGNALS) :]


def _names(signal: type[Signal], term: str) -> set[str]:
    """Those by which `without` can leave the term out."""
    return {signal.name.partition(".")[0], term, term.partition(".")[0]}
