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
_config: Any = numba.config  # type: ignore[attr-defined]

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

    def __init__(self) -> None:
        self._has_spoken, self._levels = False, list[Any]()

    def on_start(self, started: Any) -> None:
        self._levels.append(_config.OPT)
        module = started.data["dispatcher"].py_func.__module__ or ""
        if module.partition(".")[0] == __name__.partition(".")[0]:
            # Level 3 takes a fifth longer, for kernels that are no faster. numba has no setting for one function.
            _config.OPT = min(_config.OPT, type(_config.OPT)(2))
            if not self._has_spoken:
                self._has_spoken = True
                logger.info("Compiling kernels for this processor, which takes a few seconds the first time.")

    def on_end(self, ended: Any) -> None:
        _config.OPT = self._levels.pop()


event.register("numba:compile", _Compiling())
