"""What an update trains on: the rows that the model has not learnt, among a fresh sample of the log in each epoch."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib.data.dataset import SHUFFLED_ROW_GROUP, SIDES, Dataset
from distrib.data.history import History
from distrib.data.ids import codes_of
from distrib.data.stream import Layout, Rows, ShuffledStream
from distrib.kernels import randomness


class ReplayStream(ShuffledStream):
    """Each row group of `new` is mixed with `replay` times as many rows of `whole`, drawn by (seed, epoch, group).

    A method with a schedule sees `method_epoch` throughout, so that it goes on as it ended.
    """

    def __init__(
        self,
        new: Sequence[Path],
        whole: Path,
        replay: float,
        method_epoch: int,
        layout: Layout,
        groups: np.ndarray,
        seed: int,
        with_times: bool,
    ) -> None:
        super().__init__(new, layout, groups, seed, with_times)
        self._whole = ShuffledStream([whole], layout, groups, seed, with_times)
        self._method_epoch = method_epoch
        self._replayed = np.minimum(replay, self._whole.num_rows / self.num_rows) * self._sizes
        self._replayed = self._replayed.astype(np.int64)
        self._sizes = self._sizes + self._replayed
        self.num_rows = int(self._sizes.sum())
        self.steps_per_epoch = -(-self.num_rows // layout.batch_size)

    def _load(self, key: int, piece: int) -> np.ndarray:
        parts, missing = [super()._load(key, piece)], self._replayed[piece]
        key, count = randomness.key_of(key, "replay", int(piece)), len(self._whole._sizes)
        # The rows are stored in the order of a hash, so each row group is a random sample.
        for other in randomness.permutation(key, count, count):
            if not missing:
                break
            parts.append(self._whole._load(key, other)[:, :missing])
            missing -= parts[-1].shape[1]
        rows = np.concatenate(parts, axis=1)
        return rows.take(randomness.permutation(key, count + 1, rows.shape[1]), axis=1)

    def _make(self, step: int, columns: list[np.ndarray], weights: np.ndarray, groups: np.ndarray) -> Rows:
        return dataclasses.replace(super()._make(step, columns, weights, groups), epoch=self._method_epoch)


def write_unlearnt(old: Dataset, learnt_splits: Sequence[str], new: History, folder: Path) -> None:
    """In the new codes, the log's added rows and the held-out rows of a run that was never refitted."""
    folder.mkdir()
    (new.dataset.path / "shuffled" / "new.parquet").rename(folder / "new.parquet")
    for split in (split for split in old.splits if split not in learnt_splits):
        codes = {side: codes_of(new.dataset.ids(side), old.ids(side)).astype(np.int32) for side in SIDES}
        source = pq.ParquetFile(old.path / "shuffled" / f"{split}.parquet")
        with pq.ParquetWriter(folder / f"old-{split}.parquet", source.schema_arrow) as writer:
            for batch in source.iter_batches(SHUFFLED_ROW_GROUP):
                columns = {name: batch[name].to_numpy() for name in batch.schema.names}
                columns |= {side: codes[side][columns[side]] for side in SIDES}
                # A later dislike may have taken a user's or an item's only like.
                warm = (columns["user"] < new.num_users) & (columns["item"] < new.num_items)
                if warm.any():
                    writer.write_table(pa.table(columns, schema=source.schema_arrow).filter(warm))


def unlearnt_files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("*.parquet")) if pq.read_metadata(path).num_rows]
