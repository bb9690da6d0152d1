"""Puts a dataset's folder together, and describes it in a manifest."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib import console
from distrib.data.blocks import Block, even_edges, spread, take
from distrib.data.catalog.build import build_catalog
from distrib.data.catalog.catalog import Catalog
from distrib.data.catalog.usage import ItemUsage
from distrib.data.database import open_database
from distrib.data.dataset import FORMAT, SIDES, Side, known_before, load_array
from distrib.data.logs.log import Log
from distrib.data.parts import Part
from distrib.data.preparation import coding, settle
from distrib.data.preparation.coding import Codes
from distrib.data.preparation.histories import HistoryWriter
from distrib.data.preparation.indexes import find_pairs, write_indexes
from distrib.data.preparation.settle import Contents
from distrib.data.preparation.writer import PartWriter
from distrib.data.prepare_options import SplitOptions

IdsBySide = Mapping[Side, coding.IdsByCode | pa.Array]


class Assembly:
    """It codes the ids by their `firsts`, the first split in which each is liked. An update also sets `parts`, `rows`
    and `likes`.
    """

    def __init__(self, folder: Path, contents: Contents, ids: IdsBySide, firsts: Codes, parent: str = "") -> None:
        self._folder, self._contents, self._warm_items = folder, contents, int((firsts["item"] == 0).sum())
        self.codes: Codes = {}  # each id's final one, or −1 if it has no row
        self._ids: dict[Side, pa.Array] = {}
        for side in SIDES:
            order = firsts[side].argsort(kind="stable")[: np.count_nonzero(firsts[side] != coding.ABSENT)]
            self._ids[side], self.codes[side] = ids[side].take(order), coding.inverse(order, len(firsts[side]))
        self._logged_items = len(self._ids["item"])
        self._catalog: dict[str, Any] | None = None
        settled = contents.rule, contents.splits, contents.repeats, contents.weights, parent
        self._digest = hashlib.sha256(repr(settled).encode())
        self.parts: list[Part] = []
        self.rows: dict[str, int] = {}
        self.likes: dict[str, int] = {}

    @property
    def sizes(self) -> dict[Side, int]:
        return {side: len(self._ids[side]) for side in SIDES}

    def add_catalog(
        self, options: SplitOptions, item_column: str, earlier: Catalog | None, usage: ItemUsage | None = None
    ) -> None:
        """Items that only the catalogue has are coded after all others."""
        if not options.catalog and not earlier:
            return
        known_by = self._contents.time_spans["train"][1] if self._contents.has_times else None

        def built(name: str, options: SplitOptions) -> tuple[pa.Array, dict[str, Any]]:
            with open_database(self._folder.parent / name, options.timezone) as database:
                items = self._ids["item"], self._warm_items, known_by, item_column
                return build_catalog(database, self._folder / name, options, *items, earlier, usage)

        self._ids["item"], entry = built("catalog", options)
        if options.catalog and earlier:
            # The old model is scored on the new rows with the catalogue that it had.
            built("catalog_before", dataclasses.replace(options, catalog=None))
        self._catalog = entry
        self._digest.update(entry["digest"].encode())

    def write_part(self, splits: list[str], ordered: Iterable[Block]) -> None:
        """The last of the dataset's splits, or all, from their rows in time order."""
        folder, contents = self._folder, self._contents
        part = Part(".", splits, splits, [contents.time_spans.get(split) for split in splits])
        with console.progress("Writing", 4, "step") as bar:
            keys = {side: self._write_ids(side) for side in SIDES}
            bar.update()
            writer = PartWriter(folder, part, contents, self.sizes, folder.parent)
            self._digest.update(writer.write_rows(ordered))
            bar.update()
            writer.write_shuffled(keys)
            bar.update()
            num_users, skipped = self.sizes["user"], len(contents.splits) - len(splits)
            histories = HistoryWriter(folder / "histories", contents, num_users, skipped, writer.has_whole_seconds)
            write_indexes(writer, [folder / "index" / split for split in splits], contents, self.sizes, histories.add)
            histories.finish()
        self.parts.append(part)
        self.rows |= dict(zip(splits, writer.rows.tolist(), strict=True))
        self.likes |= dict(zip(splits, writer.likes.tolist(), strict=True))

    def finish(self) -> dict[str, Any]:
        """The manifest's entries that follow from the rows."""
        contents = self._contents
        indexes = {split: _Index(self._folder / "index" / split) for split in contents.splits}
        train, held_out = indexes["train"], contents.splits[1:]
        return {
            "popshift": "dataset",
            "format": FORMAT,
            "fingerprint": self._digest.hexdigest(),
            **{f"{side}s": size for side, size in self.sizes.items()},
            "logged_items": self._logged_items,
            "rows": {split: self.rows[split] for split in contents.splits},
            **settle.manifest_entries(contents),
            "splits": {
                split: {"liked_rows": self.likes[split]} | index.tally(train) for split, index in indexes.items()
            },
            "repeated_pairs": {
                split: indexes[split].pairs_in(
                    [indexes[name] for name in known_before(contents.rule, contents.splits, split)]
                )
                for split in held_out
            },
            "kl_from_train": {
                split: popularity_shift(train.counts["item"], indexes[split].counts["item"]) for split in held_out
            },
            "parts": [dataclasses.asdict(part) for part in self.parts],
            "catalog": self._catalog,
        }

    def _write_ids(self, side: Side) -> np.ndarray:
        ids, keys = self._ids[side], coding.keys_of(self._ids[side])
        coding.check_count(side, len(ids))
        pq.write_table(
            pa.table({"id": ids}), self._folder / f"{side}s.parquet", use_dictionary=False, compression="zstd"
        )
        (self._folder / "index").mkdir(exist_ok=True)
        np.save(self._folder / "index" / f"{side}_keys.npy", keys)
        for array in coding.text_of(ids):
            self._digest.update(hashlib.sha256(array.data).digest())
        return keys


class _Index:
    def __init__(self, folder: Path) -> None:
        self._offsets, self._items = load_array(folder / "user_offsets.npy"), load_array(folder / "items.npy")
        self._folder = folder

    @property
    def counts(self) -> dict[Side, np.ndarray]:
        return {side: load_array(self._folder / f"{side}_counts.npy").astype(np.int64) for side in SIDES}

    def tally(self, train: "_Index") -> dict[str, int]:
        counts, warm = self.counts, train.counts
        present = {"user": np.diff(self._offsets) > 0, "item": np.zeros(len(counts["item"]), bool)}
        for items in np.array_split(self._items, len(self._items) // (1 << 20) + 1):
            present["item"][items] = True
        return {
            **{f"{side}s": int(present[side].sum()) for side in SIDES},
            **{f"cold_{side}s": int((present[side] & (warm[side] == 0)).sum()) for side in SIDES},
        }

    def pairs_in(self, others: Sequence["_Index"]) -> int:
        lengths, count = np.diff(self._offsets), 0
        for users in np.split(np.arange(len(lengths)), even_edges(lengths)):
            owners, places = spread(self._offsets[users], lengths[users])
            left = {"user": users[owners], "item": self._items[places]}
            for other in others:
                left = take(left, find_pairs(other._offsets, other._items, left) < 0)
            count += len(places) - len(left["user"])
        return count


def popularity_shift(train_counts: np.ndarray, other_counts: np.ndarray) -> float:
    """KL(train ‖ other) over item counts, with one added to each."""
    train, other = ((counts + 1) / (counts + 1).sum() for counts in (train_counts, other_counts))
    return float(np.sum(train * np.log(train / other)))


def log_entries(log: Log, options: SplitOptions) -> dict[str, Any]:
    """The manifest's account of how the log was read."""
    recorded = dataclasses.asdict(options)
    return {
        "rows_read": log.rows_read,
        "dropped": {reason: count for reason, count in log.dropped.items() if count},
        "files_read": log.files_read,
        "files_skipped": log.files_skipped,
        "columns": log.columns,
        "settled": log.settled,
        "options": {field.name: recorded[field.name] for field in dataclasses.fields(SplitOptions)},
    }
