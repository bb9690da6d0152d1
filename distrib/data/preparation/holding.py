"""The nights that a run keeps without learning them, and when it lets them through.

`held.parquet` has their rows as the view `log` does, with the log's own ids. Its `part` is the night's number, from 1.
In piles that is the `split`, and tonight's is 0.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib.data.blocks import Block, Piles, take
from distrib.data.database import Database
from distrib.data.dataset import SIDES, Dataset, Side
from distrib.data.ids import TEXT
from distrib.data.preparation.judging import Fault
from distrib.data.preparation.known import covered, is_same_repeat

_FILE, _MOST_NIGHTS = "held.parquet", 30
# A change that is still there on this many nights in a row is taken to be real.
_NIGHTS_TO_LAST = 3


class Holding:
    _piles: Piles  # the held rows, once they have been taken from tonight's
    _again: list[int]  # the nights that tonight's input has again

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

    def sift(self, piles: Piles, judge: Callable[[Piles, list[Block]], Fault | None], accept: bool) -> None:
        """Leaves in `piles` what is to be learnt. `judge` gets tonight's rows, and those of the latest held nights."""
        self._again = self._drop_given_again(piles)
        if accept:
            self._release(piles, [*self._latest, *self._again] or [*self._kinds] * (not piles.num_rows))
        if not piles.num_rows:
            return
        # An accepted night is judged too, as its size is one that the next may have.
        fault = judge(piles, [take(rows, np.isin(rows["split"], self._latest)) for rows in self._piles])
        if not (fault and self._latest and fault.follows_on and fault.kind == self._kinds[self._latest[-1]]):
            self._latest = []
        if fault and not accept and len(self._latest) + 1 < _NIGHTS_TO_LAST:
            number, self.fault, self.kept = len(self._kinds) + 1, fault, self.kept + piles.num_rows
            self._kinds[number], self._latest = fault.kind, [*self._latest, number]
            piles.update(lambda rows: rows | {"split": np.full_like(rows["split"], number)})
            _move(piles, self._piles, [number])
        elif not accept:
            self._release(piles, self._latest)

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

    def _drop_given_again(self, piles: Piles) -> list[int]:
        """Returns the nights that tonight's rows include whole, which stay held.

        One that they include in part has been repaired, and a partial night is judged anew with its rest.
        """
        changed = {int(each) for rows in self._piles for each in np.unique(rows["split"][~covered(rows, piles)])}
        again = [number for number, kind in self._kinds.items() if number not in changed and kind != "size"]
        self._piles.keep(lambda rows: np.isin(rows["split"], again) | ~covered(rows, piles))
        self._latest = [number for number in self._latest if number in changed or number in again]

        def is_kept(rows: Block, held: Block) -> np.ndarray:
            return is_same_repeat(rows, take(held, np.isin(held["split"], again)))

        self.kept = piles.keep(lambda rows: ~covered(rows, self._piles, is_kept)) if again else 0
        return again

    def _release(self, piles: Piles, numbers: list[int]) -> None:
        """The rows of a partial night are sound, and go with the next that is learnt."""
        before = piles.num_rows
        _move(self._piles, piles, [*numbers, *(number for number, kind in self._kinds.items() if kind == "size")])
        self._latest, self.released = [], piles.num_rows - before
        # Those that were given again count as tonight's.
        again = self.kept - sum(int(np.isin(rows["split"], self._again).sum()) for rows in self._piles)
        self.kept, self.released = self.kept - again, self.released - again


def _move(source: Piles, target: Piles, numbers: list[int]) -> None:
    def stays(rows: Block) -> np.ndarray:
        moves = np.isin(rows["split"], numbers)
        target.add(take(rows, moves), rows["user"][moves])
        return ~moves

    if numbers:
        source.keep(stays)
