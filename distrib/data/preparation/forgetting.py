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
from distrib.data.preparation.spans import Span
from distrib.errors import UserError

_FILE, _SHOWN = "forgotten.parquet", 3


class Forgotten:
    """Those of earlier updates, and those `listed` now. `codes` are the latter's in the dataset.

    A user's rows stay out `until` the run's end when it forgot them, or their own last row. Where no newer rows were
    learnt with the list, the entry stays `open` for the next that are, which may hold the user's last hours.
    """

    def __init__(self, dataset: Dataset, listed: list[str]) -> None:
        self._dataset = dataset
        self.salt: str = dataset.manifest.get("forgotten_salt") or dataset.fingerprint[:32]
        self._entries: Block = {"hash": np.empty(0, "int64"), "until": np.empty(0, "int64"), "open": np.empty(0, bool)}
        if _FILE in dataset.stored:
            table = pq.read_table(dataset.stored[_FILE].checked())
            self._entries = {name: table[name].to_numpy().copy() for name in self._entries}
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
        untils = untils[places := self._places(ids)]
        for rows in piles:
            self._note_times(rows, places)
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

    def write(self, folder: Path, before: Span | None, after: Span | None) -> None:
        """The spans are the dataset's and the updated one's. Without times, every row of theirs stays out."""
        if not len((entries := self._entries)["hash"]):
            return
        dataset, end = self._dataset, after[1] if after else 0
        if before and len(self.codes):
            places = np.full(dataset.num_users, -1)
            places[self.codes] = self._places(dataset.ids("user").take(self.codes))
            for part in dataset.parts:
                for rows in part.rows(dataset.stored, dataset.splits, ["user", "time"], since=before[1]):
                    self._note_times(rows, places)
        untils = np.where(entries["open"], np.maximum(entries["until"], end), entries["until"])
        is_open = entries["open"] & (not before or end <= before[1])
        pq.write_table(pa.table(entries | {"until": untils, "open": is_open}), folder / _FILE)

    def _note_times(self, rows: Block, places: np.ndarray) -> None:
        """`places` are the users' entries."""
        own = places[rows["user"]]
        if "time" in rows and (is_open := (own >= 0) & self._entries["open"][own]).any():
            np.maximum.at(self._entries["until"], own[is_open], rows["time"][is_open])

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
