"""Runs kernels side by side on PyTorch's own OpenMP threads.

Those threads spin between PyTorch's operations, so a second pool would fight them for the cores, and would take far
longer to wake. Each task must write memory of its own, in an order that does not depend on the number of threads.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from distrib.kernels.threads import openmp_function

_Member = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# A build of PyTorch without OpenMP has none, and the kernels then use one thread.
_start_team = openmp_function("GOMP_parallel")
# A thread must have about this many floats to read or write, to repay starting it.
_FLOATS_A_THREAD = 1 << 18


def size() -> int:
    return torch.get_num_threads() if _start_team else 1


def run(work: Callable[..., Any], tasks: Sequence[Sequence[Any]], floats: float = math.inf) -> None:
    """Calls `work(*task)` for each task. `floats` is about how many they read or write in all."""
    waiting, errors = iter(tasks), []

    def take_tasks(_: Any) -> None:
        try:
            for task in waiting:
                work(*task)
        except BaseException as error:  # it cannot pass through C
            errors.append(error)

    if _start_team and len(tasks) > 1 and floats >= 2 * _FLOATS_A_THREAD and size() > 1:
        _start_team(_Member(take_tasks), None, 0, 0)
    else:
        take_tasks(None)
    if errors:
        raise errors[0]


def ranges(count: int, floats: int, among: int = 1) -> list[tuple[int, int]]:
    """[0, count) in a range for each thread that this much work repays, where `among` such jobs share the team."""
    parts = max(1, min(-(-size() // among), floats // _FLOATS_A_THREAD))
    return [(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
