"""What a later stage trains on: the rows that the model has not learnt, among a fresh sample of all in each epoch."""

from collections.abc import Sequence

import numpy as np

from distrib.data.blocks import Block, joined, size, take
from distrib.data.history import History
from distrib.data.stream import Layout, Pieces, ShuffledStream, Stream
from distrib.kernels import randomness


class ReplayStream(ShuffledStream):
    """Each piece of `new` is mixed with `replay` times as many rows of `whole`, drawn by (seed, epoch, piece).

    A method with a schedule sees `method_epoch` throughout, so that it goes on as it ended.
    """

    def __init__(
        self,
        new: Pieces,
        whole: Pieces,
        replay: float,
        method_epoch: int,
        layout: Layout,
        groups: np.ndarray,
        seed: int,
    ) -> None:
        self._whole, self._method_epoch = whole, method_epoch
        self._replayed = (min(replay, whole.num_rows / new.num_rows) * new.sizes).astype(np.int64)
        super().__init__(new, layout, groups, seed, new.sizes + self._replayed)

    def _load(self, key: int, piece: int) -> Block:
        parts, missing = [super()._load(key, piece)], self._replayed[piece]
        key, count = randomness.key_of(key, "replay", int(piece)), len(self._whole.sizes)
        for other in randomness.permutation(key, count, count):
            if not missing:
                break
            parts.append(take(self._whole.load(key, other), slice(missing)))
            missing -= size(parts[-1])
        # Each part is in a random order already. Spreading it evenly keeps that order, whatever the others hold.
        spots = np.concatenate([(np.arange(size(part)) + 0.5) / size(part) for part in parts])
        return take(joined(parts), spots.argsort(kind="stable"))

    def _epoch_of(self, step: int) -> int:
        return self._method_epoch


def continued_stream(
    history: History,
    new_splits: Sequence[str],
    replay: float,
    method_epoch: int,
    layout: Layout,
    groups: np.ndarray,
    seed: int,
    times: bool,
) -> Stream | None:
    """None if `new_splits`, which are among the history's, have no liked row."""
    new, whole = (Pieces.of(history.dataset, splits, times) for splits in (new_splits, history.splits))
    return ReplayStream(new, whole, replay, method_epoch, layout, groups, seed) if new.num_rows else None
