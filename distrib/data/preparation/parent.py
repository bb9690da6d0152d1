"""The old rows of an updated dataset.

Their Parquet files are linked and their indexes merged. An update writes every row again only to forget users, to
leave format 1, or when the parts have become many.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from distrib import files
from distrib.data import rows_by_user
from distrib.data.blocks import Block, even_edges, joined, take
from distrib.data.dataset import SIDES, Dataset, Side
from distrib.data.parts import ParquetFile, Part, in_time_order
from distrib.data.preparation import histories
from distrib.data.preparation.assemble import Assembly
from distrib.data.preparation.coding import ABSENT, NEVER_LIKED, Codes, note_firsts
from distrib.data.preparation.indexes import find_pairs, merge_indexes
from distrib.data.preparation.pairs import pair_keys
from distrib.data.preparation.settle import NEW, Contents
from distrib.data.preparation.shares import Limits, Usage
from distrib.data.preparation.spans import Span, UserTimes, joined_spans

# Each part holds files open while it is read.
MOST_PARTS = 32


class Parent:
    def __init__(self, dataset: Dataset, learnt_splits: Sequence[str], forgotten: np.ndarray) -> None:
        assert tuple(learnt_splits) == dataset.splits[: len(learnt_splits)]
        self._dataset, self.forgotten = dataset, forgotten
        groups = {"train": dataset.splits[: len(learnt_splits)], "unlearnt": dataset.splits[len(learnt_splits) :]}
        self._groups = {name: splits for name, splits in groups.items() if splits}
        self._is_linked = dataset.format > 1 and not len(self.forgotten) and len(dataset.parts) < MOST_PARTS
        # Items past these are only in the catalogue.
        self.logged = {"user": dataset.num_users, "item": dataset.manifest.get("logged_items", dataset.num_items)}

    @property
    def filtered_until(self) -> int | None:
        """The end of a first log that `min_count` thinned. Giving that log again must not bring those rows back."""
        manifest = self._dataset.manifest
        if "update" in manifest or not manifest["dropped"].get("min_count"):
            return manifest.get("filtered_until")
        return max((span[1] for span in self._dataset.time_spans.values()), default=None)

    def contents(self, seed: int) -> Contents:
        dataset, manifest = self._dataset, self._dataset.manifest
        spans = {name: self._span(splits) for name, splits in self._groups.items() if dataset.has_times}
        return Contents(
            rule="none",
            splits=[*self._groups, NEW],
            has_times=dataset.has_times,
            has_ratings=dataset.has_ratings,
            has_weights=dataset.has_weights,
            repeats=dataset.repeats,
            seed=seed,
            is_bounded=True,
            min_rating=dataset.min_rating,
            top_rating=dataset.top_rating,
            weights=manifest.get("weights"),
            limits=Limits(**manifest["limits"]) if manifest.get("limits") else self._limits(),
            window=manifest.get("window"),
            time_spans={name: span for name, span in spans.items() if span},
        )

    def likes(self, rows: Block) -> np.ndarray:
        """Whether a split already has each row's pair as liked."""
        marks = np.zeros(len(rows["user"]), bool)
        for index in self._dataset.indexes.values():
            places = find_pairs(index.user_offsets, index.items, rows)
            marks[places >= 0] |= index.liked[places[places >= 0]]
        return marks

    def rows_of(self, pairs: np.ndarray) -> Block | None:
        """As they were logged. It takes a pass over three or four columns, which only a night with returns needs."""
        dataset, found = self._dataset, []
        is_asked = np.zeros(dataset.num_users + 1, bool)
        is_asked[(pairs >> 32).clip(max=dataset.num_users)] = True
        names = [*SIDES, "weight", *["time"] * dataset.has_times]
        for part in dataset.parts if len(pairs) else ():
            for rows in part.rows(dataset.stored, dataset.splits, names):
                rows = take(rows, is_asked[rows["user"]])
                found.append(take(rows, np.isin(pair_keys(rows), pairs)))
        return joined(found) if found else None

    def firsts(self, new: Codes) -> Codes:
        """Each id's first split with a liked row, given those of the new rows."""
        firsts = {side: new[side].copy() for side in SIDES}
        if not self._is_linked:
            for rows in self._rows(["user", "item", "split", "liked"]):
                note_firsts(firsts, rows)
            return firsts
        for side in SIDES:
            old = firsts[side][: self.logged[side]]
            old[old == ABSENT] = NEVER_LIKED
            for split in reversed(self._dataset.splits):
                old[self._is_liked(split, side)[: len(old)]] = split not in self._groups["train"]
        return firsts

    def write(self, assembly: Assembly, folder: Path, contents: Contents, new: Iterator[Block]) -> None:
        """With the `new` rows."""
        dataset, codes = self._dataset, assembly.codes
        if not self._is_linked:
            old = (rows | {side: codes[side][rows[side]] for side in SIDES} for rows in self._rows(contents.columns))
            rows = in_time_order([old, new]) if dataset.has_times else itertools.chain(old, new)
            return assembly.write_part(contents.splits, rows)
        for part in dataset.parts:
            if ParquetFile(dataset.stored[f"{part.folder}/rows.parquet"]).sizes:
                assembly.parts.append(self._linked(part, folder, f"parts/{len(assembly.parts)}", codes))
        for name, splits in self._groups.items():
            indexes = [dataset.indexes[split] for split in splits]
            merge_indexes(indexes, codes, folder / "index" / name, contents, assembly.sizes)
            assembly.rows[name] = sum(dataset.manifest["rows"][split] for split in splits)
            assembly.likes[name] = sum(dataset.manifest["splits"][split]["liked_rows"] for split in splits)
        assembly.write_part(contents.splits[len(self._groups) :], new)
        new_splits = np.repeat(np.arange(len(self._groups)), [len(splits) for splits in self._groups.values()])
        histories.put_before(folder / "histories", rows_by_user.columns_of(dataset), codes, new_splits)

    def _linked(self, part: Part, folder: Path, name: str, codes: Codes) -> Part:
        root = self._dataset.path
        names = ["rows.parquet", *(f"shuffled/{split}.parquet" for split in part.written_as)]
        files.copy_files(root / part.folder, folder / name, names)
        for side in SIDES:
            today = codes[side][: self.logged[side]]
            moved = part.moved_codes(self._dataset.stored, side)
            if moved is None:
                # Of the part's own codes, those past the last liked id are the only ones that can ever move.
                first = max(len(np.trim_zeros(self._is_liked(split, side), "b")) for split in self._dataset.splits)
                moved = np.append(first, np.arange(first, len(today))).astype(np.int32)
            np.save(folder / name / f"{side}_codes.npy", np.append(moved[:1], today[moved[1:]]))
        group_of = {split: group for group, splits in self._groups.items() for split in splits}
        return dataclasses.replace(part, folder=name, splits=[group_of[split] for split in part.splits])

    def _is_liked(self, split: str, side: Side) -> np.ndarray:
        index = self._dataset.indexes[split]
        return (index.user_counts if side == "user" else np.diff(index.item_offsets)) > 0

    def _rows(self, names: Sequence[str]) -> Iterator[Block]:
        """Those that are not forgotten, with their new splits."""
        num_learnt = len(self._groups["train"])
        for rows in self._dataset.rows(self._dataset.splits, names, as_logged=True):
            rows["split"] = (rows["split"] >= num_learnt).view(np.int8)
            if len((rows := take(rows, ~np.isin(rows["user"], self.forgotten)))["user"]):
                yield rows

    def _span(self, splits: Sequence[str]) -> Span | None:
        dataset = self._dataset
        if dataset.format > 1:
            return joined_spans([dataset.time_spans.get(split) for split in splits])
        # Format 1 took the first and last row's word for it.
        ends = np.full((dataset.num_users, 2), [2**63 - 1, -(2**63)])
        for rows in dataset.rows(splits, ["user", "time"]):
            np.minimum.at(ends[:, 0], rows["user"], rows["time"])
            np.maximum.at(ends[:, 1], rows["user"], rows["time"])
        users, times = np.flatnonzero(ends[:, 0] <= ends[:, 1]), UserTimes()
        times.add({"user": users.repeat(2), "time": ends[users].ravel()})
        return times.span()

    def _limits(self) -> Limits | None:
        """For a parent that has none: one of format 1, of a paper's split, or with few users when it was made."""
        index, usage = self._dataset.indexes["train"], Usage(self._dataset.repeats)
        lengths = np.diff(index.user_offsets)
        for users in np.split(np.arange(len(lengths)), even_edges(lengths)):
            owners, places = index.pairs_of(users)
            usage.add({"user": owners, "item": index.items[places]})
        return usage.limits()
