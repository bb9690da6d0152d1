"""The memory and cores that a rank may use."""

import contextlib
import os
import resource
from pathlib import Path

import psutil


def free_host_bytes(local_ranks: int) -> int:
    """The least of: this rank's share of the machine and of its cgroup, and its own `ulimit -d`."""
    free = min([psutil.virtual_memory().available, *_cgroup_headroom()]) // local_ranks
    limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    if limit != resource.RLIM_INFINITY:
        usage = psutil.Process().memory_info()
        free = min(free, limit - getattr(usage, "data", usage.rss))
    return free


def cores_per_rank(local_ranks: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_ranks)


def _cgroup_headroom() -> list[int]:
    """Slurm and containers limit memory at some level of the process's cgroup (version 2)."""
    headroom = []
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip().lstrip("/"))
        for group in (Path("/sys/fs/cgroup") / level for level in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):
                usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                headroom.append(int((group / "memory.max").read_text()) - int(usage["anon"]))
    return headroom
