"""A location is a local `Path`, or an `S3Path` that answers the same few questions through pyarrow."""

import io
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from pyarrow import fs

from distrib.errors import UserError

S3_PREFIX = "s3://"
# The waits double from 50 ms, so a request is given up after about 25 s.
S3_ATTEMPTS = 10


class _S3Reader(io.RawIOBase):
    """Arrow receives a server's error into the buffer of the read, and does not retry one that is too long for it."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.seek, self.tell = file.seek, file.tell  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        size = None if size == -1 else size
        for attempt in range(1, S3_ATTEMPTS):
            try:
                return self._file.read(size)
            except OSError as error:
                if "flush response stream" not in str(error):
                    raise
            time.sleep(0.025 * 2**attempt)
        return self._file.read(size)

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


@dataclass(frozen=True, order=True)
class S3Path:
    key: str  # with its bucket, as typed and not URL-decoded

    def __str__(self) -> str:
        return S3_PREFIX + self.key

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parents(self) -> list["S3Path"]:
        return [S3Path(str(parent)) for parent in PurePosixPath(self.key).parents[:-1]]

    @property
    def parent(self) -> "S3Path":
        return [*self.parents, self][0]

    @property
    def bucket(self) -> "S3Path":
        return [self, *self.parents][-1]

    @property
    def filesystem(self) -> fs.S3FileSystem:
        variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        return _s3(self.bucket.key, variables, os.getpid())

    def resolve(self) -> "S3Path":
        return self

    def exists(self) -> bool:
        return self.filesystem.get_file_info(self.key).type != fs.FileType.NotFound

    def is_dir(self) -> bool:
        return self.filesystem.get_file_info(self.key).type == fs.FileType.Directory

    def is_file(self) -> bool:
        return self.filesystem.get_file_info(self.key).is_file

    def iterdir(self) -> Iterator["S3Path"]:
        return (S3Path(entry.path) for entry in self.listing(recursive=False))

    def listing(self, recursive: bool) -> list[fs.FileInfo]:
        return self.filesystem.get_file_info(fs.FileSelector(self.key, allow_not_found=True, recursive=recursive))

    def open(self, mode: str) -> Any:
        if mode == "rb":
            return _S3Reader(self.filesystem.open_input_file(self.key))
        return self.filesystem.open_output_stream(self.key, compression=None)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder on S3 begins with its first object."""

    def unlink(self) -> None:
        self.filesystem.delete_file(self.key)


Location = Path | S3Path


@cache
def _s3(bucket: str, variables: frozenset[tuple[str, str]], process: int) -> fs.S3FileSystem:
    """A forked process must not share its parent's connections."""
    given = dict(variables)
    endpoint = given.get("AWS_ENDPOINT_URL_S3") or given.get("AWS_ENDPOINT_URL")
    region = given.get("AWS_REGION") or given.get("AWS_DEFAULT_REGION")
    if not endpoint:
        # The variables name the job's region, which need not be the bucket's.
        with suppress(OSError):
            region = fs.resolve_s3_region(bucket)
    retries = fs.AwsDefaultS3RetryStrategy(S3_ATTEMPTS)
    return fs.S3FileSystem(endpoint_override=endpoint, region=region, retry_strategy=retries, allow_delayed_open=True)


def location_of(given: "str | os.PathLike[str] | S3Path") -> Location:
    """Shells leave the `~` in `out=~/x` alone, so it is expanded here."""
    text = str(given) if isinstance(given, S3Path) else os.fspath(given)
    # pathlib turns `s3://x` into `s3:/x`.
    address = re.match(r"([A-Za-z][A-Za-z0-9+.-]+):/+(.*)", text, re.DOTALL)
    if not address:
        return Path(os.path.abspath(os.path.expanduser(text)))
    if address[1].lower() != "s3":
        raise UserError(f"cannot use {text}: give a local path or an s3:// address")
    key = address[2].rstrip("/")
    if {"", ".", ".."} & set(key.split("/")):
        raise UserError(f"cannot use {text}: an address is s3://BUCKET/KEY, with no empty, . or .. part")
    return S3Path(key)


def path_of(given: "str | os.PathLike[str] | S3Path") -> Path:
    """For what must be on a disk."""
    location = location_of(given)
    if isinstance(location, S3Path):
        raise UserError(f"cannot use {location} here: give a local path")
    return location


def filesystem_of(location: Location) -> tuple[fs.FileSystem, str]:
    if isinstance(location, S3Path):
        return location.filesystem, location.key
    return fs.LocalFileSystem(), str(location)


def locate(text: str) -> tuple[fs.FileSystem, str]:
    """The file system that holds what `text` names, and the path inside it."""
    return filesystem_of(location_of(text))


def info_of(location: Location) -> fs.FileInfo:
    filesystem, path = filesystem_of(location)
    return filesystem.get_file_info(path)


def size_of(file: Location) -> int | None:
    """None if it is missing."""
    return info_of(file).size


def bytes_below(folder: Location) -> int:
    filesystem, path = filesystem_of(folder)
    found = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
    return sum(entry.size or 0 for entry in found)


def children(folder: Location) -> list[Location]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def entries(folder: Location) -> list[str]:
    """The files below a folder, by relative name. Empty folders and links to folders end in a slash."""
    if isinstance(folder, S3Path):
        return sorted(entry.path[len(folder.key) + 1 :] for entry in folder.listing(recursive=True) if entry.is_file)
    found = []
    for child in children(folder):
        if not child.is_dir():
            found.append(child.name)
        else:
            is_open = isinstance(child, Path) and not child.is_symlink() and os.access(child, os.R_OK | os.X_OK)
            found += [f"{child.name}/{name}" for name in (entries(child) if is_open else []) or [""]]
    return sorted(found)


def is_within(location: Location, folder: Location) -> bool:
    return location == folder or folder in location.parents


def new_token() -> str:
    """For a name that is never used twice, since a network file system may remember what it once meant."""
    return secrets.token_hex(8)
