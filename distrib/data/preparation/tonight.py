"""Sets an update's rows beside the latest of its parent's, for `judging`."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from distrib.data.blocks import Block, Piles, joined, size, take
from distrib.data.dataset import SIDES, Dataset, Side
from distrib.data.parts import row_groups
from distrib.data.preparation import judging
from distrib.data.preparation.coding import Codes, joint_codes
from distrib.data.preparation.judging import Fault, Size
from distrib.data.preparation.spans import Span, UserTimes

# A larger night is judged by a sample of its users.
_MOST_ROWS = 50_000
_NIGHTS_READ, _FEWEST_READ = 8, 200_000
_EVER, _OLDEST_JUDGED = -(2**63), 31 * judging.DAY


class Judge:
    """`ids` are the log's, and `codes` the dataset's for them, with later ones for new ids. `span` is the dataset's."""

    def __init__(self, dataset: Dataset, ids: dict[Side, pa.Array], codes: Codes, span: Span | None) -> None:
        self._dataset, self._ids, self._codes, self._span = dataset, ids, codes, span
        self.sizes = [Size(*each) for each in dataset.manifest.get("night_sizes", [])]
        self.size: Size | None = None  # tonight's, once it has been judged

    def __call__(self, piles: Piles, held: list[Block]) -> Fault | None:
        start, end, times = self._span[1] if self._span else 0, 0, UserTimes()
        if self._span:
            for rows in piles:
                times.add(rows)
            end = max((times.span(self._span) or self._span)[1], start)
        count = sum(size(take(rows, rows["time"] >= start)) for rows in piles) if self._span else piles.num_rows
        stride = count // _MOST_ROWS + 1
        night = self._sample(map(self._recoded, piles), stride, start, end)
        older = (self._recoded(take(rows, rows["time"] < start)) for rows in (piles if self._span else ()))
        late = self._sample(older, stride, start - _OLDEST_JUDGED, end)
        if size(night) + size(late) < judging.FEWEST_ROWS:
            return None
        wanted = max(_FEWEST_READ, _NIGHTS_READ * max([count, *(each.rows for each in self.sizes[-_NIGHTS_READ:])]))
        past, fault = self._sample(self._latest(wanted), stride, _EVER, start), None
        if size(night) >= judging.FEWEST_ROWS:
            before = self._sample(map(self._recoded, held), stride, start, end)
            recent, has_times = take(past, slice(-wanted // stride, None)), bool(self._span)
            fault = judging.far_ahead(night, self._span, self.sizes) if self._span else None
            if not fault and (fault := judging.odd_ids(night, recent, before, has_times)):
                crossed = self._sample(self._crossed(piles), stride, start, end)
                if size(crossed) >= judging.FEWEST_FOR_IDS and not judging.odd_ids(crossed, recent, before, has_times):
                    fault = Fault(judging.SWAPPED, "its users and its items have changed places", follows_on=False)
            # Beside a backfill, any number of newer rows may come.
            if self._span and 2 * count > piles.num_rows:
                partial = self._incomplete(night, before, past, stride, start, end)
                fault = fault or partial
        return fault or (judging.odd_days(late, night, past) if self._span else None)

    def _incomplete(self, night: Block, before: Block, past: Block, stride: int, start: int, end: int) -> Fault | None:
        last = night["time"][-1]
        self.size = Size.of(night, stride, int(before["time"].max(initial=start, where=before["time"] < last)))
        if size(before) and last - before["time"][0] < judging.DAY:
            # Tonight may be the rest of a day that was held.
            night = self._sample([before, night], stride, start, end)
        return judging.incomplete(night, start, past, self.sizes, stride)

    def sizes_after(self, is_learnt: bool) -> list[Size]:
        return [*self.sizes, *filter(None, [self.size] * is_learnt)][-judging.SIZES_KEPT :]

    def _recoded(self, rows: Block) -> Block:
        return rows | {side: self._codes[side][rows[side]] for side in SIDES}

    def _crossed(self, piles: Piles) -> Iterable[Block]:
        """With each side's ids taken for the other's."""
        others = dict(zip(SIDES, reversed(SIDES), strict=True))
        codes = {side: joint_codes(self._dataset.ids(side), self._ids[other]) for side, other in others.items()}
        return (rows | {side: codes[side][rows[other]] for side, other in others.items()} for rows in piles)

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
        since = _EVER
        for group in reversed(row_groups(dataset.stored, dataset.parts)):
            if (count := count - group.rows) <= 0:
                since = group.first
                break
        for part in dataset.parts:
            for rows in part.rows(dataset.stored, dataset.splits, names, clipped=True, since=since):
                yield take(rows, rows["time"] >= min(since, self._span[1]))
