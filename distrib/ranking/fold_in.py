"""A vector from a history, for a method that knows its users by id.

A ridge regression on a sample of the trained users maps the mean of a user's items' vectors to the user's own. So it
needs to know nothing of the method, and a new user's vector has the direction and length that training would give it.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from distrib.data.history import History
from distrib.data.user_histories import UserHistories

# A row weighs this much of the one after it.
DECAY = 0.9
_SAMPLED_USERS, _RIDGE = 4096, 1.0

Vectors = Callable[[np.ndarray], Tensor]


class FoldIn:
    def __init__(self, history: History, user_vectors: Vectors, item_vectors: Vectors) -> None:
        self._history, self._user_vectors, self._item_vectors = history, user_vectors, item_vectors
        users = np.arange(0, history.num_users, -(-history.num_users // _SAMPLED_USERS))
        sums = []
        for index in history.indexes:
            owners, pairs = index.pairs_of(users)
            owners, pairs = owners[index.liked[pairs]], pairs[index.liked[pairs]]
            items, places = np.unique(index.items[pairs], return_inverse=True)
            if len(items):
                offsets = owners.searchsorted(np.arange(len(users)))
                sums.append(_bags(item_vectors(items), places, offsets, np.ones(len(places))))
        means, wanted = normalize(torch.stack(sums).sum(0)), user_vectors(users).double()
        self._length = wanted.norm(dim=1).median()
        # With few users it leans to the mean itself.
        ridge = (1 + _RIDGE * len(users) / means.shape[1]) * torch.eye(means.shape[1]).to(means)
        self._map = torch.linalg.solve(means.T @ means + ridge, means.T @ normalize(wanted) + ridge)

    def vectors(self, users: np.ndarray, extra: UserHistories) -> Tensor:
        """A warm user's own vector stands for their earlier rows. The others are −1."""
        ages = (extra.offsets[1:] - 1)[extra.owners] - np.arange(len(extra.items))
        items, places = np.unique(extra.items, return_inverse=True)
        sums = _bags(self._item_vectors(items), places, extra.offsets[:-1], extra.weights_or_ones * DECAY**ages)
        folded = self._of_sums(sums)
        if (warm := users >= 0).any():
            own = self._user_vectors(users * warm).double()
            counts = self._history.user_counts[users] * warm
            shares = own.new_tensor((1 - DECAY**extra.lengths) / (1 - DECAY ** (extra.lengths + counts)))[:, None]
            lengths = own.norm(dim=1, keepdim=True).lerp(self._length, shares)
            folded = torch.where(shares > 0, normalize(own.lerp(folded, shares)) * lengths, own)
        return folded.float()

    def of_visitor(self, vectors: Tensor) -> Tensor:
        """[1, D], from the vectors of one user's items, oldest first. It is all tensors, so that it can be traced."""
        places = torch.ones_like(vectors[:, 0]).cumsum(0)
        return self._of_sums((DECAY ** (places[-1] - places)).unsqueeze(0) @ vectors)

    def _of_sums(self, sums: Tensor) -> Tensor:
        return normalize(sums @ self._map.to(sums)) * self._length


def _bags(vectors: Tensor, places: np.ndarray, starts: np.ndarray, weights: np.ndarray) -> Tensor:
    ids, offsets, by = (torch.asarray(each, device=vectors.device, copy=True) for each in (places, starts, weights))
    return embedding_bag(ids, vectors.double(), offsets, mode="sum", per_sample_weights=by)
