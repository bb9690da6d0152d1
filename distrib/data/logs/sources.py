"""Which files an `input` names, and what their paths say: Hive partitions and given splits."""

import hashlib
import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from urllib.parse import unquote

from pyarrow import fs

from distrib.data import locations
from distrib.errors import UserError

COMPRESSIONS = (".gz", ".zst", ".bz2")
NOT_DATA = re.compile(r"^[._]|\.crc$|\.md$|_\$folder\$$|^manifest\.json$|^(readme|licen[sc]e)(\.|$)", re.IGNORECASE)
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
DATE_KEYS = ("dt", "ds", "date", "day", "event_date", "event_day")


@dataclass(frozen=True)
class Source:
    filesystem: fs.FileSystem
    path: str
    relative: str  # below the input's folder
    size: int
    modified: int | None

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def __str__(self) -> str:
        return self.path if self.is_local else locations.S3_PREFIX + self.path

    @property
    def partition(self) -> dict[str, str | None]:
        pairs = [folder.partition("=") for folder in self.relative.split("/")[:-1] if "=" in folder[1:]]
        return {unquote(key): None if value == HIVE_NULL else unquote(value) for key, _, value in pairs}

    @property
    def period(self) -> tuple[datetime, datetime] | None:
        """The day, month or year that the file's partition covers, if it names one."""
        values = {key.lower(): value or "" for key, value in self.partition.items()}
        try:
            if "year" in values:
                year = int(values["year"])
                if "month" not in values:
                    return datetime(year, 1, 1), datetime(year + 1, 1, 1)
                month = int(values["month"])
                if "day" not in values:
                    return datetime(year, month, 1), datetime(year + month // 12, month % 12 + 1, 1)
                day = datetime(year, month, int(values["day"]))
            else:
                text = next((values[key] for key in DATE_KEYS if key in values), "")
                day = datetime.fromisoformat(text).replace(hour=0, minute=0, second=0, tzinfo=None)
            return day, day + timedelta(days=1)
        except (ValueError, OverflowError):
            return None


def find_sources(input: str) -> list[Source]:
    """The data files of a file, folder or glob, sorted by path."""
    try:
        return _list(input)
    except OSError as error:
        raise UserError(f"cannot list {input}: {error}") from error


def _list(input: str) -> list[Source]:
    filesystem, path = locations.locate(input)
    info = filesystem.get_file_info(path)
    if info.type == fs.FileType.File:
        return [Source(filesystem, path, info.base_name, info.size, info.mtime_ns)]
    root, pattern = path, ["**"]
    if info.type != fs.FileType.Directory:
        parts = path.split("/")
        first = next((place for place, part in enumerate(parts) if re.search(r"[*?\[]", part)), None)
        if first is None:
            raise UserError(f"{input} does not exist")
        root, pattern = "/".join(parts[:first]) or "/", parts[first:]
    found = _walk(filesystem, root, pattern)
    if not found:
        raise UserError(f"{input} has no data files")
    start = len(root.rstrip("/")) + 1
    return [Source(filesystem, path, path[start:], info.size, info.mtime_ns) for path, info in sorted(found.items())]


def _walk(filesystem: fs.FileSystem, folder: str, pattern: list[str]) -> dict[str, fs.FileInfo]:
    """Files that match `pattern` below `folder`, and everything in the folders that match it."""
    head, *rest = pattern
    found = _walk(filesystem, folder, rest) if head == "**" and rest else {}
    for entry in filesystem.get_file_info(fs.FileSelector(folder, allow_not_found=True)):
        is_partition = entry.type == fs.FileType.Directory and re.match(r"[^.].*=", entry.base_name)
        if (NOT_DATA.search(entry.base_name) and not is_partition) or not fnmatchcase(entry.base_name, head):
            continue
        if entry.type == fs.FileType.Directory:
            found |= _walk(filesystem, entry.path, pattern if head == "**" else rest or ["**"])
        elif not rest:
            found[entry.path] = entry
    return found


def given_splits(sources: list[Source]) -> dict[str, list[Source]]:
    """The files or folders named train*, val* and test*. Each test_gammaN stays a test set of its own."""
    splits: dict[str, list[Source]] = {"train": [], "valid": []}
    for source in sources:
        name = source.relative.split("/")[0].lower()
        if name.startswith(("train", "val")):
            splits["train" if name.startswith("train") else "valid"].append(source)
        elif test := re.match(r"test(_gamma[0-9]+)?", name):
            splits.setdefault(test[0], []).append(source)
    tests = sorted(list(splits)[2:], key=lambda name: -int(name.removeprefix("test").removeprefix("_gamma") or 0))
    return {name: splits.get(name, []) for name in ["train", "valid", *(tests or ["test"])]}


def input_signature(input: str) -> str:
    """A digest of the input files' names, sizes and modification times. It reads none of them."""
    listing = [(source.relative, source.size, source.modified) for source in find_sources(input)]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()
