"""The ranks of one machine, which hold one copy of an array between them.

Their first rank makes a file with no name, and the others open it through /proc. So nothing is left behind by a job
that is killed, and the size of a container's /dev/shm does not matter.
"""

import math
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from distrib.data.sharing import Sharing

# Every rank's value, from all machines.
Gather = Callable[[Any], list[Any]]

# A larger array that is only read goes in a temporary file, whose pages the kernel can drop.
_MOST_BYTES_IN_MEMORY = 256 << 20


class Node(Sharing):
    """All ranks of the job call its functions together."""

    def __init__(self, gather: Gather = lambda value: [value], rank_in_job: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank_in_job % size, size
        self._gather_all, self._first = gather, rank_in_job - self.rank

    @classmethod
    def found(cls, gather: Gather, rank_in_job: int, local_size: int) -> "Node":
        """Where ranks cannot open each other's files, as on macOS or in containers of their own, each is alone."""
        node, token = cls(gather, rank_in_job, local_size), os.urandom(16)
        if not all(gather(local_size > 1 and hasattr(os, "memfd_create"))):
            return cls()
        with _unnamed(in_memory=True) as own:
            own.write(token)
            path, token = node.gather((_path_of(own), token))[0]
            is_shared = False
            with suppress(OSError):
                is_shared = os.readlink(path).startswith("/memfd:popshift") and Path(path).read_bytes() == token
            return node if all(gather(is_shared)) else cls()

    def gather(self, value: Any) -> list[Any]:
        return self._gather_all(value)[self._first : self._first + self.size]

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """One array that all of them write to. It takes memory only where it is used."""
        count = math.prod(shape)
        if self.size == 1 or not count:
            return np.zeros(shape, dtype)
        with self._file(in_memory=True) as file:
            file.truncate(count * np.dtype(dtype).itemsize)
            return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype).reshape(shape)

    def joined(self, own: np.ndarray) -> np.ndarray:
        if self.size == 1:
            return own
        counts = self.gather(len(own))
        return self.assembled((sum(counts), *own.shape[1:]), own.dtype, [(sum(counts[: self.rank]), own)])

    def assembled(self, shape: tuple[int, ...], dtype: np.dtype, parts: Iterable[tuple[int, np.ndarray]]) -> np.ndarray:
        """A read-only array, from the parts that each rank brings: a first row, and the rows from there on."""
        row_bytes = dtype.itemsize * math.prod(shape[1:])
        with self._file(in_memory=shape[0] * row_bytes <= _MOST_BYTES_IN_MEMORY) as file:
            # A mapping cannot be empty.
            file.truncate(max(shape[0] * row_bytes, 1))
            for start, rows in parts:
                file.seek(start * row_bytes)
                file.write(np.ascontiguousarray(rows, dtype).data)
            file.flush()
            return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    @contextmanager
    def _file(self, in_memory: bool) -> Iterator[BinaryIO]:
        """The first rank's, as this one has opened it. The block ends when it has ended on all of them."""
        if self.size == 1:
            with tempfile.TemporaryFile() as file:
                yield file
            return
        with _unnamed(in_memory) as own, open(self.gather(_path_of(own))[0], "r+b") as file:
            yield file
            self.gather(None)


def _unnamed(in_memory: bool) -> BinaryIO:
    return open(os.memfd_create("popshift"), "r+b", buffering=0) if in_memory else tempfile.TemporaryFile()


def _path_of(file: BinaryIO) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"
