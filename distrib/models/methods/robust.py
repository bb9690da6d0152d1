"""The default: taste, plus the neighbours of the user's items, plus what is popular now, plus the user's habit.

    score = a · cos(Σ_j w_j v_j, v_i) + b · near(u, i) + c · log trend_i + d · log n_i + e · habit(u, i)
    L     = SM(Σ_j v_j, v_i) over a few of the user's other items j, against the items of rows at about that time

A user is their history, whose later rows have more weight w. The negatives are what was popular when the row was
made, so the vectors v keep only what popularity does not explain. The few weights are fitted on held-out rows.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from distrib.data.dataset import NANOSECONDS
from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.data.user_histories import UserHistories
from distrib.errors import UserError
from distrib.kernels.index import Index
from distrib.models.batch import Batch, Draw, Ids
from distrib.models.losses import softmax
from distrib.models.method import EmbeddingOptions, Method
from distrib.models.needs import Needs, Sizes
from distrib.models.robust import neighbours, signals
from distrib.models.robust.blend import RETURNING, Blend, Blended
from distrib.models.robust.signals import OF_ITEMS, TASTE, OfPairs
from distrib.models.scoring import ItemTerms, PairTerms, Read, ReadAt
from distrib.models.table import Table
from distrib.options import option

# The fit runs √(this / rows) epochs: a small log needs more passes than a large one.
_ROWS_OF_ONE_EPOCH, _FEWEST_EPOCHS, _MOST_EPOCHS = 5_000_000, 2, 20
# An item's own signals are columns of its vector, divided by this to be of the size of the others.
_COLUMN_SCALE = 8.0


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
    ranks_by_history = True

    def __init__(self, options: RobustOptions, history: History) -> None:
        super().__init__(options, history)
        self.taste_width = options.dim
        self.blend = Blend(history, *signals.default_weights(history.dataset.has_times, options.without))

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

    def tables(self) -> list[Table]:
        frozen: dict[str, Any] = {"dim": 2 * self.options.neighbours, "init_std": 0, "frozen": True, "by_name": True}
        return [self.table("item", "item"), self.table(neighbours.TABLE, "item", **frozen)]

    def fill(self, tables: Any) -> None:
        shard, half_life = tables.shards[neighbours.TABLE], signals.neighbours_half_life(self.options.time_scale)
        for start, rows in neighbours.table_rows(
            self.history, shard.start, shard.stop, self.options.neighbours, half_life
        ):
            shard.fill(start, rows, np.zeros(len(rows)))

    def needs(self, sizes: Sizes) -> Needs:
        ids, dim = sizes.rows * (1 + self.options.context), self.options.dim
        floats = 4 * sizes.rows * (sizes.rows // sizes.groups) + 2 * ids * dim
        return Needs({"item": ids, neighbours.TABLE: 0}, floats, item_width=dim + OF_ITEMS.stop - OF_ITEMS.start)

    def draw(self, rows: Rows) -> Draw:
        offsets, items = self._histories
        count = self.options.context
        starts, stops = offsets[rows.users].unsqueeze(2), offsets[rows.users + 1].unsqueeze(2)
        # One from each of `count` equal parts of the history.
        shares = (rows.uniform_per_row("context", count) + torch.arange(count, device=starts.device)) / count
        context = items[torch.minimum(starts + (shares * (stops - starts)).long(), stops - 1)].long()
        seen = (rows.items.unsqueeze(2) == rows.items.unsqueeze(1)) | (
            rows.users.unsqueeze(2) == rows.users.unsqueeze(1)
        )
        return {
            "item": Ids("item", rows.items),
            "context": Ids("item", context),
            "seen": seen,
            "offsets": self._log_chances(rows),
        }

    def loss(self, batch: Batch) -> Tensor:
        is_other = batch["context"] != batch["item"].unsqueeze(2)
        has_other = is_other.any(2)
        # A row with no other item has no loss, and serves only as a negative.
        users = batch.bag("item", "context", (is_other | ~has_other.unsqueeze(2)).float())
        items = batch.pick("item", "item")
        return softmax(users, items, items).mean(
            batch, self.options.temperature, negative_offsets=batch["offsets"], weights=batch.weights * has_other
        )

    def history_vectors(self, read_at: ReadAt, users: np.ndarray, histories: UserHistories, mode: str) -> Tensor:
        weights = self.blend.of_users(histories)
        beyond_bias = weights[:, OF_ITEMS] - self.blend.weights[RETURNING, 0, OF_ITEMS]
        return torch.cat([signals.taste(read_at, histories) * weights[:, TASTE, None], beyond_bias * _COLUMN_SCALE], 1)

    def pair_terms(self, read_at: ReadAt, users: np.ndarray, histories: UserHistories, mode: str) -> PairTerms:
        return self._of_pairs(read_at, histories).weighted(self.blend.of_users(histories))

    def item_terms(self, read: Read, items: np.ndarray, mode: str) -> ItemTerms:
        own = self._of_items(items)
        vectors = torch.cat([normalize(read("item")), own / _COLUMN_SCALE], 1)
        return ItemTerms(vectors, bias=(own * self.blend.weights[RETURNING, 0, OF_ITEMS]).sum(1))

    def signals(self, read_at: ReadAt, histories: UserHistories, items: np.ndarray) -> Tensor:
        distinct, places = np.unique(items, return_inverse=True)
        vectors, users = normalize(read_at("item", distinct)), signals.taste(read_at, histories)
        at = torch.from_numpy(places.reshape(items.shape)).to(vectors.device)
        tastes = (vectors[at] @ users.unsqueeze(2), self._of_items(distinct)[at])
        found = torch.cat([*tastes, self._of_pairs(read_at, histories).at(items)], 2)
        found[..., [signals.NAMES.index(name) for name in self.options.without]] = 0
        return found

    def _log_chances(self, rows: Rows) -> Tensor:
        """How much more than the mean each row of a group counts as a negative: [G, g], or with times [G, g, g]."""
        chances = rows.weights
        if rows.times is not None:
            # Halved, as two int64 times can be more than 2^63 apart.
            times = ((rows.times >> 1) - (self.history.end_time >> 1)) * (2 / NANOSECONDS / self.options.time_scale)
            chances = chances.unsqueeze(1) / (1 + (times.unsqueeze(2) - times.unsqueeze(1)).abs())
            chances = chances * (1 - torch.eye(times.shape[1], device=times.device))
        return (chances / chances.mean(-1, keepdim=True).clamp(min=1e-30)).log()

    def _of_items(self, items: np.ndarray) -> Tensor:
        return torch.from_numpy(self._item_signals[items.clip(max=self.history.num_items)]).to(
            self.blend.weights.device
        )

    def _of_pairs(self, read_at: ReadAt, histories: UserHistories) -> OfPairs:
        return signals.of_pairs(read_at, histories, self.history, self.options.neighbours)

    @cached_property
    def _item_signals(self) -> np.ndarray:
        return signals.of_items(self.history, self.options.time_scale)

    @cached_property
    def _histories(self) -> tuple[Index, Index]:
        histories = self.history.user_histories
        return Index(histories.offsets), Index(histories.items)
