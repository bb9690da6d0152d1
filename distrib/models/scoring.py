"""How a method ranks: scale · link(user · item) + bias."""

from collections.abc import Callable, Mapping
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from torch import Tensor

from distrib.models.backbones.backbone import VectorSource

Link = Literal["identity", "softplus", "elu_plus_one"]


# Gives a table's vectors [n, dim] for the users or items at hand, after the backbone.
Read = Callable[[str], Tensor]


class ItemTerms(NamedTuple):
    """An item's part in the score, scale · link(user · vector) + bias."""

    vectors: Tensor  # [n, D]
    scale: Tensor | None = None  # [n]
    bias: Tensor | None = None  # [n]


class Scoring:
    modes: ClassVar[tuple[str, ...]] = ("default",)  # the ways to rank; the first is the default

    def refine(self, sources: Mapping[str, VectorSource]) -> Mapping[str, VectorSource]:
        """Changes what `read` gives for each table, when ranking only."""
        return sources

    def link(self, mode: str) -> Link:
        return "identity"

    def user_vectors(self, read: Read, users: np.ndarray, mode: str) -> Tensor:
        return read("user")

    def item_terms(self, read: Read, items: np.ndarray, mode: str) -> ItemTerms:
        return ItemTerms(read("item"))

    def user_free_scores(self, read: Read, items: np.ndarray, mode: str) -> Tensor | None:
        """[n] scores for users with no training row. With None they get `popular`'s ranking."""
        return None

    def item_traits(self, read: Read, items: np.ndarray) -> dict[str, Tensor]:
        """Learned values [n] that are worth reporting, by name."""
        return {}
