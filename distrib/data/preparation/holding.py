"""The nights that a run keeps without learning them, and when it lets them through.

`held.parquet` has their rows as the view `log` does, with the log's own ids. Its `part` is the night's number, from 1.
In piles that is the `split`, and tonight's is 0.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib.data.blocks import Block, Piles, take
from distrib.data.database import Database
from distrib.data.dataset import SIDES, Dataset, Side
from distrib.data.ids import TEXT
from distrib.data.preparation.judging import DAY, NIGHTS_TO_LAST, SWAPPED, Fault
from distrib.data.preparation.known import covered, is_same_repeat

_FILE, _MOST_NIGHTS = "held.parquet", 30
# A night with fewer wrong rows than the rest of this would not have been held.
_PART_GIVEN_AGAIN = 0.8


class Holding:
    _piles: Piles  # the held rows, once they have been taken from tonight's
    _again: dict[int, int]  # the nights that tonight's input has again, and how many of their rows

    def __init__(self, dataset: Dataset, scratch: Path) -> None:
        self._dataset, self._scratch, stored = dataset, scratch, dataset.manifest.get("held", {})
        self._kinds: dict[int, str] = dict(enumerate(stored.get("kinds", []), 1))  # of each night's fault
        # The last nights, if they were held for one cause and none has been learnt since.
        self._latest = [*self._kinds][len(self._kinds) - stored.get("in_a_row", 0) :]
        self.fault: Fault | None = None  # for which tonight is held
        self.kept = self.released = 0  # tonight's rows that are not learnt, and earlier nights' that are

    def add_to_log(self, database: Database) -> None:
        if self._kinds:
            self._dataset.stored[_FILE].checked()
            database.run("ALTER VIEW log RENAME TO tonight")
            held = f"read_parquet({database.path(self._dataset.path / _FILE)}, hive_partitioning = false)"
            database.run(f"CREATE VIEW log AS FROM tonight UNION ALL BY NAME FROM {held}")

    def take_from(self, piles: Piles) -> Piles:
        self._piles = Piles(piles.edges, self._scratch)
        _move(piles, self._piles, [*self._kinds])
        return self._piles

    def drop_given_again(self, piles: Piles) -> None:
        """Takes from tonight's rows the nights that they hold nearly whole, which stay held.

        One of which they hold less has been repaired, and a partial night is judged anew with its rest.
        """
        counts = np.zeros((len(self._kinds) + 1, 2))
        for rows in self._piles:
            np.add.at(counts, (rows["split"], covered(rows, piles).astype(int)), 1)
        is_again = counts[:, 1] >= _PART_GIVEN_AGAIN * counts.sum(1).clip(min=1)
        again = [number for number, kind in self._kinds.items() if is_again[number] and kind != "size"]
        self._again = {number: int(counts[number, 1]) for number in again}
        self._piles.keep(lambda rows: np.isin(rows["split"], again) | ~covered(rows, piles))
        self._latest = [number for number in self._latest if counts[number, 0] or number in self._again]

        def is_kept(rows: Block, held: Block) -> np.ndarray:
            return is_same_repeat(rows, take(held, np.isin(held["split"], again)))

        self.kept = piles.keep(lambda rows: ~covered(rows, self._piles, is_kept)) if self._again else 0

    def drop_swapped(self, piles: Piles, is_forgotten: np.ndarray, is_known: np.ndarray) -> int:
        """A swapped night has its users' ids for items. The marks are by item. Returns how many of tonight's go."""
        swapped, dropped = [number for number, kind in self._kinds.items() if kind == SWAPPED], 0
        for number in swapped if is_forgotten.any() else ():
            times = [rows["time"][rows["split"] == number] for rows in self._piles if "time" in rows]
            span = (own.min(), own.max()) if len(own := np.concatenate([np.empty(0, np.int64), *times])) else (0, 0)
            dropped += piles.keep(partial(_is_not_of, is_forgotten & ~is_known, span))
        self._piles.keep(lambda rows: ~(np.isin(rows["split"], swapped) & is_forgotten[rows["item"]]))
        return dropped

    def sift(self, piles: Piles, judge: Callable[[Piles, list[Block]], Fault | None], accept: bool) -> None:
        """Leaves in `piles` what is to be learnt. `judge` gets tonight's rows, and those of the latest held nights."""
        if accept and self._kinds and not piles.num_rows:
            named = max(self._again or self._kinds)
            self._release(piles, self._latest if named in self._latest else [named])
        if not piles.num_rows:
            return
        # An accepted night is judged too, as its size is one that the next may have.
        fault = judge(piles, [take(rows, np.isin(rows["split"], self._latest)) for rows in self._piles])
        is_same = fault and self._latest and fault.follows_on and fault.kind == self._kinds[self._latest[-1]]
        if not (is_same or (accept and not fault and set(self._latest) & set(self._again))):
            self._latest = []
        if not fault or accept or len(self._latest) + 1 >= NIGHTS_TO_LAST:
            return self._release(piles, self._latest)
        number, self.fault, before = len(self._kinds) + 1, fault, piles.num_rows
        self._kinds[number], self._latest = fault.kind, [*self._latest, number]

        def marked(rows: Block) -> Block:
            is_held = np.isin(rows["time"] // DAY, fault.days) if fault.days else True
            return rows | {"split": np.where(is_held, number, rows["split"]).astype(rows["split"].dtype)}

        piles.update(marked)
        _move(piles, self._piles, [number])
        self.kept += before - piles.num_rows

    def write(self, folder: Path, ids: dict[Side, pa.Array]) -> dict[str, Any]:
        """Returns the manifest's `held`."""
        numbers = np.unique(np.concatenate([[], *(np.unique(rows["split"]) for rows in self._piles)]))[-_MOST_NIGHTS:]
        self._piles.keep(lambda rows: np.isin(rows["split"], numbers))
        writer = None
        for rows in self._piles:
            columns = {f"{side}_id": ids[side].take(rows.pop(side)).cast(TEXT) for side in SIDES}
            columns |= {"part": numbers.searchsorted(rows.pop("split")) + 1, "positive": rows.pop("liked")}
            table = pa.table(columns | rows)
            writer = writer or pq.ParquetWriter(folder / _FILE, table.schema, compression="zstd")
            writer.write_table(table)
        if writer:
            writer.close()
        kinds = [self._kinds[int(number)] for number in numbers]
        return {"rows": self._piles.num_rows, "kinds": kinds, "in_a_row": int(np.isin(numbers, self._latest).sum())}

    def account(self) -> dict[str, Any]:
        return {"held": self.fault and self.fault.words, "held_rows": self.kept, "released_rows": self.released}

    def _release(self, piles: Piles, numbers: list[int]) -> None:
        """The rows of a partial night are sound, and go with the next that is learnt."""
        before = piles.num_rows
        _move(self._piles, piles, [*numbers, *(number for number, kind in self._kinds.items() if kind == "size")])
        # Those that were given again count as tonight's.
        again = sum(self._again.pop(number, 0) for number in numbers)
        self._latest, self.kept, self.released = [], self.kept - again, self.released + piles.num_rows - before - again


def _is_not_of(items: np.ndarray, span: tuple[int, int], rows: Block) -> np.ndarray:
    times = rows.get("time", 0)
    return ~(items[rows["item"]] & (span[0] <= times) & (times <= span[1]))


def _move(source: Piles, target: Piles, numbers: list[int]) -> None:
    def stays(rows: Block) -> np.ndarray:
        moves = np.isin(rows["split"], numbers)
        target.add(take(rows, moves), rows["user"][moves])
        return ~moves

    if numbers:
        source.keep(stays)
