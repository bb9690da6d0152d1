"""A score that is a weighted sum of a few signals, whose weights are fitted on held-out rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distrib.data.history import History
from distrib.data.user_histories import UserHistories
from distrib.models.robust import signals
from distrib.models.scoring import ReadAt

RETURNING, VISITING = range(2)
_TYPICAL_LENGTH, _LONGEST = 10, 200


class Blend(torch.nn.Module):
    """A signal's weight is a + b · log(the history's length), with one (a, b) for each kind of user.

    A user is visiting if their latest row is later than the model's. What they do next then follows from that row
    far more, and from the trend far less.
    """

    weights: Tensor  # [kinds, 2, signals]

    def __init__(self, history: History, without: Sequence[str]) -> None:
        super().__init__()
        self._end_time = history.end_time
        levels = torch.tensor(signals.default_weights(history.dataset.has_times, without))
        self.register_buffer("weights", torch.stack([levels, torch.zeros_like(levels)], 1))

    def kinds(self, histories: UserHistories) -> np.ndarray:
        if histories.times is None:
            return np.full(len(histories), RETURNING)
        return (histories.times[histories.offsets[1:] - 1] > self._end_time).astype(np.int64)

    def slopes(self, histories: UserHistories) -> np.ndarray:
        """What multiplies each user's b."""
        return np.log((1 + np.minimum(histories.lengths, _LONGEST)) / _TYPICAL_LENGTH, dtype=np.float32)

    def of_users(self, histories: UserHistories) -> Tensor:
        """[users, signals]"""
        own = self.weights.cpu().numpy()[self.kinds(histories)]
        weights = own[:, 0] + self.slopes(histories)[:, None] * own[:, 1]
        # Among items that the fit saw few of, such as one category's, a negative weight would list the worst first.
        np.maximum(cosines := weights[:, signals.COSINES], 0, out=cosines)
        return torch.from_numpy(weights).to(self.weights.device)


class Blended:
    """A method whose score is `signals` · `blend.of_users`."""

    blend: Blend

    def signals(self, read_at: ReadAt, histories: UserHistories, items: np.ndarray) -> Tensor:
        """[users, C, signals] for each user's items [users, C]."""
        raise NotImplementedError
