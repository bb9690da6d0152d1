"""Reading an output's files: each is checked when it is first used, and none is mixed with a later output's.

`record_files` puts the checksums in the manifest, so a writer only has to save its files.
"""

import io
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from distrib.errors import Damaged, UserError
from distrib.files import checksums, kinds
from distrib.files.cache import local_folder, private_copy
from distrib.files.checksums import BLOCK_BYTES
from distrib.files.output import current
from distrib.files.paths import Location, info_of

Result = TypeVar("Result")

_ATTEMPTS = 5
_NPY_HEADER_BYTES = 4096
_private_contents: ContextVar[Callable[[Path], pa.Buffer] | None] = ContextVar("private_contents", default=None)


@contextmanager
def private_copies(user: object, in_memory: bool) -> Iterator[None]:
    """Files opened inside it are copied. A mapped file outlasts its name, but not another that is written over it."""

    def contents(path: Path) -> pa.Buffer:
        return pa.py_buffer(path.read_bytes()) if in_memory else _mapped(private_copy(path, user))

    token = _private_contents.set(contents)
    try:
        yield
    finally:
        _private_contents.reset(token)


def contents_of(path: Path) -> pa.Buffer:
    """A file's bytes, read-only."""
    return (_private_contents.get() or _mapped)(path)


def _mapped(path: Path) -> pa.Buffer:
    """Unlike Python's map, it holds no file descriptor."""
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


def steadily(folder: Location, read: Callable[[], Result]) -> Result:
    """Calls `read`, and again if the output in `folder` was replaced meanwhile."""

    def version() -> tuple[Any, ...]:
        manifest = info_of(current(folder) / kinds.MANIFEST)
        return manifest.path, manifest.mtime_ns, manifest.size

    for _ in range(_ATTEMPTS):
        before = version()
        try:
            result = read()
            if version() == before:
                return result
        except (UserError, OSError):
            if version() == before:
                raise
    raise UserError(f"{folder} keeps changing while it is read; try again when its writer has finished")


class CheckedFile:
    """An open file. A block of it is compared with its checksum once, before it is first handed out."""

    def __init__(self, path: Path, expected: str | None = None) -> None:
        self.path, self._expected, self.has_checksum = path, expected, expected is not None
        # Parquet is decoded into other memory, so a map of it would only swell the process.
        is_streamed = path.suffix == ".parquet" and not _private_contents.get()
        self._file = pa.OSFile(str(path)) if is_streamed else pa.BufferReader(contents_of(path))
        self._contents = None if is_streamed else self._file.read_buffer()
        self._size = self._file.size()
        self._is_unchecked = np.full(-(-self._size // BLOCK_BYTES), expected is not None)
        self.is_checked = expected is None
        self._array: np.ndarray | None = None
        self._offset = 0
        if _private_contents.get():
            self.checked()

    def checked(self) -> pa.NativeFile:
        """For `read_at`, and for Parquet readers, which threads and forked processes can share."""
        if not self.is_checked:
            self._check(np.arange(len(self._is_unchecked)))
        return self._file

    def checked_footer(self) -> pa.NativeFile:
        """For Parquet whose pages have checksums of their own."""
        self._check_bytes(self._size - 8, self._size)
        length = int.from_bytes(self._file.read_at(4, max(0, self._size - 8)), "little")
        self._check_bytes(self._size - 8 - length, self._size)
        return self._file

    def array(self) -> np.ndarray:
        """Of a .npy file: read-only, and all of it checked."""
        self.checked()
        return self._unchecked_array()

    def covering(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The same array, of which only the rows [starts, stops) are checked, and so may be read."""
        array = self._unchecked_array()
        if self.is_checked or not len(starts):
            return array
        first, step = self._offset, array.strides[0]
        if len(starts) == 1:
            # One user's request, in microseconds.
            self._check_bytes(first + int(starts[0]) * step, first + int(stops[0]) * step)
        else:
            firsts, lasts = ((first + rows.astype(np.int64) * step) // BLOCK_BYTES for rows in (starts, stops))
            count = len(self._is_unchecked)
            begun, ended = (np.bincount(each, minlength=count)[:count] for each in (firsts, lasts + 1))
            self._check(np.flatnonzero((begun - ended).cumsum()))
        return array

    def _unchecked_array(self) -> np.ndarray:
        if self._array is None:
            self._check_bytes(0, _NPY_HEADER_BYTES)
            header = io.BytesIO(self._file.read_at(_NPY_HEADER_BYTES, 0))
            try:
                np.lib.format.read_magic(header)
                shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(header)
                values = np.frombuffer(self._contents or b"", dtype, math.prod(shape), header.tell())
            except Exception as error:  # of several kinds, as the header is parsed as Python
                raise self.damaged() from error
            values.flags.writeable = False
            self._offset, self._array = header.tell(), values.reshape(shape, order="F" if is_fortran else "C")
        return self._array

    def damaged(self) -> Damaged:
        return _damaged(self.path, "damaged")

    def _check_bytes(self, start: int, stop: int) -> None:
        first, last = max(0, start) // BLOCK_BYTES, -(-min(stop, self._size) // BLOCK_BYTES)
        if self._is_unchecked[first:last].any():
            self._check(np.arange(first, last))

    def _check(self, blocks: np.ndarray) -> None:
        if self._expected is None:
            return
        if checksums.num_blocks(self._expected) != len(self._is_unchecked):
            raise self.damaged()
        for block in blocks[self._is_unchecked[blocks]].tolist():
            start = block * BLOCK_BYTES
            size = min(BLOCK_BYTES, self._size - start)
            content = self._file.read_at(size, start) if self._contents is None else self._contents.slice(start, size)
            if not checksums.matches(self._expected, block, content):
                raise self.damaged()
            self._is_unchecked[block] = False
        self.is_checked = not self._is_unchecked.any()


class Snapshot:
    """An output as it was when it was opened, whatever later replaces or removes it. From S3 it is this node's copy.

    Files whose names contain `skipped` are not held. An output from before there were checksums is not checked.
    """

    def __init__(self, location: Location, kind: str, newest_format: int, skipped: str | None = None) -> None:
        self._arguments = location, kind, newest_format, skipped
        self._files: dict[str, CheckedFile] = {}
        steadily(location, lambda: self._open(*self._arguments))

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, self._arguments

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> CheckedFile:
        if (file := self._files.get(name := os.path.normpath(name))) is None:
            raise _damaged(self.path / name, "missing")
        return file

    def within(self, folder: str) -> Callable[[str], CheckedFile]:
        return lambda name: self[f"{folder}/{name}"]

    def _open(self, location: Location, kind: str, newest_format: int, skipped: str | None) -> None:
        self.path = local_folder(current(location), kind, self)
        self.manifest = kinds.read_manifest(self.path, kind, newest_format, with_files=True)
        expected = self.manifest.pop("checksums", {})
        self._names = set(self.manifest.pop("written", None) or kinds.own_files(self.path))
        self._files.clear()
        for name in self._names - {kinds.MANIFEST}:
            if not name.endswith("/") and not (skipped and skipped in name):
                with suppress(FileNotFoundError):
                    self._files[name] = CheckedFile(self.path / name, expected.get(name))


def _damaged(path: Path, how: str) -> Damaged:
    return Damaged(f"{path} is {how}; restore it from a copy, or run the command that wrote it again")
