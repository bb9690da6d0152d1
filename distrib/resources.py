"""The memory, cores and temporary disk that a rank may use, and their sharing among its threads."""

import contextlib
import os
import resource
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Generic, TypeVar

import psutil
import pyarrow as pa

Value = TypeVar("Value")
Result = TypeVar("Result")

# By cgroup version: the controller's name in /proc/self/cgroup, the file with the limit, and the key of what is in use.
_CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
# The last is the root of a container that Pyxis runs straight from its image, whose changes are kept in memory.
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "fuse.fuse-overlayfs")


def free_host_bytes(local_ranks: int) -> int:
    """The least of: this rank's share of the machine and of its cgroup, and its own `ulimit -d`."""
    headroom = [limit - used for limit, used in _cgroup_limits()]
    return _within_ulimit(min([psutil.virtual_memory().available, *headroom]) // local_ranks)


def most_host_bytes(local_ranks: int) -> int:
    """What `free_host_bytes` would be if everything else on the machine made way, within a Slurm job's memory."""
    machine = psutil.virtual_memory().total + psutil.swap_memory().total
    limits = [machine, *(limit for limit, _ in _cgroup_limits()), _slurm_bytes() or machine]
    return _within_ulimit(min(limits) // local_ranks)


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def cores_per_rank(local_ranks: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_ranks)


def spill_folder(*others: Path) -> Path:
    """For temporary files that are too large for memory: the first of TMPDIR, `others` and /var/tmp that is on a disk.

    Under Pyxis, and in some distributions, /tmp is memory. The working folder is then the last resort.
    """
    usual = Path(os.environ.get("TMPDIR") or tempfile.gettempdir())
    folders = usual, *others, Path("/var/tmp"), Path()
    return next((each for each in folders if os.access(each, os.W_OK) and not is_in_memory(each)), usual).absolute()


def is_in_memory(folder: Path) -> bool:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return next((mounts[each] for each in (folder, *folder.parents) if each in mounts), None) in _MEMORY_FILE_SYSTEMS


def on_cores(work: Callable[[Value], Result], values: Sequence[Value], most: int = 16) -> Iterator[Result]:
    """`map` on this rank's cores, for work that frees the interpreter lock. At most `most` results wait."""
    # Arrow's count follows OMP_NUM_THREADS, or on several ranks is the rank's share of the cores.
    count = min(cores_per_rank(1), pa.cpu_count(), len(values), most)
    if count < 2:
        yield from map(work, values)
        return
    threads, ahead = ThreadPoolExecutor(count, "cores"), deque[Future]()
    try:
        for value in values:
            ahead.append(threads.submit(work, value))
            if len(ahead) >= min(2 * count, most):
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)


class Spares(Generic[Value]):
    """Things that are slow to make, and serve one thread at a time. There are as many as were ever in use at once."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make, self._idle = make, list[Value]()

    @contextlib.contextmanager
    def lent(self) -> Iterator[Value]:
        """After an error it is not lent again."""
        try:
            spare = self._idle.pop()
        except IndexError:
            spare = self._make()
        yield spare
        self._idle.append(spare)


def _slurm_bytes() -> int:
    """The job's memory on this node, or 0. A cluster without cgroups enforces it by killing the job."""
    names = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE")
    per_node, per_cpu, cpus = (int(os.environ.get(name) or 0) for name in names)
    megabytes = per_node or per_cpu * cpus
    # A node whose memory was never configured claims one megabyte.
    return megabytes << 20 if megabytes > 1 else 0


def _within_ulimit(size: int) -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    if limit == resource.RLIM_INFINITY:
        return size
    usage = psutil.Process().memory_info()
    return min(size, limit - getattr(usage, "data", usage.rss))


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """(limit, in use) for each level of the process's cgroup that has one, as Slurm and containers set them."""
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller in _CGROUP_FILES:
            own, (limit, used) = Path(path.lstrip("/")), _CGROUP_FILES[controller]
            for group in (Path("/sys/fs/cgroup", controller, level) for level in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError, KeyError):
                    usage = dict(entry.split() for entry in (group / "memory.stat").read_text().splitlines())
                    yield int((group / limit).read_text()), int(usage[used])
