"""The ids that a request names: those of a file, and the code of one in microseconds."""

import bisect
import itertools

import numpy as np
import pyarrow as pa

from distrib.data.dataset import Dataset, Side
from distrib.data.ids import unwrapped_id

_IDS_AT_ONCE = 1 << 20


def read_ids(location: str | None, dataset: Dataset, side: Side) -> list[str] | None:
    if location is None:
        return None
    # DuckDB is slow to load, and most requests need none of it.
    from distrib.data.logs import id_files

    return id_files.read_ids(location, dataset, side)


class IdFinder:
    """By the ids' sorted hashes; a dict would take gigabytes on a large log."""

    def __init__(self, ids: pa.Array) -> None:
        self._ids = ids
        chunks = (ids[start : start + _IDS_AT_ONCE].to_pylist() for start in range(0, len(ids), _IDS_AT_ONCE))
        hashes = np.fromiter(map(hash, map(str, itertools.chain.from_iterable(chunks))), np.int64, len(ids))
        order = hashes.argsort()
        self._hashes, self._codes = hashes[order].data, order.data

    def find(self, id: str) -> int:
        """Its code, or −1, as `codes_of` gives it."""
        code = self._exactly(id)
        return code if code >= 0 else self._exactly(unwrapped_id(id))

    def _exactly(self, id: str) -> int:
        key = hash(id)
        place = bisect.bisect_left(self._hashes, key)
        while place < len(self._hashes) and self._hashes[place] == key:
            if str(self._ids[self._codes[place]].as_py()) == id:
                return self._codes[place]
            place += 1
        return -1
