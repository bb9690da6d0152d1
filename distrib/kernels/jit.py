"""How our numba kernels are compiled: cached on disk, and free of the GIL so that loader threads overlap the step."""

from collections.abc import Callable
from typing import Any

import numba

# Reordering lets sums vectorise. NaN and infinity keep their meaning, as divergence checks and masks need them.
_REORDERED = {"reassoc", "contract", "nsz", "arcp"}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    return numba.njit(cache=True, nogil=True, error_model="numpy")(function)


def float_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    return numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=_REORDERED)(function)  # type: ignore[call-overload]


def inline_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a piece of an inner loop. It allocates nothing, so its array views need no reference counts."""
    return numba.njit(nogil=True, error_model="numpy", fastmath=_REORDERED, forceinline=True, _nrt=False)(function)  # type: ignore[call-overload]


def tight_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A float kernel that allocates nothing. Counting references to its array views would cost more than its sums."""
    return numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=_REORDERED, _nrt=False)(function)  # type: ignore[call-overload]
