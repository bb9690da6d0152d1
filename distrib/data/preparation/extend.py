"""A dataset that continues another with more log, for `popshift update`."""

import dataclasses
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrib import files
from distrib.console import logger
from distrib.data.blocks import Block, Piles, size
from distrib.data.database import open_database
from distrib.data.dataset import SIDES, Dataset, Side
from distrib.data.ids import TEXT, first_text_id
from distrib.data.logs.carried import carried_options, read_next
from distrib.data.logs.id_files import read_ids
from distrib.data.logs.log import Log
from distrib.data.preparation import coding, pairs, returns, room, settle
from distrib.data.preparation.assemble import Assembly, log_entries
from distrib.data.preparation.coding import Codes
from distrib.data.preparation.forgetting import Forgotten
from distrib.data.preparation.holding import Holding
from distrib.data.preparation.known import Known
from distrib.data.preparation.parent import Parent
from distrib.data.preparation.settle import LATE, NEW, Contents, Settling
from distrib.data.preparation.tonight import Judge
from distrib.data.preparation.writer import in_final_order
from distrib.errors import UserError


def extend(
    dataset: Dataset,
    learnt_splits: Sequence[str],
    input: str | None,
    out: str | os.PathLike[str],
    catalog: str | None = None,
    forget_users: str | None = None,
    weights: dict[str, float] | None = None,
    night: Literal["judged", "accepted"] | None = None,
) -> Dataset:
    """The splits are `train`, which holds `learnt_splits`; `unlearnt`, if the dataset has others; and `new`.

    As a `night`, the rows may be held back, and those that are older than the dataset's end are the split `late`.
    """
    if dataset.is_per_user:
        raise UserError("split=last is a research split, which takes no later rows; train with split=temporal")
    if catalog and not dataset.catalog:
        raise UserError("catalog= adds to a run's catalogue, and this run has none; train a new run with catalog=")
    options, target = dataclasses.replace(carried_options(dataset, weights), catalog=catalog), files.location_of(out)
    forgotten = Forgotten(dataset, read_ids(forget_users, dataset, "user") if forget_users else [])
    parent = Parent(dataset, learnt_splits, forgotten.codes)
    contents = parent.contents(options.seed)
    with files.drafted_folder(target, "dataset", False) as folder:
        scratch, holding = folder.parent, Holding(dataset, folder.parent)
        with open_database(scratch / "log", options.timezone) as database:
            log = read_next(database, dataset, input, options, forgotten.among)
            for note in log.notes:
                logger.info(f"Note: {note}")
            room.check_for_rows(scratch, log)
            holding.add_to_log(database)
            own_ids = {side: ids.values for side, ids in coding.encode_ids(database).items()}
            piles = coding.load_rows(database, log, scratch)
        shutil.rmtree(scratch / "log")
        with piles, holding.take_from(piles) as held:
            codes = {side: coding.joint_codes(dataset.ids(side), own_ids[side]) for side in SIDES}
            judge, old_span = Judge(dataset, own_ids, codes, contents.span), contents.span
            log.dropped["forgotten"] = forgotten.drop(piles, own_ids["user"])
            forgotten.drop(held, own_ids["user"])
            is_known = codes["item"] < dataset.num_items
            log.dropped["forgotten"] += holding.drop_swapped(piles, forgotten.among(own_ids["item"]), is_known)
            if night:
                holding.drop_given_again(piles)
            _drop_old_rows(piles, log, dataset, parent, contents, codes, scratch)
            if night:
                holding.sift(piles, judge, night == "accepted")
            log.dropped["held"], log.rows_read = holding.kept, log.rows_read + holding.released
            entries: dict[str, Any] = {"held": holding.write(folder, own_ids), "forgotten_salt": forgotten.salt}
            entries["night_sizes"] = judge.sizes_after(is_learnt=not holding.fault)
            ids = {side: _joint_ids(dataset.ids(side), own_ids[side], codes[side], piles, side) for side in SIDES}
            settling = _settle(piles, codes, contents, parent, {side: len(ids[side]) for side in SIDES}, bool(night))
            log.dropped["duplicate"] = settling.duplicates
            forgotten.write(folder, old_span, contents.span)
            firsts = parent.firsts(settling.firsts)
            if not (firsts["user"] == 0).any():
                raise UserError(f"forget_users={forget_users} leaves no row that the run has learnt; train a new one")
            assembly = Assembly(folder, contents, ids, firsts, dataset.fingerprint)
            assembly.add_catalog(options, dataset.manifest["columns"]["item"], dataset.catalog)
            parent.write(assembly, folder, contents, in_final_order(piles, assembly.codes, contents, scratch))
        manifest = assembly.finish() | log_entries(log, options) | entries
        manifest["bounds"] = {NEW: [span[0], span[1] + 1]} if (span := contents.time_spans.get(NEW)) else {}
        manifest["filtered_until"] = parent.filtered_until
        manifest["update"] = _account(manifest, dataset) | holding.account()
        manifest["update"] |= {
            **{f"new_{side}s": int((assembly.codes[side][parent.logged[side] :] >= 0).sum()) for side in SIDES},
            "forgotten_users": len(parent.forgotten),
            "unmatched_ids": forgotten.report(only_forgets=not (input or catalog or weights)),
        }
        files.write_json(folder / "manifest.json", manifest)
    return Dataset(target)


def _account(manifest: dict[str, Any], parent: Dataset) -> dict[str, Any]:
    """What became of the rows. The manifest's `rows_read` comes to count the parent's too."""
    added = [split for split in (NEW, LATE) if split in manifest["rows"]]
    new_rows, all_rows = sum(manifest["rows"][split] for split in added), sum(manifest["rows"].values())
    manifest["rows_read"] += all_rows - new_rows
    assert manifest["rows_read"] == all_rows + sum(manifest["dropped"].values())
    return {
        "parent": parent.fingerprint,
        "new_rows": new_rows,
        "new_liked_rows": sum(manifest["splits"][split]["liked_rows"] for split in added),
        "late_rows": manifest["rows"].get(LATE, 0),
        "seen_rows": manifest["dropped"].get("seen_before", 0),
        "forgotten_rows": sum(parent.manifest["rows"].values()) - (all_rows - new_rows),
    }


def _drop_old_rows(
    piles: Piles, log: Log, dataset: Dataset, parent: Parent, contents: Contents, codes: Codes, scratch: Path
) -> None:
    piles.update(pairs.sorted_by_pair)
    counts = {"user": dataset.num_users, "item": dataset.num_items}
    inverses = {side: coding.inverse(codes[side], len(codes[side]) + counts[side]) for side in SIDES}
    log.dropped["seen_before"] = Known(dataset, contents, piles, inverses, scratch).drop()
    if (filtered_until := parent.filtered_until) is not None:
        log.dropped["min_count"] = piles.keep(lambda rows: rows["time"] > filtered_until)


def _joint_ids(old: pa.Array, own: pa.Array, codes: np.ndarray, piles: Piles, side: Side) -> pa.Array:
    """An id that only held rows have is null."""
    is_used = np.zeros(len(own), bool)
    for rows in piles:
        is_used[rows[side]] = True
    new = pc.if_else(is_used, own, None).filter(codes >= len(old))
    if pa.types.is_integer(old.type) and new.type == TEXT and (text := first_text_id(new.drop_null())) is not None:
        raise UserError(
            f"the new rows have the {side} {text[:60]!r}, and the run's {side} ids are integers, which its outputs "
            "would no longer be; fix or remove such rows, or train a new run on the whole log"
        )
    return pa.concat_arrays([old, new.cast(old.type)])


def _settle(
    piles: Piles, codes: Codes, contents: Contents, parent: Parent, sizes: dict[Side, int], sets_late_apart: bool
) -> Settling:
    """A pair's rows stay together in the joint codes, and so do a user's, which is all that settling needs."""
    place, span = contents.splits.index(NEW), contents.span
    settle.sort_and_mark_strays(piles, contents)

    def recoded(rows: Block) -> Block:
        is_late = np.zeros(size(rows), bool)
        if sets_late_apart and span:
            starts, lengths = pairs.runs(rows["user"], rows["item"])
            # Without repeats a pair's rows become one, at its latest time.
            times = rows["time"] if contents.repeats else rows["time"][starts + lengths - 1].repeat(lengths)
            is_late = times < span[1]
        return rows | {side: codes[side][rows[side]] for side in SIDES} | {"split": is_late + np.int8(place)}

    piles.update(recoded)
    contents.splits += [LATE] * any((rows["split"] > place).any() for rows in piles)
    settling = Settling(contents, range(place, len(contents.splits)), sizes, parent.logged["user"])
    returned = np.concatenate([np.empty(0, np.int64), *map(returns.returned_pairs, piles)])
    settling.run(piles, parent.rows_of(returned))
    if not contents.repeats:
        piles.update(lambda rows: rows | {"counted": ~parent.likes(rows)})
    return settling
