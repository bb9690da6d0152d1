"""One writer for each output, by a rule that needs only to create, list and delete files.

A writer creates an empty file beside the output, and holds the lease if it then finds no other. It renews the lease by
creating the next file and deleting the last. Another job deletes a file that has not been renewed for a while, so a
writer that was only asleep learns at its next renewal, which comes before anything is published, that it must stop.
"""

import os
import random
import re
import socket
import tempfile
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from distrib.console import logger
from distrib.errors import UserError
from distrib.files.paths import Location, children, info_of, is_within, new_token

RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 15.0

_held: list["Lease"] = []


def beside(out: Location, suffix: str) -> Location:
    """A hidden name that belongs to `out`. It is inside a mount point, whose parent is another disk."""
    home = out if isinstance(out, Path) and os.path.ismount(out) else out.parent
    return home / f".{out.name[:40]}-{zlib.crc32(os.fsencode(out.name)):08x}.{suffix}"


def found_beside(out: Location, suffix: str) -> list[Location]:
    stem = beside(out, "")
    pattern = re.compile(re.escape(stem.name) + r"[0-9a-f]{16}\." + suffix)
    return [each for each in children(stem.parent) if pattern.fullmatch(each.name)]


def covering(location: Location) -> "Lease | None":
    """This process's lease on an output that `location` is inside, or is staged for."""
    for lease in list(_held):
        stem = beside(lease.out, "")
        if is_within(location.parent, lease.out) or any(
            each.parent == stem.parent and each.name.startswith(stem.name) for each in (location, *location.parents)
        ):
            return lease
    return None


def is_locked(path: Path) -> bool:
    """By a live process on this node."""
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


@contextmanager
def leased(out: Location) -> Iterator[None]:
    if covering(out):
        yield
        return
    lease, ended = Lease(out), threading.Event()

    def keep_renewing() -> None:
        while not ended.wait(RENEW_SECONDS):
            with suppress(OSError, UserError):
                lease.renew()

    thread = threading.Thread(target=keep_renewing, name="lease", daemon=True)
    try:
        with FileLock(_witness(lease.token)):
            try:
                lease.acquire()
                _held.append(lease)
                thread.start()
                yield
            finally:
                ended.set()
                lease.release()
    finally:
        _witness(lease.token).unlink(missing_ok=True)


class Lease:
    def __init__(self, out: Location) -> None:
        self.out, self.token = out, f"{os.getpid():08x}{new_token()[:8]}"
        self._renewals = 0  # 0 while it only asks for the lease
        self._ended = False
        self._mutex = threading.Lock()

    def acquire(self) -> None:
        first_seen: dict[str, tuple[int, float]] = {}  # by token: the renewals, and when
        while True:
            self._file(0).open("wb").close()
            rivals = {token: found for token, found in self._writers().items() if token != self.token}
            if not rivals:
                return self.renew()
            # The storage's own clock, as the nodes' may differ.
            now = info_of(self._file(0)).mtime_ns or 0
            _remove([self._file(0)])
            for token, found in rivals.items():
                renewals, is_alive = max(found), _is_alive_here(token)
                is_new = token not in first_seen
                earlier, since = first_seen.setdefault(token, (renewals, time.monotonic()))
                if (is_alive and renewals) or renewals > earlier:
                    raise UserError(f"another job is writing to {self.out}; wait for it or choose another out=")
                age = (now - (info_of(found[renewals]).mtime_ns or now)) / 1e9
                if is_alive is False or max(age, time.monotonic() - since) > EXPIRY_SECONDS:
                    _remove(found.values())
                    continue
                if is_new and renewals:
                    logger.info(f"Waiting up to {EXPIRY_SECONDS:g} s to see whether {self.out} still has a writer.")
                time.sleep(random.uniform(0.05, 0.5))

    def renew(self) -> None:
        with self._mutex:
            if not self._ended:
                self._file(self._renewals + 1).open("wb").close()
                try:
                    self._file(self._renewals).unlink()
                    self._renewals += 1
                except FileNotFoundError:
                    self._ended = True
                    _remove([self._file(self._renewals + 1)])
            if self._ended:
                raise UserError(f"another job has taken over {self.out}, so this one stops")

    def release(self) -> None:
        with self._mutex, suppress(OSError):
            self._ended = True
            if self in _held:
                _held.remove(self)
            _remove([self._file(self._renewals), self._file(self._renewals + 1)])

    def _writers(self) -> dict[str, dict[int, Location]]:
        """Each one's files, by token and by renewals. There are two for a moment."""
        writers: dict[str, dict[int, Location]] = {}
        for file in found_beside(self.out, r"\d+\.lease"):
            *_, token, renewals, _ = file.name.split(".")
            writers.setdefault(token, {})[int(renewals)] = file
        return writers

    def _file(self, renewals: int) -> Location:
        return beside(self.out, f"{self.token}.{renewals}.lease")


def _remove(files: Iterable[Location]) -> None:
    for file in files:
        with suppress(FileNotFoundError):
            file.unlink()


def _witness(token: str) -> Path:
    """Locked for as long as the writer lives, so that a job on the same node need not wait for the expiry."""
    return Path(tempfile.gettempdir(), f"popshift-{socket.gethostname()}-{token}.lock")


def _is_alive_here(token: str) -> bool | None:
    """None where that cannot be told, as for a writer on another node."""
    import psutil

    witness = _witness(token)
    if not os.access(witness, os.W_OK):
        return None
    if is_locked(witness):
        return True
    # Some file systems accept a lock and do nothing.
    with suppress(psutil.NoSuchProcess):
        if psutil.Process(int(token[:8], 16)).status() != psutil.STATUS_ZOMBIE:
            return None
    witness.unlink(missing_ok=True)
    return False
