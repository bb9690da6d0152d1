"""How our numba kernels are compiled: cached on disk, and free of the GIL so that threads overlap.

A first run waits for the compiler. A kernel of scalar loops over arrays that its caller made compiles in a tenth of the
time of one that allocates or uses array expressions.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba.core import event
from numba.extending import register_jitable

from distrib.console import logger
from distrib.kernels.cpu.kernel_cache import KernelCache

Function = Callable[..., Any]

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
# Without numba's runtime a kernel cannot make an array, and counts no references, which can be half of its time.
_BARE = {"_nrt": False}
# Reordering lets sums vectorise. NaN and infinity keep their meaning, as divergence checks and masks need them.
_FLOAT_OPTIONS: dict[str, Any] = _OPTIONS | {"fastmath": {"reassoc", "contract", "nsz", "arcp"}}


def kernel(function: Function) -> Function:
    return _cached(function, _OPTIONS | _BARE)


def allocating_kernel(function: Function) -> Function:
    return _cached(function, _OPTIONS)


def float_kernel(function: Function) -> Function:
    return _cached(function, _FLOAT_OPTIONS | _BARE)


def inline_kernel(function: Function) -> Function:
    """A piece of other kernels' loops."""
    return register_jitable(forceinline=True, **_FLOAT_OPTIONS)(function)


def piece(function: Function) -> Function:
    """A large part of one other kernel. It is compiled only there, and so only once."""
    return numba.njit(inline="always")(function)


def _cached(function: Function, options: dict[str, Any]) -> Function:
    compiled = numba.njit(nogil=True, **options)(function)
    compiled._cache = KernelCache(function)
    return compiled


class _Compiling(event.Listener):
    """numba sends these events, under its compiler's lock, only for what is not in its cache."""

    _has_spoken = False

    def on_start(self, started: Any) -> None:
        if not self._has_spoken and isinstance(getattr(started.data["dispatcher"], "_cache", None), KernelCache):
            self._has_spoken = True
            logger.info("Compiling kernels for this processor, which takes a few seconds the first time.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Compiling())
