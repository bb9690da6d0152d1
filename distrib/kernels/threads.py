"""PyTorch's OpenMP threads: how many there are, and their survival of a fork."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

_PAUSE_SOFTLY = 1


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


# A forked child has none of its parent's threads, and OpenMP would wait for them for ever. After a pause, both start
# new ones when they need them. On ARM, the library that PyTorch links is not among the process's global symbols.
if _pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
    os.register_at_fork(before=partial(_pause, _PAUSE_SOFTLY))
else:
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
