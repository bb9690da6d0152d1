"""Which files an `input` names, and what their paths say: Hive partitions and given splits."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from urllib.parse import unquote

from pyarrow import fs

from distrib import files
from distrib.console import logger
from distrib.data.logs.unclear import Unclear
from distrib.errors import UserError
from distrib.files.kinds import holds
from distrib.files.paths import filesystem_of, info_of

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4"}
NOT_DATA = re.compile(r"(?i)^[._]|\.(crc|md|html)$|_\$folder\$$|^manifest\.json$|^(readme|licen[sc]e)(\.|$)")
# A table of these formats keeps the files of its deleted rows, and only its own log says which those are.
TABLE_FORMATS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}
# The kinds of popshift's folders that hold a log.
OWN_LOGS = ("download", "set of splits")
SPLIT_NAME = re.compile(r"(train|val|test)(?:ing|id|idation)?(?:[^a-z](.*)|(set|data))?")
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
DATE_KEYS = ("dt", "ds", "date", "day", "event_date", "event_day")


@dataclass(frozen=True)
class Source:
    location: files.Location
    relative: str  # below the input's folder
    size: int
    modified: int | None

    def __str__(self) -> str:
        return str(self.location)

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


def find_sources(
    input: str, apart: str | None = None, may_be_empty: bool = False, with_outputs: bool = False
) -> list[Source]:
    """The data files of a file, folder or glob, sorted by path.

    A folder's files leave out those of `apart`, and popshift's own unless `with_outputs`.
    """
    try:
        sources = _list(input)
    except OSError as error:
        raise UserError(f"cannot list {input}: {error}") from error
    if len(sources) > 1 and apart:
        others = {str(source) for source in find_sources(apart)}
        sources = [source for source in sources if str(source) not in others]
    kept = [source for source in sources if with_outputs or not _is_own_file(source)]
    if sources and not kept and (not may_be_empty or sources[0].location == files.location_of(input)):
        raise UserError(f"{input} holds popshift's own output, not a log")
    if not kept and not may_be_empty:
        raise UserError(f"{input} has no data files")
    return kept


def _list(input: str) -> list[Source]:
    root = location = files.location_of(input)
    info, parts, pattern = info_of(location), str(location).split("/"), ["**"]
    if info.type == fs.FileType.File:
        return [Source(location, location.name, info.size, info.mtime_ns)]
    if info.type != fs.FileType.Directory:
        first = next((place for place, part in enumerate(parts) if re.search(r"[*?\[]", part)), None)
        if first is None:
            raise UserError(f"{input} does not exist")
        root, pattern = files.location_of("/".join(parts[:first]) or "/"), parts[first:]
    elif (kind := files.kind_of(root)) not in (None, *OWN_LOGS):
        raise UserError(f"{input} is a popshift {kind}, not a log")
    # A partition of a table is as stale as the table.
    if (table := re.sub(r"(/data)?(/[^/]+=[^/]*)*$", "", str(root))) not in (str(root), "", "s3:/"):
        with suppress(OSError):
            _entries(files.location_of(table))
    found, start = _walk(root, pattern, is_root=True), len(str(root).rstrip("/")) + 1
    if not found and root != location:
        raise UserError(f"{input} has no data files")
    return sorted((Source(file, str(file)[start:], info.size, info.mtime_ns) for file, info in found.items()), key=str)


def _walk(folder: files.Location, pattern: list[str], is_root: bool = False) -> dict[files.Location, fs.FileInfo]:
    """Files that match `pattern` below `folder`, and everything in the folders that match it."""
    entries, (head, *rest) = _entries(folder), pattern
    if not is_root and "manifest.json" in entries and files.kind_of(folder) not in (None, "download"):
        return {}
    found = _walk(folder, rest, is_root) if head == "**" and rest else {}
    for name, entry in entries.items():
        is_partition = entry.type == fs.FileType.Directory and re.match(r"[^.].*=", name)
        if (NOT_DATA.search(name) and not is_partition) or not fnmatchcase(name, head):
            continue
        if entry.type == fs.FileType.Directory:
            found |= _walk(folder / name, pattern if head == "**" else rest or ["**"])
        elif not rest:
            found[folder / name] = entry
    return found


def _entries(folder: files.Location) -> dict[str, fs.FileInfo]:
    """A folder's entries by name. It must not be a table that is more than its files."""
    filesystem, path = filesystem_of(folder)
    entries = {info.base_name: info for info in filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True))}
    formats = [TABLE_FORMATS[name] for name in entries if name in TABLE_FORMATS]
    if "metadata" in entries and entries["metadata"].type == fs.FileType.Directory:
        formats += ["an Iceberg" for name in _entries(folder / "metadata") if ".metadata.json" in name]
    if formats:
        problem = f"{folder} is {formats[0]} table, whose files include deleted rows"
        raise UserError(f"{problem}; export its current rows as Parquet")
    return entries


def _is_own_file(source: Source) -> bool:
    """Recommendations, scores or a report. A warehouse's parts are none of these, and are not opened."""
    name, location = source.location.name.lower(), source.location
    kinds = ["evaluation"] if name.endswith(".json") else ["recommendations", "report"]
    # A file that cannot be opened is reported when it is read.
    with suppress(OSError):
        return not name.startswith("part-") and any(holds(location, kind) for kind in kinds)
    return False


def given_splits(sources: list[Source], insisted: bool = False) -> dict[str, list[Source]]:
    """The files or folders of train, valid and each test set; empty lists if they only begin with such letters.

    `train_ratings` goes with `val_ratings`, but `training_courses` not with `test_kits`, unless the user `insisted`.
    """
    splits: dict[str, list[Source]] = {"train": [], "valid": []}
    subjects: dict[str, set[str]] = {"train": set(), "val": set(), "test": set()}
    for source in sources:
        name = source.relative.split("/")[0].lower()
        if match := re.match("(train|val|test)()", name) if insisted else SPLIT_NAME.fullmatch(name.split(".")[0]):
            subjects[match[1]].add(re.sub(r"[^a-z]|of|part|set|data|split", "", match[2] or ""))
            test = re.match(r"test(_gamma[0-9]+)?", name)
            splits.setdefault(test[0] if test else "train" if match[1] == "train" else "valid", []).append(source)
    train, others = subjects["train"], subjects["val"] | subjects["test"]
    if train and others and not ("" in train | others or train & others):
        if all(subjects.values()) and sum(map(len, splits.values())) == len(sources):
            shown = ", ".join(found[0].relative for found in splits.values())
            raise Unclear(f"{shown} could be a given split or the files of one log", "split=given", "split=random")
        splits = {}
    if splits.get("train") and splits["valid"] and (ignored := len(sources) - sum(map(len, splits.values()))):
        logger.info(f"Note: the folder is a given split, so {ignored:,} other files in it are not read")
    tests = sorted(list(splits)[2:], key=lambda name: -int(name.removeprefix("test").removeprefix("_gamma") or 0))
    return {name: splits.get(name, []) for name in ["train", "valid", *(tests or ["test"])]}


def input_signature(input: str, catalog: str | None = None) -> str:
    """A digest of the input files' names, sizes and modification times."""
    sources = find_sources(input, catalog, may_be_empty=True) + (find_sources(catalog) if catalog else [])
    listing = [(source.relative, source.size, source.modified) for source in sources]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()
