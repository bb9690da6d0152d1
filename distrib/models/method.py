"""What a method declares. The loop names no method, and a method never knows how its tables are placed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from distrib.data.dataset import SIDES, Side
from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.kernels.cpu import softmax as cpu_softmax
from distrib.kernels.cpu.ahead import SlowKernel
from distrib.kernels.index import Index
from distrib.models import negatives
from distrib.models.batch import Batch, Draw
from distrib.models.needs import Needs, Sizes
from distrib.models.scoring import ItemTerms, Read, Scoring
from distrib.models.sequences import Sequences
from distrib.models.signals.blend import Blend
from distrib.models.table import Table
from distrib.options import option


@dataclass(kw_only=True)
class MethodOptions:
    name: str = option("The method; method=NAME sets it.")


@dataclass(kw_only=True)
class EmbeddingOptions(MethodOptions):
    dim: int = option("Length of a user's or item's vector.", 64, minimum=1, maximum=2048)
    rate: float = option("Row-wise Adagrad's learning rate.", 0.02, above=0)
    init_std: float = option("Standard deviation of the initial vectors.", 0.01, above=0)


class Method(Scoring, torch.nn.Module):
    """Its parameters are trained as dense ones, at `options.dense_rate`; they and its buffers are checkpointed."""

    Options: ClassVar[type[MethodOptions]] = MethodOptions
    needs_times: ClassVar[bool] = False
    slow_kernels: ClassVar[tuple[SlowKernel, ...]] = ()  # that its first run on a CPU will need
    is_propagated = False  # whether the backbone mixes users and items; set before `tables` is called

    def __init__(self, options: Any, history: History) -> None:
        super().__init__()
        self.options = options
        self.history = history
        self.sequences = Sequences(history)

    @property
    def blend(self) -> Blend | None:
        """If the score is a weighted sum of signals. It then gives the users' part of the score too."""
        return next((each for each in self.children() if isinstance(each, Blend)), None)

    @classmethod
    def derive(cls, options: Any, history: History) -> dict[str, Any]:
        """Values for options left open, taken from the data. The run records them and the refit reuses them."""
        return {}

    @property
    def warm_up_epochs(self) -> int:
        """Epochs that early stopping ignores."""
        return 0

    @property
    def default_dial(self) -> float:
        """The built-in popularity dial, unless validation or an option sets it."""
        return 0.0

    @property
    def reads_times(self) -> bool:
        """Whether `rows.times` is filled."""
        return self.needs_times

    @property
    def draws_slowly(self) -> bool:
        """Whether the draw is a third of a step or so. On the CPU, other threads then draw ahead."""
        return False

    @cached_property
    def item_counts(self) -> Index:
        """The history's, for a draw."""
        return Index(self.history.item_counts)

    def tables(self) -> list[Table]:
        return []

    def fill(self, tables: Any) -> None:
        """Computes frozen tables from the history, before a phase's first step. All ranks call it together."""

    def needs(self, sizes: Sizes) -> Needs:
        """The estimate for a few negatives a row."""
        negatives, specs = getattr(self.options, "negatives", 1), self.tables()
        ids = {spec.name: sizes.rows * (1 if spec.side == "user" else 1 + negatives) for spec in specs}
        return Needs(ids, 2 * sizes.rows * negatives * len(specs), item_width=getattr(self.options, "dim", 0))

    def draw(self, rows: Rows) -> Draw:
        """The ids and tensors that the loss needs, in fixed shapes. It may run ahead, so it reads no trained state."""
        raise NotImplementedError

    def loss(self, batch: Batch) -> Tensor:
        """This rank's part of the batch's loss; the parts add up across ranks."""
        raise NotImplementedError

    def table(self, name: str, side: Side | None, **settings: Any) -> Table:
        """A table with the options' `dim`, `rate` and `init_std`, unless `settings` has others."""
        defaults = {key: getattr(self.options, key) for key in ("dim", "rate", "init_std")}
        if side is not None:
            defaults |= {"num_nodes": len(self.history.counts(side)), "node_keys": self.history.keys(side)}
        return Table(name, side, **defaults | settings)

    def encoder(self, prefix: str = "", *, by_count: bool = False, **settings: Any) -> list[Table]:
        """The tables `{prefix}user` and `{prefix}item` under the backbone, with a row for each id or each count."""
        return [
            self.table(
                prefix + side,
                side,
                encoder=prefix,
                categories=self.history.counts(side) if by_count else None,
                **settings,
            )
            for side in SIDES
        ]


@dataclass(kw_only=True)
class CosineOptions(EmbeddingOptions):
    temperature: float = option("The softmax's τ.", 0.2, above=0)
    negatives: int = option("Uniform negatives that a group shares.", 128, minimum=1, maximum=65536)
    in_batch: bool = option("Take the group's other items as its negatives instead.", False)


class CosineMethod(Method):
    """Trains against shared negatives and ranks by cosine / τ."""

    slow_kernels = (cpu_softmax.SLOW,)

    def tables(self) -> list[Table]:
        return self.encoder()

    def draw(self, rows: Rows) -> Draw:
        if self.options.in_batch:
            return negatives.shared(rows, self.history, rows.items)
        drawn = negatives.uniform_shared(rows, self.history, self.options.negatives)
        return negatives.shared(rows, self.history, drawn)

    def needs(self, sizes: Sizes) -> Needs:
        count, specs = getattr(self.options, "negatives", sizes.rows // sizes.groups), self.tables()
        ids = {spec.name: sizes.rows + (spec.side != "user") * count * sizes.groups for spec in specs}
        floats = sum(2 * sizes.rows * count + 3 * ids[spec.name] * spec.dim for spec in specs)
        return Needs(ids, floats, item_width=self.options.dim)

    def user_vectors(self, read: Read, users: np.ndarray, mode: str) -> Tensor:
        return normalize(read("user")) / self.options.temperature

    def item_terms(self, read: Read, items: np.ndarray, mode: str) -> ItemTerms:
        return ItemTerms(normalize(read("item")))


@dataclass(kw_only=True)
class PairwiseOptions(EmbeddingOptions):
    rate: float = option("Row-wise Adagrad's learning rate.", 0.1, above=0)
    negatives: int = option("Uniform negatives for each row.", 1, minimum=1, maximum=1024)
    l2: float = option("Weight of the squared norms of a row's vectors.", 0.005, minimum=0)


class PairwiseMethod(Method):
    """Trains against a few negatives a row and ranks by the dot product."""

    def tables(self) -> list[Table]:
        return self.encoder()

    def draw(self, rows: Rows) -> Draw:
        drawn = negatives.uniform_per_row(rows, self.history, self.options.negatives)
        return negatives.per_row(rows, self.history, drawn)

    def dots_and_penalty(self, batch: Batch, prefix: str = "") -> tuple[Tensor, Tensor]:
        """s [G, g, 1 + K], and each row's L2 penalty [G, g]: l2 × the mean over its items of |u|² + |i|²."""
        dots, squares = batch.dots(prefix + "user", "user", prefix + "item", "items")
        return dots, self.options.l2 * squares.mean(-1)
