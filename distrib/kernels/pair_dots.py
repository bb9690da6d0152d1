"""For users [...] and their items [..., K]: u·i and |u|² + |i|², both [..., K]."""

from torch import Tensor


def of_vectors(users: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
    users = users.unsqueeze(-2)
    return (users * items).sum(-1), users.square().sum(-1) + items.square().sum(-1)
