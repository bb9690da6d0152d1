"""A dataset that continues another with more log, for `popshift update`."""

import dataclasses
import os
import shutil
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distrib import files
from distrib.console import logger
from distrib.data.batches import Block, Piles
from distrib.data.database import open_database
from distrib.data.dataset import SIDES, Dataset, Side
from distrib.data.ids import codes_of, exact_codes
from distrib.data.logs.carried import carried_options, read_next
from distrib.data.logs.id_files import read_ids
from distrib.data.preparation import coding, room, settle
from distrib.data.preparation.assemble import Assembly, log_entries
from distrib.data.preparation.known import Known
from distrib.data.preparation.parent import Codes, Parent
from distrib.data.preparation.settle import Contents, Settling
from distrib.data.preparation.writer import in_final_order
from distrib.errors import UserError


class Extended(NamedTuple):
    dataset: Dataset
    # Where forgetting has moved them: the parent's code of each user and item that is warm in `train`.
    old_codes: Codes | None


def extend(
    dataset: Dataset,
    learnt_splits: Sequence[str],
    input: str | None,
    out: str | os.PathLike[str],
    catalog: str | None = None,
    forget_users: str | None = None,
    weights: dict[str, float] | None = None,
) -> Extended:
    """The splits are `train`, which holds `learnt_splits`; `unlearnt`, if the dataset has others; and `new`."""
    if dataset.is_per_user:
        raise UserError("split=last is a research split, which takes no later rows; train with split=temporal")
    if catalog and not dataset.catalog:
        raise UserError("catalog= adds to a run's catalogue, and this run has none; train a new run with catalog=")
    options, target = dataclasses.replace(carried_options(dataset, weights), catalog=catalog), files.location_of(out)
    to_forget = read_ids(forget_users, dataset, "user") if forget_users else []
    parent = Parent(dataset, learnt_splits, _codes_among(dataset.ids("user"), to_forget))
    contents = parent.contents(options.seed)
    with files.staged_folder(target, "dataset", False) as folder:
        scratch = folder.parent
        with open_database(scratch / "log", options.timezone) as database:
            log = read_next(database, dataset, input, options)
            for note in log.notes:
                logger.info(f"Note: {note}")
            room.check_for_rows(scratch, log)
            own_ids = coding.encode_ids(database)
            piles = coding.load_rows(database, log, scratch)
        shutil.rmtree(scratch / "log")
        with piles:
            ids, codes = _joint_ids(dataset, own_ids)
            unwanted = _codes_among(own_ids["user"].values, to_forget)
            log.dropped["forgotten"] = piles.keep(lambda rows: ~np.isin(rows["user"], unwanted))
            settle.sort_and_mark_strays(piles, contents)
            inverses = {side: _inverse(codes[side], len(ids[side])) for side in SIDES}
            log.dropped["seen_before"] = Known(dataset, contents, piles, inverses, scratch).drop()
            if (filtered_until := parent.filtered_until) is not None:
                log.dropped["min_count"] = piles.keep(lambda rows: rows["time"] > filtered_until)
            settling = _settle(piles, codes, contents, {side: len(ids[side]) for side in SIDES}, dataset.num_users)
            log.dropped["duplicate"] = settling.duplicates
            if not dataset.repeats:
                piles.update(lambda rows: rows | {"counted": ~parent.likes(rows)})

            firsts = parent.firsts(settling.firsts)
            orders, finals = ({side: coding.final_order(firsts[side])[part] for side in SIDES} for part in range(2))
            assembly = Assembly(
                folder, contents, {side: ids[side].take(orders[side]) for side in SIDES}, dataset.fingerprint
            )
            warm = {side: int((firsts[side] == 0).sum()) for side in SIDES}
            if not warm["user"]:
                raise UserError(f"forget_users={forget_users} leaves no row that the run has learnt; train a new one")
            assembly.add_catalog(options, warm["item"], dataset.manifest["columns"]["item"], dataset.catalog)
            parent.write(assembly, folder, contents, finals, in_final_order(piles, finals, contents, scratch))
        manifest = assembly.finish() | log_entries(log, options)
        manifest["bounds"] = {"new": [span[0], span[1] + 1]} if (span := contents.time_spans.get("new")) else {}
        manifest["filtered_until"] = filtered_until
        old_rows = sum(dataset.manifest["rows"].values())
        forgotten_rows = old_rows - sum(manifest["rows"].values()) + manifest["rows"]["new"]
        manifest["rows_read"] += old_rows - forgotten_rows
        manifest["update"] = {
            "parent": dataset.fingerprint,
            "new_rows": manifest["rows"]["new"],
            "new_liked_rows": manifest["splits"]["new"]["liked_rows"],
            "seen_rows": log.dropped["seen_before"],
            **{f"new_{side}s": int((orders[side] >= parent.logged[side]).sum()) for side in SIDES},
            "forgotten_users": len(parent.forgotten),
            "forgotten_rows": forgotten_rows,
        }
        assert manifest["rows_read"] == sum(manifest["rows"].values()) + sum(manifest["dropped"].values())
        files.write_json(folder / "manifest.json", manifest)
    old_codes = {side: orders[side][: warm[side]] for side in SIDES}
    return Extended(Dataset(target), old_codes if len(parent.forgotten) else None)


def _codes_among(known: pa.Array, ids: list[str]) -> np.ndarray:
    codes = codes_of(known, ids, loosely=True) if ids else np.empty(0, np.int64)
    return np.unique(codes[codes >= 0])


def _joint_ids(dataset: Dataset, own_ids: dict[Side, coding.IdsByCode]) -> tuple[dict[Side, pa.Array], Codes]:
    """The dataset's ids and then the log's new ones, and the place among them of each of the log's."""
    ids, codes = {}, {}
    for side in SIDES:
        old = dataset.ids(side)
        own = own_ids[side].values.cast(old.type)
        places = exact_codes(old, own)
        is_new = places < 0
        places[is_new] = len(old) + np.arange(is_new.sum())
        ids[side], codes[side] = pa.concat_arrays([old, own.filter(is_new)]), places
    return ids, codes


def _inverse(codes: np.ndarray, count: int) -> np.ndarray:
    """Where each of `count` codes is among `codes`, or −1."""
    places, known = np.full(count, -1, np.int32), np.flatnonzero(codes >= 0)
    places[codes[known]] = known
    return places


def _settle(piles: Piles, codes: Codes, contents: Contents, sizes: dict[Side, int], known_users: int) -> Settling:
    """A pair's rows stay together in the joint codes, and so do a user's, which is all that settling needs."""
    place = len(contents.splits) - 1

    def recoded(rows: Block) -> Block:
        return rows | {side: codes[side][rows[side]] for side in SIDES} | {"split": np.full_like(rows["split"], place)}

    piles.update(recoded)
    contents.set_aside["stray_time"] = sum(int(rows["aside"].sum()) for rows in piles)
    settling = Settling(contents, range(place, place + 1), sizes, known_users)
    settling.run(piles)
    return settling
