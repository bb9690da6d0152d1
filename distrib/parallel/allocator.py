"""Keeps the memory that a step frees for the next step, and says what to do when a device has none left."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from distrib.errors import UserError

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """By default glibc hands a step's buffers back to the kernel, and faulting them in again is a third of the step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 256 << 20)


def return_freed_memory() -> None:
    """After the steps, as what they leave is in pieces too small for the counting's and the ranking's arrays."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def naming_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "the GPU ran out of memory; lower train.batch_size or method.dim, or spread the tables over more GPUs "
            "with parallel=sharded (see `popshift plan`). To rank with a finished run, device=cpu also works"
        ) from error
