"""Sets an update's rows beside the latest of its parent's, for `judging`."""

from collections.abc import Iterable

import numpy as np

from distrib.data.blocks import Block, Piles, joined, size, take
from distrib.data.dataset import SIDES, Dataset, Side
from distrib.data.parts import row_groups
from distrib.data.preparation import judging
from distrib.data.preparation.judging import Fault, Size
from distrib.data.preparation.spans import Span, UserTimes

# A larger night is judged by a sample of its users.
_MOST_ROWS = 50_000
_NIGHTS_READ, _FEWEST_READ = 8, 200_000


class Judge:
    """`codes` are the dataset's for the log's own, with later ones for new ids. `span` is the dataset's."""

    def __init__(self, dataset: Dataset, codes: dict[Side, np.ndarray], span: Span | None) -> None:
        self._dataset, self._codes, self._span = dataset, codes, span
        self.sizes = [Size(*each) for each in dataset.manifest.get("night_sizes", [])]
        self.size: Size | None = None  # tonight's, once it has been judged

    def __call__(self, piles: Piles, held: list[Block]) -> Fault | None:
        """Rows that are older than the model are history, and are not judged."""
        start, end, times = self._span[1] if self._span else 0, 0, UserTimes()
        if self._span:
            for rows in piles:
                times.add(rows)
            end = max((times.span(self._span) or self._span)[1], start)
        count = sum(size(take(rows, rows["time"] >= start)) for rows in piles) if self._span else piles.num_rows
        stride = count // _MOST_ROWS + 1
        night = self._sample(map(self._recoded, piles), stride, start, end)
        if size(night) < judging.FEWEST_ROWS:
            return None
        wanted = max(_FEWEST_READ, _NIGHTS_READ * max([count, *(each.rows for each in self.sizes[-_NIGHTS_READ:])]))
        past = self._sample(self._latest(wanted), stride, -(2**63), start)
        before = self._sample(map(self._recoded, held), stride, start, end)
        fault = judging.far_ahead(night, self._span, self.sizes) if self._span else None
        fault = fault or judging.odd_ids(night, take(past, slice(-wanted // stride, None)), before, bool(self._span))
        # Beside a backfill, any number of newer rows may come.
        if not self._span or 2 * count <= piles.num_rows:
            return fault
        last = night["time"][-1]
        self.size = Size.of(night, stride, int(before["time"].max(initial=start, where=before["time"] < last)))
        if size(before) and last - before["time"][0] < judging.DAY:
            # Tonight may be the rest of a day that was held.
            night = self._sample([before, night], stride, start, end)
        return fault or judging.incomplete(night, start, past, self.sizes, stride)

    def sizes_after(self, is_learnt: bool) -> list[Size]:
        return [*self.sizes, *filter(None, [self.size] * is_learnt)][-judging.SIZES_KEPT :]

    def _recoded(self, rows: Block) -> Block:
        return rows | {side: self._codes[side][rows[side]] for side in SIDES}

    def _sample(self, batches: Iterable[Block], stride: int, start: int, end: int) -> Block:
        """In time order. Without times, any stretch of them is a random sample."""
        parts = [{name: np.empty(0, np.int64) for name in (*SIDES, "time")}]
        for rows in batches:
            times = rows["time"].clip(max=end) if self._span else np.zeros(size(rows), np.int64)
            kept = (times >= start) & (rows["user"] % stride == 0)
            parts.append(take({"user": rows["user"], "item": rows["item"], "time": times}, kept))
        rows = joined(parts)
        return take(
            rows,
            rows["time"].argsort(kind="stable") if self._span else np.random.default_rng(0).permutation(size(rows)),
        )

    def _latest(self, count: int) -> Iterable[Block]:
        """At least so many rows, if it has them. Older row groups are not read."""
        dataset, names = self._dataset, [*SIDES, *["time"] * bool(self._span)]
        if not self._span:
            for part in reversed(dataset.parts):
                for rows in part.rows(dataset.stored, dataset.splits, names):
                    yield rows
                    if (count := count - size(rows)) <= 0:
                        return
            return
        since = -(2**63)
        for group in reversed(row_groups(dataset.stored, dataset.parts)):
            if (count := count - group.rows) <= 0:
                since = group.first
                break
        for part in dataset.parts:
            for rows in part.rows(dataset.stored, dataset.splits, names, clipped=True, since=since):
                yield take(rows, rows["time"] >= min(since, self._span[1]))
