"""The default: taste, plus the neighbours of the user's items, plus what is popular now, plus the user's habit.

    score = a · cos(Σ_j w_j v_j, v_i) + b · near(u, i) + c · log trend_i + d · log n_i + e · habit(u, i)
    L     = SM(Σ_j v_j, v_i) over a few of the user's other items j, against the items of rows at about that time

A user is their history, whose later rows have more weight w. The negatives are what was popular when the row was
made, so the vectors v keep only what popularity does not explain. The few weights are fitted on held-out rows.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, normalize

from distrib import console
from distrib.data.batches import joined_lists
from distrib.data.dataset import NANOSECONDS
from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.data.user_histories import UserHistories
from distrib.errors import UserError
from distrib.kernels import strongest
from distrib.kernels.cpu import softmax as cpu_softmax
from distrib.kernels.index import Index
from distrib.models.backbones.backbone import VectorSource
from distrib.models.batch import Batch, Draw, Ids
from distrib.models.losses import softmax
from distrib.models.method import EmbeddingOptions, Method
from distrib.models.needs import Needs, Sizes
from distrib.models.robust import compiled, content, neighbours, signals
from distrib.models.robust.blend import RETURNING, Blend, Blended
from distrib.models.robust.content import Content
from distrib.models.robust.signals import OF_ITEMS, OfPairs
from distrib.models.scoring import ItemTerms, PairTerms, Pick, Read, ReadAt
from distrib.models.table import Table
from distrib.options import option

# The fit runs √(this / rows) epochs: a small log needs more passes than a large one.
_ROWS_OF_ONE_EPOCH, _FEWEST_EPOCHS, _MOST_EPOCHS = 5_000_000, 2, 20
# An item's own signals are columns of its vector, divided by this to be of the size of the others.
_COLUMN_SCALE = 8.0
# As a share of τ. Features cannot memorise, so their softmax can be sharper.
_CONTENT_TEMPERATURE = 0.6
_TINY = 1e-30


@dataclass(kw_only=True)
class RobustOptions(EmbeddingOptions):
    rate: float = option("Row-wise Adagrad's learning rate.", 0.03, above=0)
    temperature: float = option("The softmax's τ.", 0.25, above=0)
    context: int = option("How many of the user's other items stand for them in a step.", 8, minimum=1, maximum=256)
    neighbours: int = option("How many neighbours each item keeps.", 256, minimum=1, maximum=2048)
    time_scale: float | None = option(
        "Seconds within which rows count as of one time. By default, 1/500 of the log's span.", None, above=0
    )
    without: list[str] = option(f"Signals to leave out of the score: {', '.join(signals.NAMES)}.", [])

    def __post_init__(self) -> None:
        if unknown := set(self.without) - set(signals.NAMES):
            raise UserError(f"method.without has {min(unknown)}, which is not one of {', '.join(signals.NAMES)}")


class Robust(Blended, Method):
    Options = RobustOptions
    ranks_by_history = ranks_new_items = True
    slow_kernels = strongest.SLOW, cpu_softmax.SLOW

    def __init__(self, options: RobustOptions, history: History) -> None:
        super().__init__(options, history)
        catalog = history.catalog
        self._content = catalog and Content(catalog)
        self.taste_width = options.dim * (2 if catalog else 1)
        self.blend = Blend(history, options.without)

    @classmethod
    def derive(cls, options: RobustOptions, history: History) -> dict[str, Any]:
        epochs = round(math.sqrt(_ROWS_OF_ONE_EPOCH / history.num_rows))
        derived: dict[str, Any] = {"train.default_epochs": min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS)}
        if options.time_scale is None and history.dataset.has_times:
            derived["time_scale"] = signals.default_time_scale(history)
        return derived

    @property
    def reads_times(self) -> bool:
        return self.history.dataset.has_times

    @property
    def draws_slowly(self) -> bool:
        return self.reads_times

    def tables(self) -> list[Table]:
        frozen: dict[str, Any] = {"dim": 2 * self.options.neighbours, "init_std": 0, "frozen": True, "by_name": True}
        # A user's row serves only to pass their items' vectors on to each other.
        own = self.encoder() if self.is_propagated else [self.table("item", "item")]
        tables = [*own, self.table(neighbours.TABLE, "item", **frozen)]
        return [*tables, self.table(content.TABLE, None, num_nodes=self._content.num_rows)] if self._content else tables

    def fill(self, tables: Any) -> None:
        shard, half_life = tables.shards[neighbours.TABLE], signals.neighbours_half_life(self.options.time_scale)
        runs = neighbours.table_rows(self.history, shard.start, shard.stop, self.options.neighbours, half_life)
        sized = ((len(rows), (start, rows)) for start, rows in runs)
        for start, rows in console.counted("Counting neighbours", len(shard.weights), "item", sized):
            shard.fill(start, rows, np.zeros(len(rows)))

    def needs(self, sizes: Sizes) -> Needs:
        dim, ids = self.options.dim, {"item": sizes.rows * (1 + self.options.context), neighbours.TABLE: 0}
        if self.is_propagated:
            ids["user"] = sizes.rows
        if self._content:
            ids[content.TABLE] = self._content.lookups(sizes.rows, self.options.context)
        floats = 4 * sizes.rows * (sizes.rows // sizes.groups) + 2 * sum(ids.values()) * dim
        return Needs(ids, floats, item_width=dim * (3 if self._content else 1) + len(signals.NAMES[OF_ITEMS]))

    def draw(self, rows: Rows) -> Draw:
        offsets, items = self._histories
        count, targets = self.options.context, rows.items.unsqueeze(2)
        starts, stops = offsets[rows.users].unsqueeze(2), offsets[rows.users + 1].unsqueeze(2)
        # One from each of `count` equal parts of the history.
        shares = (rows.uniform_per_row("context", count) + torch.arange(count, device=starts.device)) / count
        context = items[torch.minimum(starts + (shares * (stops - starts)).long(), stops - 1)].long()
        is_other = (context != targets).float()
        draw: Draw = {
            "item": Ids("item", rows.items),
            "context": Ids("item", context),
            "is_other": is_other,
            "seen": targets.int() == targets.int().mT,
            "offsets": self._log_chances(rows),
        }
        if self.is_propagated:
            draw["user"] = Ids("user", rows.users)
        return draw | self._content.draw(rows, context, is_other) if self._content else draw

    def loss(self, batch: Batch) -> Tensor:
        # A row with no other item has no loss, and serves only as a negative.
        weights, offsets = batch.weights * batch["is_other"].amax(2), batch["offsets"]
        users, items = batch.bag("item", "context", batch["is_other"]), batch.pick("item", "item")
        temperature = self.options.temperature
        loss = softmax(users, items, items).mean(batch, temperature, negative_offsets=offsets, weights=weights)
        if self._content:
            loss = loss + self._content.loss(batch, weights, offsets, temperature * _CONTENT_TEMPERATURE)
        return loss

    def refine(self, sources: Mapping[str, VectorSource]) -> Mapping[str, VectorSource]:
        """An item's vector becomes its own, if it has one, beside its features'."""
        if not (described := self._content):
            return sources

        def both(items: np.ndarray) -> Tensor:
            is_warm = items < self.history.num_items
            own = sources["item"](items * is_warm)
            own = own * torch.from_numpy(is_warm[:, None]).to(own.device)
            return torch.cat([own, described.vectors(sources[content.TABLE], items)], 1)

        return {**sources, "item": both}

    def history_vectors(self, read_at: ReadAt, users: np.ndarray, histories: UserHistories, mode: str) -> Tensor:
        weights, tastes = self.blend.of_users(histories), self._directions(signals.pooled(read_at, histories))
        beyond_bias = weights[:, OF_ITEMS] - self.blend.weights[RETURNING, 0, OF_ITEMS]
        return torch.cat([(tastes * weights[:, : tastes.shape[1], None]).flatten(1), beyond_bias * _COLUMN_SCALE], 1)

    def pair_terms(self, read_at: ReadAt, users: np.ndarray, histories: UserHistories, mode: str) -> PairTerms:
        return self._of_pairs(read_at, histories).weighted(self.blend.of_users(histories))

    def compiled_terms(self, pick: Pick, histories: UserHistories) -> tuple[Tensor, list[PairTerms]]:
        weights = self.blend.of_users(histories).numpy()
        beyond_bias = weights[:, OF_ITEMS] - self.blend.weights.numpy()[RETURNING, 0, OF_ITEMS]
        return compiled.terms(pick, histories, self.history, weights, self.options.dim, beyond_bias * _COLUMN_SCALE)

    def item_terms(self, read: Read, items: np.ndarray, mode: str) -> ItemTerms:
        tastes, own = self._of_items(read("item"), items)
        bias = (own * self.blend.weights[RETURNING, 0, OF_ITEMS]).sum(1)
        return ItemTerms(torch.cat([tastes.flatten(1), own / _COLUMN_SCALE], 1), bias=bias)

    def signals(self, read_at: ReadAt, histories: UserHistories, items: np.ndarray) -> Tensor:
        distinct, places = np.unique(items, return_inverse=True)
        tastes, own = self._of_items(read_at("item", distinct), distinct)
        users = self._directions(signals.pooled(read_at, histories))
        at = torch.from_numpy(places).view(items.shape).to(own.device)
        found = own.new_zeros((*items.shape, len(signals.NAMES)))
        for part in range(tastes.shape[1]):
            found[..., part] = (embedding(at, tastes[:, part]) @ users[:, part, :, None])[..., 0]
        found[..., OF_ITEMS], found[..., OF_ITEMS.stop :] = own[at], self._of_pairs(read_at, histories).at(items)
        found[..., [signals.NAMES.index(name) for name in self.options.without]] = 0
        return found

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

    def _directions(self, vectors: Tensor) -> Tensor:
        """[n, parts, dim] of length 1, for taste and, with a catalogue, for content and new_content."""
        parts = normalize(vectors.unflatten(1, (-1, self.options.dim)), dim=2)
        return parts[:, [0, 1, 1]] if self._content else parts

    def _of_items(self, vectors: Tensor, items: np.ndarray) -> tuple[Tensor, Tensor]:
        """Their directions, and their own signals."""
        own = torch.from_numpy(self._item_signals[items.clip(max=self.history.num_items)]).to(vectors.device)
        directions = self._directions(vectors)
        directions[:, 2:] *= own[:, -1, None, None]
        return directions, own

    def _of_pairs(self, read_at: ReadAt, histories: UserHistories) -> OfPairs:
        return signals.of_pairs(read_at, histories, self.history, self.options.neighbours)

    @cached_property
    def _item_signals(self) -> np.ndarray:
        return signals.of_items(self.history, self.options.time_scale)

    @cached_property
    def _histories(self) -> tuple[Index, Index]:
        parts = self.history.of_all_users(lambda histories: (histories.lengths, {"item": histories.items}))
        offsets, rows = joined_lists(parts, {"item": "int32"}, self.history.num_rows)
        return Index(offsets), Index(rows["item"])
