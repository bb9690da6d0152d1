"""Writing, copying and removing files, so that each is whole or absent."""

import ctypes
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any

import pyarrow as pa

from distrib.errors import UserError
from distrib.files import lease
from distrib.files.paths import Location, S3Path, entries, filesystem_of, new_token, size_of

# S3 copies a larger object only in parts, which pyarrow does not ask it to.
LARGEST_S3_COPY = 5 * 10**9
_CHUNK_BYTES = 32 << 20
_THREADS = 8
TEMPORARY = r"\.[0-9a-f]{16}\.tmp"


def temporary_in(folder: Location) -> Location:
    return folder / f".{new_token()}.tmp"


def is_temporary(location: Location) -> bool:
    return bool(re.fullmatch(TEMPORARY, location.name))


def confirm_lease(location: Location) -> None:
    """Stops a job that another has taken over from, before it changes anything."""
    if held := lease.covering(location):
        held.confirm()


def write_bytes(path: Location, content: bytes, draft: Location | None = None) -> None:
    """Replaces the file without asking, so it is for files inside an output that this job holds."""
    confirm_lease(path)
    if isinstance(path, S3Path):
        with upload(path) as stream:
            stream.write(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(str(draft or temporary_in(path.parent)))
    try:
        draft.write_bytes(content)
        flush(draft)
        confirm_lease(path)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def upload(path: S3Path) -> Iterator[pa.NativeFile]:
    """The object is replaced only if the block ends well. S3 reports a failure when the stream is closed."""
    stream = path.open("wb")
    try:
        yield stream
        confirm_lease(path)
    except BaseException:
        # Arrow cannot abort an upload: closing the stream, or freeing it, would publish what has been sent so far.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(stream))
        raise
    stream.close()


def write_json(path: Location, content: Any) -> None:
    write_bytes(path, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def create_part(path: Location) -> pa.NativeFile:
    """Opens one rank's file in a draft folder that the first rank has made."""
    if isinstance(path, Path) and not path.parent.is_dir():
        raise UserError(f"this node cannot see {path.parent}; out= must be on a disk that all nodes share, or on s3://")
    filesystem, name = filesystem_of(path)
    return filesystem.open_output_stream(name, compression=None)


def check_parts(folder: Location, sizes: Mapping[str, int]) -> None:
    """That what the ranks say they wrote is in the folder, as the rank that is about to publish it sees it."""

    def check(name: str) -> None:
        if (size := size_of(folder / name)) != sizes[name]:
            found = "is missing" if size is None else f"has {size:,} bytes, not {sizes[name]:,}"
            raise UserError(f"{folder / name} was written, but {found}, so nothing was published")

    side_by_side(check, sizes)


def flush(path: Location) -> None:
    """Forces a file, or a folder's entries, to the disk."""
    if isinstance(path, Path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def flush_tree(root: Location) -> None:
    if isinstance(root, Path):
        side_by_side(flush, [*root.rglob("*"), root])


def side_by_side(work: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    """For work that waits on a disk or on the network. It sees the caller's context variables."""
    threads, context = ThreadPoolExecutor(_THREADS, "files"), copy_context()
    try:
        return list(threads.map(lambda value: context.copy().run(work, value), values))
    finally:
        threads.shutdown(cancel_futures=True)


def copy_file(source: Location, target: Location) -> None:
    """Our files are never changed in place, so on one disk a copy is a hard link."""
    confirm_lease(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Path) and isinstance(target, Path):
        try:
            os.link(source.resolve(), target)
        except OSError:
            shutil.copyfile(source, target)
            flush(target)
    elif isinstance(target, Path):
        with source.open("rb") as stored, target.open("wb") as copy:
            shutil.copyfileobj(stored, copy, _CHUNK_BYTES)
    elif isinstance(source, S3Path) and source.bucket == target.bucket and (size_of(source) or 0) <= LARGEST_S3_COPY:
        target.filesystem.copy_file(source.key, target.key)
    else:
        # Arrow's own copy_files drops the error of a failed upload.
        with source.open("rb") as stored, upload(target) as stream:
            while chunk := stored.read(_CHUNK_BYTES):
                # One chunk goes up while the next is read, and no more wait in memory.
                stream.flush()
                stream.write(chunk)


def copy_files(source: Location, target: Location, names: Iterable[str] | None = None) -> None:
    """Those files, or all. Manifests and markers come last, the deepest first, so that each finds its folder whole."""
    names = [name for name in (entries(source) if names is None else names) if not name.endswith("/")]
    side_by_side(lambda name: copy_file(source / name, target / name), (n for n in names if not is_marker(n)))
    for name in sorted(filter(is_marker, names), key=len, reverse=True):
        copy_file(source / name, target / name)


def is_marker(name: str) -> bool:
    return name.rpartition("/")[2] in ("manifest.json", "_SUCCESS")


def remove(location: Location) -> None:
    """A file, a link, or a folder with all that is in it: its manifest first, so that a part never looks whole."""
    confirm_lease(location)
    with suppress(FileNotFoundError):
        if not location.is_dir() or (isinstance(location, Path) and location.is_symlink()):
            return location.unlink()
        remove(location / "manifest.json")
        if isinstance(location, Path):
            # NFS keeps a file that is still mapped, and its folder with it.
            shutil.rmtree(location, ignore_errors=True)
        else:
            location.filesystem.delete_dir(location.key)


def remove_files(folder: Location, names: Iterable[str], discard: Callable[[Location], None] = remove) -> None:
    """Markers go first, and the folders that this leaves empty go last."""
    names = sorted(names, key=lambda name: not is_marker(name))
    for name in names:
        discard(folder / name.rstrip("/"))
    if isinstance(folder, Path):
        for parent in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):
                (folder / parent).rmdir()
