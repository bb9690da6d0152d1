"""How popularity moved in the log. Rows are streamed, so memory follows the number of ids."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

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

    def numbered() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        start = 0
        for rows in dataset.rows(splits, ["item", "time", "liked"]):
            items = rows["item"][rows["liked"]]
            yield start + np.arange(len(items)), items, rows["time"][rows["liked"]]
            start += len(items)

    counts = np.zeros((len(COHORT_PERIODS), dataset.num_items), np.int64)
    middles, times = (2 * np.arange(PERIODS) + 1) * total // (2 * PERIODS), []
    for numbers, items, row_times in numbered():
        times.append(row_times[np.isin(numbers, middles)])
        for own, period in zip(counts, COHORT_PERIODS, strict=True):
            np.add.at(own, items[(numbers % 2 == 0) & (numbers * PERIODS // total == period)], 1)
    size = min(max(round(_COHORT_SHARE * dataset.num_items), _SMALLEST_COHORT), -(-dataset.num_items // 3))
    members = np.zeros(counts.shape, bool)
    np.put_along_axis(members, np.argsort(-counts, axis=1, kind="stable")[:, :size], True, axis=1)
    members &= counts > 0
    taken, sizes = np.zeros((len(COHORT_PERIODS), PERIODS)), np.zeros(PERIODS)
    for numbers, items, _ in numbered():
        odd = numbers % 2 == 1
        periods = numbers[odd] * PERIODS // total
        sizes += np.bincount(periods, minlength=PERIODS)
        taken += [np.bincount(periods, own[items[odd]], minlength=PERIODS) for own in members]
    return Cohorts(size, np.concatenate(times), taken / sizes)
