"""Compiles the slowest kernels on other cores, while a first run reads its log. They come back through the cache."""

import logging
import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from distrib import resources

# After this long the run compiles for itself.
_MOST_SECONDS = 20


class SlowKernel(NamedTuple):
    kernel: Any
    example: Callable[[], object]  # a tiny call, with the types that a real one has


@contextmanager
def compiling(kernels: Sequence[SlowKernel]) -> Iterator[None]:
    with ExitStack() as helpers:
        for kernel, example in kernels if _may_fork() else ():
            if kernel._cache.is_empty:
                helper = multiprocessing.get_context("fork").Process(target=_quietly, args=[example], daemon=True)
                helper.start()
                helpers.callback(helper.join)
                helpers.callback(helper.kill)
                kernel._cache.wait = partial(helper.join, _MOST_SECONDS)
                helpers.callback(setattr, kernel._cache, "wait", None)
        yield


def _may_fork() -> bool:
    """A fresh process would spend the gain on imports. Another thread could hold a lock that the copy needs."""
    is_alone = threading.active_count() == 1 and not multiprocessing.current_process().daemon
    return sys.platform == "linux" and is_alone and resources.local_ranks() == 1 < resources.cores_per_rank(1)


def _quietly(example: Callable[[], object]) -> None:
    """The run itself meets, and reports, whatever goes wrong here."""
    logging.disable()
    with suppress(BaseException):
        example()
