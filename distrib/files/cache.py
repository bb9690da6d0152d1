"""A node's copies of what is on S3, which its processes share. An entry is named after its content.

An entry goes with its last user, as it may hold users who are later forgotten, and no update can reach this node.
"""

import hashlib
import json
import os
import shutil
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from distrib.errors import Damaged, UserError
from distrib.files import checksums
from distrib.files.atomic import copy_file, copy_files, flush_tree, remove
from distrib.files.kinds import MANIFEST, kind_of, own_files
from distrib.files.lease import is_locked
from distrib.files.paths import Location, S3Path, new_token, size_of
from distrib.resources import spill_folder

_RELEASE_SECONDS = 5
# For each job that this process is running, the caches in which it has let go of an entry.
_jobs: list[set[Path]] = []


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


def private_copy(file: Path, user: object) -> Path:
    """A copy that nothing will write into, for as long as `user` lives. A node without room serves the file itself."""
    status = file.stat()

    def fetch(target: Path) -> None:
        _make_room(status.st_size, file)
        shutil.copyfile(file, target)

    try:
        name = f"{status.st_dev}-{status.st_ino}-{status.st_ctime_ns}"
        return file if file.is_relative_to(node_cache()) else _cached(name, user, fetch)
    except (UserError, OSError):
        warnings.warn("POPSHIFT_CACHE cannot take a copy of this run, so do not write over its files", stacklevel=1)
        return file


@contextmanager
def keeping_copies() -> Iterator[None]:
    """Until the block ends, unused copies stay while there is room. A job's stages open the same checkpoints."""
    _jobs.append(set())
    try:
        yield
    finally:
        for root in _jobs.pop():
            _sweep(root)


@contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder on this node's disk."""
    entry = node_cache() / f"scratch-{new_token()}"
    release = _use(entry)
    try:
        (entry / "files").mkdir()
        yield entry / "files"
    finally:
        shutil.rmtree(entry / "files", ignore_errors=True)
        release()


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


def _use(entry: Path) -> Callable[[], None]:
    """Keeps the entry from being removed, until the result is called or this process dies."""
    with FileLock(entry.with_name("index.lock")):
        entry.mkdir(exist_ok=True)
        lock, owner = FileLock(entry / f"{new_token()}.user", thread_local=False), os.getpid()
        lock.acquire()

    def release() -> None:
        # A forked child shares its parent's lock.
        if os.getpid() != owner:
            return
        lock.release()
        if _jobs:
            return _jobs[-1].add(entry.parent)
        # The collector may call this in a thread that holds the index. The next sweep then removes the entry.
        with suppress(Timeout, OSError):
            _sweep(entry.parent, _RELEASE_SECONDS)

    return release


def _sweep(root: Path, timeout: float = -1) -> None:
    """Removes the entries that nobody uses, with those of processes that were killed."""
    (trash := root / "trash").mkdir(exist_ok=True)
    with FileLock(root / "index.lock", timeout):
        for entry in set(root.iterdir()) - {trash, root / "kernels"}:
            if entry.is_dir() and not any(map(is_locked, entry.glob("*.user"))):
                # Renamed first, so that a kill cannot leave half of it under its name.
                entry.rename(trash / new_token())
    for entry in trash.iterdir():
        shutil.rmtree(entry, ignore_errors=True)


def _cached(name: str, user: object, fetch: Callable[[Path], None]) -> Path:
    entry = node_cache() / name
    weakref.finalize(user, _use(entry))
    with FileLock(entry / "fetch.lock"):
        if not (entry / "content").exists():
            remove(entry / "fetching")
            fetch(entry / "fetching")
            flush_tree(entry / "fetching")
            (entry / "fetching").rename(entry / "content")
    return entry / "content"


def _make_room(size: int, wanted: Location) -> None:
    if shutil.disk_usage(root := node_cache()).free < 2 * size:
        _sweep(root)
    if (free := shutil.disk_usage(root).free) < size:
        raise UserError(
            f"{wanted} needs {size / 1e9:,.1f} GB in {root}, which has {free / 1e9:,.1f} GB free; "
            "name a larger local disk in POPSHIFT_CACHE"
        )
