"""How our numba kernels are compiled: cached on disk, and free of the GIL so that threads overlap.

A first run waits for the compiler. A kernel of scalar loops over arrays that its caller made compiles in a tenth of the
time of one that allocates or uses array expressions.
"""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from numba.extending import register_jitable

from distrib.console import logger

Function = Callable[..., Any]

_OPTIONS: dict[str, Any] = {"error_model": "numpy"}
# Reordering lets sums vectorise. NaN and infinity keep their meaning, as divergence checks and masks need them.
_FLOAT_OPTIONS: dict[str, Any] = _OPTIONS | {"fastmath": {"reassoc", "contract", "nsz", "arcp"}}


def kernel(function: Function) -> Function:
    return numba.njit(cache=True, nogil=True, **_OPTIONS)(_stamped(function))


def float_kernel(function: Function) -> Function:
    return numba.njit(cache=True, nogil=True, **_FLOAT_OPTIONS)(_stamped(function))


def inline_kernel(function: Function) -> Function:
    """A piece of other kernels' loops."""
    return register_jitable(forceinline=True, **_FLOAT_OPTIONS)(function)


def _stamped(function: Function) -> Function:
    """numba names a cache file after the function, and does not notice a change in what it inlines from other files."""
    function.__qualname__ += "_" + _digest(Path(inspect.getfile(function)))
    return function


@cache
def _digest(own_file: Path) -> str:
    sources = [own_file, *sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.blake2b(b"".join(path.read_bytes() for path in sources), digest_size=6).hexdigest()


class _Announcer(event.Listener):
    """numba sends these events only for what is not in its cache."""

    has_spoken = False

    def on_start(self, started: Any) -> None:
        module = started.data["dispatcher"].py_func.__module__ or ""
        if not self.has_spoken and module.partition(".")[0] == __name__.partition(".")[0]:
            self.has_spoken = True
            logger.info("Compiling kernels for this processor, which takes a few seconds the first time.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
