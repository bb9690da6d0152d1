"""One writer for each output, by a rule that needs only to create, list and delete files.

A writer creates empty, numbered files beside the output, and holds the lease if it then finds no other writer's. It
renews the lease by creating the next file and deleting the last. File 0 stays throughout, as a listing that spans a
renewal can miss both of the others. Another job deletes a file that has not been renewed for a while, so a writer that
was only asleep learns at its next renewal, which comes before it changes anything, that it must stop.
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
from distrib.files.paths import Location, S3Path, children, info_of, is_within, new_token

RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 15.0
# One request to S3 can take a minute with its retries, and nothing there can stop one that is under way.
_TIMES_AS_LONG_ON_S3 = 6
_ANCHOR, _ASKING = 0, 1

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
    """This process's lease on an output that `location` is inside, or is a draft of."""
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
        self.expiry = EXPIRY_SECONDS * (_TIMES_AS_LONG_ON_S3 if isinstance(out, S3Path) else 1)
        self._renewals = _ASKING
        self._renewed = 0.0, 0.0
        self._ended = False
        self._mutex = threading.Lock()

    def acquire(self) -> None:
        first_seen: dict[str, tuple[int, float]] = {}  # by token: the renewals, and when
        while True:
            for number in (_ASKING, _ANCHOR):
                self._file(number).open("wb").close()
            rivals = {token: found for token, found in self._writers().items() if token != self.token}
            if not rivals:
                return self.renew()
            # The storage's own clock, as the nodes' may differ.
            now = info_of(self._file(_ASKING)).mtime_ns or 0
            _remove([self._file(_ANCHOR), self._file(_ASKING)])
            for token, found in rivals.items():
                renewals, is_alive = max(found), _is_alive_here(token)
                is_new = token not in first_seen
                if is_new or renewals < first_seen[token][0]:
                    first_seen[token] = renewals, time.monotonic()
                earlier, since = first_seen[token]
                if renewals > _ASKING and (is_alive or renewals > earlier):
                    raise UserError(f"another job is writing to {self.out}; wait for it or choose another out=")
                age = (now - (info_of(found[renewals]).mtime_ns or now)) / 1e9 if renewals != _ANCHOR else 0
                if is_alive is False or max(age, time.monotonic() - since) > self.expiry:
                    # If its latest file has just gone, it may have been renewed, and the anchor must stay.
                    with suppress(FileNotFoundError):
                        found.pop(renewals).unlink()
                        _remove(found.values())
                    continue
                if is_new and renewals > _ASKING:
                    logger.info(f"Waiting up to {self.expiry:g} s to see whether {self.out} still has a writer.")
                time.sleep(random.uniform(0.05, 0.5))

    def confirm(self) -> None:
        """Nobody takes over a lease that was renewed a moment ago."""
        age = max(now - then for now, then in zip(_clocks(), self._renewed, strict=True))
        if self._ended or age > min(2 * RENEW_SECONDS, self.expiry / 10):
            self.renew()

    def renew(self) -> None:
        with self._mutex:
            if not self._ended:
                started = _clocks()
                self._file(self._renewals + 1).open("wb").close()
                try:
                    self._file(self._renewals).unlink()
                    self._renewals, self._renewed = self._renewals + 1, started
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
            _remove(map(self._file, (_ANCHOR, self._renewals, self._renewals + 1)))

    def _writers(self) -> dict[str, dict[int, Location]]:
        """Each one's files, by token and by renewals."""
        writers: dict[str, dict[int, Location]] = {}
        for file in found_beside(self.out, r"\d+\.lease"):
            *_, token, renewals, _ = file.name.split(".")
            writers.setdefault(token, {})[int(renewals)] = file
        return writers

    def _file(self, renewals: int) -> Location:
        return beside(self.out, f"{self.token}.{renewals}.lease")


def _clocks() -> tuple[float, float]:
    """The first stops while the machine is suspended, and the second can be set back."""
    return time.monotonic(), time.time()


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
