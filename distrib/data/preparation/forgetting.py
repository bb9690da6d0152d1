"""The users whom a run has forgotten. It knows them again by salted hashes of their ids, and holds none of the ids."""

import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distrib.console import logger
from distrib.data.blocks import Block, Piles, joined, take
from distrib.data.dataset import Dataset
from distrib.data.ids import TEXT, exact_codes, unwrapped
from distrib.data.parts import row_groups
from distrib.errors import UserError

_FILE, _SHOWN = "forgotten.parquet", 3


class Forgotten:
    """Those of earlier updates, and those `listed` now. `codes` are the latter's in the dataset.

    A user's rows stay out `until` the latest time that the run had seen when it forgot them. Where no newer rows came
    with the list, the entry stays `open` for the next that do, which may hold the user's last hours.
    """

    def __init__(self, dataset: Dataset, listed: list[str]) -> None:
        self._dataset = dataset
        self.salt: str = dataset.manifest.get("forgotten_salt") or dataset.fingerprint[:32]
        self._entries: Block = {"hash": np.empty(0, "int64"), "until": np.empty(0, "int64"), "open": np.empty(0, bool)}
        if _FILE in dataset.stored:
            table = pq.read_table(dataset.stored[_FILE].checked())
            self._entries = {name: table[name].to_numpy() for name in self._entries}
        self.codes, self._unmatched, self._listed = np.empty(0, np.int64), pa.array([], TEXT), 0
        if listed:
            self._add(dataset.ids("user"), pa.array(dict.fromkeys(listed), TEXT))

    def among(self, ids: pa.Array) -> np.ndarray:
        return self._places(ids) >= 0

    def drop(self, piles: Piles, ids: pa.Array) -> int:
        """Drops their rows, whose users are places in `ids`, and returns how many."""
        if not len(self._entries["hash"]):
            return 0
        self._unmatched = self._unmatched.filter(pa.array(exact_codes(ids.cast(TEXT), self._unmatched) < 0))
        untils = np.append(np.where(self._entries["open"], 2**63 - 1, self._entries["until"]), -(2**63))
        untils = untils[self._places(ids)]
        return piles.keep(lambda rows: rows.get("time", 0) > untils[rows["user"]])

    def report(self, only_forgets: bool) -> int:
        """Says which listed ids are nobody's, and returns how many. An update that only forgets must find someone."""
        if count := len(self._unmatched):
            shown = ", ".join(repr(id[:60]) for id in self._unmatched[:_SHOWN].to_pylist()) + ", …" * (count > _SHOWN)
            words = f"{count:,} of the {self._listed:,} ids to forget match no user as they are written: {shown}"
            if only_forgets and count == self._listed:
                raise UserError(words)
            logger.warning(f"{words}.")
        return count

    def write(self, folder: Path, tonight: Piles, held: Piles, end: int | None) -> None:
        """Before their rows are dropped. `end` is the dataset's; without times, every row of theirs stays out."""
        if not len((entries := self._entries)["hash"]):
            return
        latest, is_open = 0, True
        if end is not None:
            ours, others = ([int(rows["time"].max()) for rows in piles] for piles in (tonight, held))
            latest = max(
                [end, *ours, *others, *(group.last for group in row_groups(self._dataset.stored, self._dataset.parts))]
            )
            is_open = max(ours, default=end) <= end
        untils = np.where(entries["open"], np.maximum(entries["until"], latest), entries["until"])
        pq.write_table(pa.table(entries | {"until": untils, "open": entries["open"] & is_open}), folder / _FILE)

    def _add(self, known: pa.Array, ids: pa.Array) -> None:
        """Case and leading zeros tell users apart. Only what a program puts around an id is overlooked."""
        bare, are_numbers, known = unwrapped(ids), pa.types.is_integer(known.type), known.cast(TEXT)
        is_as_written = (exact_codes(known, ids) >= 0) | self.among(ids)
        if not are_numbers:
            is_as_written |= np.asarray(pc.match_substring_regex(ids, r"\.0+\W*$"))
        ids = pc.unique(pc.if_else(is_as_written, ids, bare))
        codes, self._listed = exact_codes(known, ids), len(ids)
        self.codes, self._unmatched = np.sort(codes[codes >= 0]), ids.filter(pa.array((codes < 0) & ~self.among(ids)))
        new = {"hash": self._hashes(ids), "until": np.full(len(ids), -(2**63)), "open": np.ones(len(ids), bool)}
        entries = joined([new, self._entries])
        self._entries = take(entries, np.unique(entries["hash"], return_index=True)[1])

    def _places(self, ids: pa.Array) -> np.ndarray:
        if not len(hashes := self._entries["hash"]):
            return np.full(len(ids), -1)
        places = hashes.searchsorted(own := self._hashes(ids)).clip(max=len(hashes) - 1)
        return np.where(hashes[places] == own, places, -1)

    def _hashes(self, ids: pa.Array) -> np.ndarray:
        key, texts = self.salt.encode(), ids.cast(TEXT).cast(pa.large_binary()).to_pylist()
        return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8, key=key).digest() for text in texts), "<i8")
