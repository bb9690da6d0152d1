"""Runs kernels side by side, on as many threads as PyTorch uses.

Each task must write memory of its own, in an order that does not depend on the number of threads.
"""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

# A thread must have about this many floats to read or write, to repay starting it.
_FLOATS_A_THREAD = 1 << 18


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "team")


# A forked child has none of its parent's threads.
os.register_at_fork(after_in_child=_pool.cache_clear)


def size() -> int:
    return torch.get_num_threads()


def run(work: Callable[..., Any], tasks: Sequence[Sequence[Any]], floats: float = math.inf) -> None:
    """Calls `work(*task)` for each task. `floats` is about how many they read or write in all."""
    waiting = iter(tasks)

    def take_tasks() -> None:
        for task in waiting:
            work(*task)

    # A server's thread can outlive the main one, and a pool then takes no more work.
    is_shared = floats >= 2 * _FLOATS_A_THREAD and threading.main_thread().is_alive()
    helpers = [_pool().submit(take_tasks) for _ in range(min(size(), len(tasks)) - 1 if is_shared else 0)]
    try:
        take_tasks()
    finally:
        # One that has not started may be queued behind another caller's tasks, and has nothing left to do.
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error


def ranges(count: int, floats: int, among: int = 1) -> list[tuple[int, int]]:
    """[0, count) in a range for each thread that this much work repays, where `among` such jobs share the team."""
    parts = max(1, min(-(-size() // among), floats // _FLOATS_A_THREAD))
    return [(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
