"""How a method ranks: scale · link(user · item) + bias + pair terms."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from torch import Tensor

from distrib.data.user_histories import UserHistories
from distrib.models.backbones.backbone import VectorSource

Link = Literal["identity", "softplus", "elu_plus_one"]


# Gives a table's vectors [n, dim] for the users or items at hand, after the backbone.
Read = Callable[[str], Tensor]
# The same for any nodes. All ranks call it together.
ReadAt = Callable[[str, np.ndarray], Tensor]
# Vectors that include those items', and each item's place among them. All ranks call it together.
Pick = Callable[[str, Tensor], tuple[Tensor, Tensor]]


class ItemTerms(NamedTuple):
    """An item's part in the score, scale · link(user · vector) + bias."""

    vectors: Tensor  # [n, D]
    scale: Tensor | None = None  # [n]
    bias: Tensor | None = None  # [n]


class PairTerms(NamedTuple):
    """Values added to some of each user's scores. Repeats of an item add up, and an item of −1 is ignored."""

    offsets: Any  # [users + 1], from 0; all three are tensors or NumPy arrays
    items: Any  # [terms]
    values: Any  # [terms] float32

    @classmethod
    def masking(cls, offsets: np.ndarray, items: np.ndarray) -> "PairTerms":
        return cls(offsets, items, np.full(len(items), -np.inf, np.float32))

    def on_host(self) -> "PairTerms":
        return PairTerms(*(part.cpu().numpy() if isinstance(part, Tensor) else part for part in self))

    def of_rows(self, rows: slice) -> "PairTerms":
        if not rows.start and rows.stop + 1 >= len(self.offsets):
            return self
        offsets = self.offsets[rows.start : rows.stop + 1]
        first, last = int(offsets[0]), int(offsets[-1])
        return PairTerms(offsets - first, self.items[first:last], self.values[first:last])


class Scoring:
    modes: ClassVar[tuple[str, ...]] = ("default",)  # the ways to rank; the first is the default
    # Every user's vector comes from `history_vectors` or a blend. Otherwise a history is folded in.
    ranks_by_history = False
    # `item_terms` also serves the catalogue's items that have no liked row, and histories may hold them.
    ranks_new_items = False
    # Items are compared by this many of their vectors' first columns, where the rest say nothing of likeness.
    compared_width: int | None = None

    def refine(self, sources: Mapping[str, VectorSource]) -> Mapping[str, VectorSource]:
        """Changes what `read` gives for each table, when ranking only."""
        return sources

    def link(self, mode: str) -> Link:
        return "identity"

    def user_vectors(self, read: Read, users: np.ndarray, mode: str) -> Tensor:
        return read("user")

    def history_vectors(self, read_at: ReadAt, users: np.ndarray, histories: UserHistories, mode: str) -> Tensor:
        """[n, D]. A history is the user's own rows and then any new ones; a user with none of the first is −1."""
        raise NotImplementedError

    def pair_terms(self, read_at: ReadAt, users: np.ndarray, histories: UserHistories, mode: str) -> PairTerms | None:
        """What a method that ranks by history adds to the scores of a few items for each user."""
        return None

    def item_terms(self, read: Read, items: np.ndarray, mode: str) -> ItemTerms:
        return ItemTerms(read("item"))

    def user_free_scores(self, read: Read, items: np.ndarray, mode: str) -> Tensor | None:
        """[n] scores for users with no training row. With None they get `popular`'s ranking."""
        return None

    def item_traits(self, read: Read, items: np.ndarray) -> dict[str, Tensor]:
        """Learned values [n] that are worth reporting, by name."""
        return {}
