"""Writes a rank's share of a checkpoint, a bounded piece at a time.

safetensors' own writer needs every tensor whole on the host, and a file on a disk. The format is an 8-byte length, a
JSON header and the tensors' bytes.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from distrib import files
from distrib.files import Location
from distrib.parallel.tables import Tables
from distrib.resources import on_cores
from distrib.runs import weights
from distrib.runs.weights import StoredFile

PIECE_BYTES = 64 << 20
# Small enough for S3 to copy, and for a node to fetch little more than the rows it needs.
FILE_BYTES = 1 << 30
FILES_AT_ONCE = 3
_NAMES = {getattr(torch, dtype): name for name, dtype in weights.DTYPES.items()}


class _Scaled(NamedTuple):
    tensor: Tensor
    scale: float = 1.0

    @property
    def dtype(self) -> torch.dtype:
        # In float64 the scaling can be undone bit for bit.
        return self.tensor.dtype if self.scale == 1 else torch.float64

    @property
    def nbytes(self) -> int:
        return self.tensor.numel() * self.dtype.itemsize

    def pieces(self) -> Iterator[memoryview]:
        rows = torch.atleast_1d(self.tensor)
        for piece in rows.split(max(1, PIECE_BYTES * len(rows) // self.nbytes)) if self.nbytes else ():
            piece = piece.cpu() if self.scale == 1 else piece.cpu().double() * self.scale
            yield piece.contiguous().numpy().data.cast("B")


class Share:
    """Views of the rows that this rank saves, which follow the live tables until `copy`."""

    def __init__(self, tables: Tables, dense: Mapping[str, Tensor]) -> None:
        self._rank = tables.world.rank
        self._ranges = {name: tables.owned_range(name) for name in tables.specs}
        self._dense = {name: _Scaled(tensor.detach()) for name, tensor in dense.items() if tables.world.is_first}
        self._rows: dict[str, _Scaled] = {}
        for name, (start, stop) in self._ranges.items():
            values, sums, scale = torch.empty(0, tables.specs[name].dim), torch.empty(0), 1.0
            if start < stop:
                shard = tables.shards[name]
                rows = slice(start - shard.start, stop - shard.start)
                values, sums, scale = shard.weights.detach()[rows], shard.accumulators[rows], shard.accumulator_scale
            self._rows |= {f"{name}.weights": _Scaled(values), f"{name}.accumulators": _Scaled(sums, scale)}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self._dense | self._rows).values())

    def copy(self) -> None:
        for held in (self._dense, self._rows):
            held |= {name: each._replace(tensor=each.tensor.to("cpu", copy=True)) for name, each in held.items()}

    def write(self, folder: Location, suffix: str = "") -> list[StoredFile]:
        """Each file has an equal part of every table's rows."""
        count = max(1, math.ceil(self.nbytes / FILE_BYTES))

        def write_part(number: int) -> StoredFile:
            tensors, ranges = dict(self._dense) if number == 0 else {}, {}
            for table, (start, stop) in self._ranges.items():
                first, last = ((stop - start) * each // count for each in (number, number + 1))
                ranges[table] = start + first, start + last
                for key in (f"{table}.weights", f"{table}.accumulators"):
                    tensors[key] = self._rows[key]._replace(tensor=self._rows[key].tensor[first:last])
            name = f"rank-{self._rank:05}{f'-{number}' if number else ''}{suffix}.safetensors"
            size, sha256 = _write_file(folder / name, tensors)
            return StoredFile(name=name, bytes=size, sha256=sha256, rows=ranges)

        return list(on_cores(write_part, range(count), FILES_AT_ONCE))


def _write_file(path: Location, tensors: Mapping[str, _Scaled]) -> tuple[int, str]:
    # The widest types come first, so that every tensor is aligned.
    tensors = dict(sorted(tensors.items(), key=lambda entry: (-entry[1].dtype.itemsize, entry[0])))
    header, offset = {}, 0
    for name, each in tensors.items():
        span = [offset, offset := offset + each.nbytes]
        header[name] = {"dtype": _NAMES[each.dtype], "shape": [*each.tensor.shape], "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    digest = hashlib.sha256()
    start = memoryview(len(text).to_bytes(8, "little") + text)
    with files.create_part(path) as stream, ThreadPoolExecutor(1, "digest") as beside:
        for piece in itertools.chain([start], *map(_Scaled.pieces, tensors.values())):
            digesting = beside.submit(digest.update, piece)
            stream.write(piece)
            # Uploads would otherwise queue up in memory.
            stream.flush()
            digesting.result()
    files.flush(path)
    weights.trust(path, digest.hexdigest())
    return 8 + len(text) + offset, digest.hexdigest()
