"""How popularity moved in the log. Rows are streamed, so memory follows the number of ids."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from distrib.data.blocks import take
from distrib.data.dataset import SIDES, Dataset
from distrib.data.history import TAIL, History
from distrib.report.examples import item_names

PERIODS = 12
COHORT_PERIODS = (0, 5, 11)
_COHORT_SHARE, _SMALLEST_COHORT = 0.01, 10
_FEWEST_ROWS_A_PERIOD = 20


class Cohorts(NamedTuple):
    size: int
    times: np.ndarray  # [PERIODS]: each period's median time
    shares: np.ndarray  # [COHORT_PERIODS, PERIODS]


class Mover(NamedTuple):
    name: str
    before: float
    after: float


def item_counts(dataset: Dataset, split: str) -> np.ndarray:
    """The split's liked rows, of which an index counts only some."""
    counts = np.zeros(dataset.num_items, np.int64)
    for rows in dataset.rows([split], ["item", "liked"]):
        np.add.at(counts, rows["item"][rows["liked"]], 1)
    return counts


def shares_by_decile(history: History, split: str) -> np.ndarray:
    """The split's liked rows on each tenth of the items, most popular in training first, and last on cold items."""
    groups = np.full(history.dataset.num_items, 10)
    groups[np.argsort(-history.item_counts, kind="stable")] = np.arange(history.num_items) * 10 // history.num_items
    counts = item_counts(history.dataset, split)
    return np.bincount(groups, counts, minlength=11) / counts.sum()


def shares_by_thirds(history: History, splits: Sequence[str]) -> dict[str, np.ndarray]:
    """Each split's liked rows by [user's third, item's third]. Cold users and items count as tail."""
    dataset = history.dataset
    users, items = (
        np.pad(
            history.thirds(side), (0, dataset.manifest[f"{side}s"] - len(history.counts(side))), constant_values=TAIL
        )
        for side in SIDES
    )
    counts = np.zeros(9 * len(dataset.splits))
    for rows in dataset.rows(splits, ["user", "item", "split", "liked"]):
        cells = rows["split"].astype(np.int64) * 9 + users[rows["user"]] * 3 + items[rows["item"]]
        counts += np.bincount(cells[rows["liked"]], minlength=len(counts))
    by_split = dict(zip(dataset.splits, counts.reshape(-1, 3, 3), strict=True))
    return {split: by_split[split] / by_split[split].sum() for split in splits}


def movers(dataset: Dataset, split: str, count: int) -> tuple[list[Mover], list[Mover]]:
    """The items whose share of the liked rows rose most from train to `split`, and those whose share fell most."""
    before, after = (counts / counts.sum() for counts in (item_counts(dataset, name) for name in ("train", split)))

    def largest(change: np.ndarray) -> list[Mover]:
        items = np.argsort(-change, kind="stable")[:count]
        items = items[change[items] > 0]
        return list(map(Mover, item_names(dataset, items), before[items], after[items]))

    return largest(after - before), largest(before - after)


def cohorts(dataset: Dataset, splits: Sequence[str]) -> Cohorts | None:
    """The share of each period's liked rows that goes to the top items of an early, a middle and the last period.

    Even rows choose the items and odd rows measure them. Otherwise luck alone would draw a peak in their own period.
    """
    total = sum(int(dataset.indexes[split].user_counts.sum()) for split in splits)
    if not dataset.has_times or total < PERIODS * _FEWEST_ROWS_A_PERIOD:
        return None

    edges = -(-np.arange(PERIODS + 1) * total // PERIODS)
    middles = (2 * np.arange(PERIODS) + 1) * total // (2 * PERIODS)

    def halves(parity: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """In pieces: a period, the items of its even or odd rows, and any median times."""
        start = 0
        for rows in dataset.rows(splits, ["item", "time", "liked"]):
            rows = take(rows, rows.pop("liked"))
            bounds, own = (edges - start).clip(0, len(rows["item"])), middles - start
            for period, (first, stop) in enumerate(pairwise(bounds)):
                middle = slice(*np.clip([own[period], own[period] + 1], first, stop))
                yield period, rows["item"][first + (start + first + parity) % 2 : stop : 2], rows["time"][middle]
            start += len(rows["item"])

    counts, times = np.zeros((len(COHORT_PERIODS), dataset.num_items), np.int64), []
    for period, items, middle in halves(0):
        times.append(middle.copy())
        if period in COHORT_PERIODS:
            np.add.at(counts[COHORT_PERIODS.index(period)], items, 1)
    size = min(max(round(_COHORT_SHARE * dataset.num_items), _SMALLEST_COHORT), -(-dataset.num_items // 3))
    members = np.zeros(counts.shape, bool)
    np.put_along_axis(members, np.argsort(-counts, axis=1, kind="stable")[:, :size], True, axis=1)
    members &= counts > 0
    taken, sizes = np.zeros((len(COHORT_PERIODS), PERIODS)), np.zeros(PERIODS)
    for period, items, _ in halves(1):
        sizes[period] += len(items)
        taken[:, period] += np.count_nonzero(members.take(items, axis=1), axis=1)
    return Cohorts(size, np.concatenate(times), taken / sizes)
