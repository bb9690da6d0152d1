"""Outputs that are whole or absent, and that never replace what is not ours."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distrib.errors import UserError


def path_of(text: str | os.PathLike[str]) -> Path:
    """Shells leave the `~` in `out=~/x` alone, so it is expanded here."""
    return Path(os.path.abspath(os.path.expanduser(text)))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def write_json(path: Path, content: Any) -> None:
    with staged_file(path, overwrite=True) as staging:
        staging.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def kind_of(folder: Path) -> str | None:
    """What one of our folders holds, such as `dataset` or `run`; None for anything else."""
    try:
        return json.loads((folder / "manifest.json").read_bytes())["popshift"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def read_manifest(folder: Path, kind: str, newest_format: int) -> dict[str, Any]:
    if not folder.exists():
        raise UserError(f"{folder} does not exist")
    if kind_of(folder) != kind:
        raise UserError(f"{folder} is not a popshift {kind}: its manifest.json is missing, damaged or of another kind")
    manifest = read_json(folder / "manifest.json")
    if manifest["format"] > newest_format:
        raise UserError(f"{folder} has {kind} format {manifest['format']}; upgrade popshift to open it")
    return manifest


def check_file_target(out: Path, overwrite: bool) -> None:
    if out.is_dir():
        raise UserError(f"{out} is a folder; choose another out=")
    if out.exists() and not overwrite:
        raise UserError(f"{out} exists; choose another out= or add overwrite=true")


def check_folder_target(out: Path, kind: str, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if kind_of(out) != kind:
        raise UserError(f"{out} holds something that is not a popshift {kind}; choose another out=")
    if not overwrite:
        raise UserError(f"{out} already holds a popshift {kind}; choose another out= or add overwrite=true")


def flush(path: Path) -> None:
    """Forces a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link_tree(source: Path, target: Path) -> None:
    """A copy that outlives its source. Our files are never changed in place, so on one disk it can share them."""

    def link(origin: str, destination: str) -> None:
        try:
            os.link(origin, destination)
        except OSError:
            shutil.copyfile(origin, destination)

    for folder, _, names in os.walk(source, followlinks=True):
        (target / os.path.relpath(folder, source)).mkdir(parents=True, exist_ok=True)
        for name in names:
            origin = os.path.join(folder, name)
            link(os.path.realpath(origin), os.path.join(target, os.path.relpath(origin, source)))


@contextmanager
def locked(lock: Path, target: Path) -> Iterator[None]:
    """Keeps other writers away from `target`. The kernel drops the lock when its holder dies."""
    with open(lock, "a") as handle:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A holder that left between our open and our flock has unlinked this file.
            held = os.path.samestat(os.fstat(handle.fileno()), lock.stat())
        except (BlockingIOError, FileNotFoundError):
            held = False
        if not held:
            raise UserError(f"another job is writing to {target}; wait for it or choose another out=")
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


@contextmanager
def workspace_beside(out: Path) -> Iterator[Path]:
    """A hidden folder beside `out`, cleared of what a killed writer left."""
    out.parent.mkdir(parents=True, exist_ok=True)
    workspace = out.with_name(f".{out.name}.partial")
    with locked(out.with_name(f".{out.name}.lock"), out):
        shutil.rmtree(workspace, ignore_errors=True)
        workspace.mkdir()
        try:
            yield workspace
        finally:
            shutil.rmtree(workspace, ignore_errors=True)


@contextmanager
def staged_file(out: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a path to write; it becomes `out` if the block ends well. Its folder is free for scratch files."""
    check_file_target(out, overwrite)
    with workspace_beside(out) as workspace:
        staging = workspace / out.name
        yield staging
        flush(staging)
        staging.replace(out)


@contextmanager
def staged_folder(out: Path, kind: str, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder; it becomes `out` if the block ends well. Its parent is free for scratch files."""
    check_folder_target(out, kind, overwrite)
    out = out.resolve()
    with workspace_beside(out) as workspace:
        staging = workspace / "new"
        staging.mkdir()
        yield staging
        for path in [*staging.rglob("*"), staging]:
            flush(path)
        check_folder_target(out, kind, overwrite)
        if out.exists():
            out.rename(workspace / "old")
        staging.rename(out)
        flush(out.parent)
