"""The ranks of one machine, which hold one copy of an array between them.

Their first rank makes a file with no name, and the others open it through /proc. So nothing is left behind by a job
that is killed, and the size of a container's /dev/shm does not matter.
"""

import itertools
import math
import mmap
import os
import pickle
import select
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike
from torch.distributed import DistError

from distrib.data.sharing import Sharing
from distrib.resources import spill_folder

# Every rank's value, from all machines.
Gather = Callable[[Any], list[Any]]

# A larger array that is only read goes in a temporary file, whose pages the kernel can drop.
_MOST_BYTES_IN_MEMORY = 256 << 20
# Of what a rank can show the others at once.
MOST_BYTES = 4 << 20


class Node(Sharing):
    """All its ranks call its functions together."""

    def __init__(self, gather: Gather = lambda value: [value], rank_in_job: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank_in_job % size, size
        self._gather_all, self._first = gather, rank_in_job - self.rank
        self._pipes: list[tuple[BinaryIO, BinaryIO]] = []  # from and to the first rank, or each of its others
        self._timeout = math.inf

    @classmethod
    def found(cls, gather: Gather, rank_in_job: int, local_size: int, timeout: float) -> "Node":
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
            if not all(gather(is_shared)):
                return cls()
        node._connect(timeout)
        return node

    def wait(self) -> None:
        """For all the node's ranks. A byte through a pipe takes a twentieth of the time of gloo's barrier."""
        try:
            for source, target in self._pipes:
                if self.rank:
                    target.write(b".")
                ready = select.poll()
                ready.register(source, select.POLLIN)
                if not ready.poll(1000 * self._timeout):
                    raise DistError(f"Timed out after {self._timeout:g} s")
                if not source.read(1):
                    raise BrokenPipeError
            for _, target in () if self.rank else self._pipes:
                target.write(b".")
        except BrokenPipeError as error:
            raise DistError("Connection closed by peer") from error

    def gather(self, value: Any) -> list[Any]:
        """Each of the node's ranks' value."""
        if not self._pipes:
            return self._gather_all(value)[self._first : self._first + self.size]
        content, found = pickle.dumps(value), [b""] * self.size
        for start in itertools.count(0, MOST_BYTES):
            piece = np.frombuffer(content[start : start + MOST_BYTES], np.uint8)
            self._lengths[self.rank], self._messages[self.rank, : len(piece)] = len(piece), piece
            self.wait()
            lengths = self._lengths.tolist()
            for rank, length in enumerate(lengths):
                found[rank] += self._messages[rank, :length].tobytes()
            self.wait()
            if max(lengths) < MOST_BYTES:
                break
        return [value if rank == self.rank else pickle.loads(each) for rank, each in enumerate(found)]

    def reduce(self, own: np.ndarray, function: np.ufunc) -> np.ndarray:
        """Of at most `MOST_BYTES`, in the ranks' order."""
        parts = self._messages[:, : own.nbytes].view(own.dtype)
        parts[self.rank] = own.ravel()
        self.wait()
        total = function.reduce(parts, 0, own.dtype).reshape(own.shape)
        self.wait()
        return total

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
        counts, kinds = zip(*self.gather((len(own), (own.dtype.str, own.shape[1:]))), strict=True)
        assert len(set(kinds)) == 1, "the ranks are not joining the same thing"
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

    def _connect(self, timeout: float) -> None:
        """Only two ranks hold the ends of each pipe, so either sees at once if the other dies."""
        (from_us, to_first), (from_first, to_us) = (map(_opened, os.pipe(), "rw") for _ in range(2))
        paths = self.gather((_path_of(from_us), _path_of(to_us)))
        others = [] if self.rank else [(_opened(source, "r"), _opened(target, "w")) for source, target in paths[1:]]
        self._messages, self._lengths = self.zeros((self.size, MOST_BYTES), np.uint8), self.zeros((self.size,), int)
        self._pipes, self._timeout = others or [(from_first, to_first)], timeout
        for end in (from_us, to_us, *([] if self.rank else [from_first, to_first])):
            end.close()

    def close(self) -> None:
        for end in itertools.chain(*self._pipes):
            end.close()

    @contextmanager
    def _file(self, in_memory: bool) -> Iterator[BinaryIO]:
        """The first rank's, as this one has opened it. The block ends when it has ended on all of them."""
        if self.size == 1:
            with tempfile.TemporaryFile(dir=spill_folder()) as file:
                yield file
            return
        with _unnamed(in_memory) as own, open(self.gather(_path_of(own))[0], "r+b") as file:
            yield file
            self.gather(None)


def _unnamed(in_memory: bool) -> BinaryIO:
    return (
        open(os.memfd_create("popshift"), "r+b", buffering=0)
        if in_memory
        else tempfile.TemporaryFile(dir=spill_folder())
    )


def _opened(file: int | str, mode: str) -> Any:
    return open(file, f"{mode}b", buffering=0)


def _path_of(file: BinaryIO) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"
