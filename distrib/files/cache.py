"""Each node's copies of what is on S3. An entry is named after its content, so it is never out of date."""

import hashlib
import json
import os
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from distrib.errors import Damaged, UserError
from distrib.files import checksums
from distrib.files.atomic import copy_file, copy_files, flush_tree, remove
from distrib.files.kinds import MANIFEST, kind_of, own_files
from distrib.files.lease import is_locked
from distrib.files.paths import Location, S3Path, new_token, size_of
from distrib.resources import spill_folder

UNUSED_SECONDS = 86_400


def local_folder(folder: Location, kind: str, user: object) -> Path:
    """The output's files on this node's disk, for as long as `user` lives."""
    if isinstance(folder, Path):
        return folder
    if kind_of(folder) != kind:
        raise UserError(f"{folder} is not a popshift {kind}" if folder.exists() else f"{folder} does not exist")
    manifest = (folder / MANIFEST).read_bytes()

    def fetch(target: Path) -> None:
        sizes = {entry.path[len(folder.key) + 1 :]: entry.size for entry in folder.listing(True) if entry.is_file}
        names = own_files(folder, list(sizes))
        _make_room(sum(sizes[name] for name in names), folder)
        copy_files(folder, target, names)
        if (target / MANIFEST).read_bytes() != manifest:
            raise UserError(f"{folder} was replaced while it was being read; run the command again")
        # A damaged copy that was kept would outlast the repair of its source.
        for name, expected in json.loads(manifest).get("checksums", {}).items():
            if name not in sizes or checksums.of_file(target / name) != expected:
                raise Damaged(f"{folder / name} is missing or damaged; restore it from a copy")

    return _cached(hashlib.sha256(manifest).hexdigest()[:32], user, fetch)


def local_file(file: Location, checksum: str, user: object, check: Callable[[Path], None]) -> Path:
    """Like `local_folder`. A copy that `check` refuses is not kept."""
    if isinstance(file, Path):
        check(file)
        return file

    def fetch(target: Path) -> None:
        _make_room(size_of(file) or 0, file)
        copy_file(file, target)
        check(target)

    return _cached(checksum, user, fetch)


@contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder on this node's disk."""
    entry = node_cache() / f"scratch-{new_token()}"
    lock = _use(entry)
    try:
        (entry / "files").mkdir()
        yield entry / "files"
    finally:
        shutil.rmtree(entry / "files", ignore_errors=True)
        with FileLock(entry.with_name("index.lock")):
            lock.release()
            shutil.rmtree(entry, ignore_errors=True)


@contextmanager
def uploading(folder: Location) -> Iterator[Path]:
    """For a library that writes only to a disk: what it puts in the yielded folder ends up in `folder`."""
    if not isinstance(folder, S3Path):
        yield folder
        return
    with scratch() as local:
        try:
            yield local
        finally:
            copy_files(local, folder)


def node_cache() -> Path:
    """This user's own folder on this node. A cluster's home folders are shared, and its temporary ones are not."""
    given = os.environ.get("POPSHIFT_CACHE")
    root = Path(given or spill_folder(), f"popshift-cache-{os.getuid()}").expanduser().absolute()
    root.mkdir(0o700, parents=True, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise UserError(f"{root} belongs to another user; name another folder in POPSHIFT_CACHE")
    return root


def _use(entry: Path) -> FileLock:
    """Keeps the entry from being removed, until the lock is released or this process dies."""
    with FileLock(entry.with_name("index.lock")):
        entry.mkdir(exist_ok=True)
        lock = FileLock(entry / f"{new_token()}.user", thread_local=False)
        lock.acquire()
    return lock


def _cached(name: str, user: object, fetch: Callable[[Path], None]) -> Path:
    entry = node_cache() / name
    weakref.finalize(user, _use(entry).release)
    with FileLock(entry / "fetch.lock"):
        if not (entry / "content").exists():
            remove(entry / "fetching")
            fetch(entry / "fetching")
            flush_tree(entry / "fetching")
            (entry / "fetching").rename(entry / "content")
    return entry / "content"


def _make_room(size: int, wanted: Location) -> None:
    """Removes idle entries: those that are a day old, and younger ones while the disk is short."""
    root = node_cache()
    with FileLock(root / "index.lock"):
        for used, entry in sorted((each.stat().st_mtime, each) for each in root.iterdir() if each.is_dir()):
            is_old = entry.name.startswith("scratch-") or time.time() - used > UNUSED_SECONDS
            if (is_old or shutil.disk_usage(root).free < 2 * size) and not any(map(is_locked, entry.glob("*.user"))):
                # Renamed first, so that a kill cannot leave half of it under its name.
                shutil.rmtree(entry.rename(root / f"scratch-{new_token()}"), ignore_errors=True)
    if (free := shutil.disk_usage(root).free) < size:
        raise UserError(
            f"{wanted} needs {size / 1e9:,.1f} GB in {root}, which has {free / 1e9:,.1f} GB free; "
            "name a larger local disk in POPSHIFT_CACHE"
        )
