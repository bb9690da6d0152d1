"""Keeps compiled kernels on the disk, in place of numba's own cache.

That one numbers its files without a lock, so processes that share a folder can load code for another processor or
other types. It misses a change in what a kernel inlines, raises where no folder is writable, and sets up the whole
compiler before it loads anything. Here a file is named after all that its code depends on. This uses numba's private
names, so whatever fails is only a miss, and the kernel is compiled.
"""

import inspect
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from distrib import files
from distrib.kernels.cpu import processor

_CHECKSUM_BYTES = 8


class KernelCache:
    wait: Callable[[], object] | None = None  # for another process that is compiling this kernel
    cache_path = None  # numba's statistics ask for it

    def __init__(self, function: Callable[..., Any]) -> None:
        assert not function.__closure__, "a kernel's file is not named after the values that it closes over"
        self._function = function

    @property
    def is_empty(self) -> bool:
        return not any(file for folder in _folders() for file in folder.glob(f"{self._stem}-*"))

    def load_overload(self, signature: Any, context: Any) -> Any:
        if self.wait:
            self.wait()
        for folder in _folders():
            with suppress(Exception):
                from numba.core.compiler import CompileResult
                from numba.core.runtime import rtsys

                stored = (folder / self._name(signature)).read_bytes()
                if stored.startswith(xxh3_64_digest(content := stored[_CHECKSUM_BYTES:])):
                    rtsys.initialize(context)
                    return CompileResult._rebuild(context, *pickle.loads(content))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            from numba.core.serialize import dumps

            if not compiled.library.has_dynamic_globals:
                content = dumps(compiled._reduce())
                files.write_bytes(_folders()[-1] / self._name(signature), xxh3_64_digest(content) + content)

    def flush(self) -> None:
        """No file is ever out of date."""

    @property
    def _stem(self) -> str:
        function = self._function
        return f"{function.__module__}.{function.__qualname__}-{_digest(Path(inspect.getfile(function)))}"

    def _name(self, signature: Any) -> str:
        return f"{self._stem}-{xxh3_64_hexdigest(repr(signature).encode())}.kernel"


@cache
def _digest(own_file: Path) -> str:
    sources = [own_file, *sorted(Path(__file__).parents[1].rglob("*.py"))]
    compiler = repr((processor.TARGET, numba.__version__, llvmlite.__version__, sys.version))
    return xxh3_64_hexdigest(compiler.encode() + b"".join(path.read_bytes() for path in sources))


@cache
def _folders() -> list[Path]:
    """Those to load from, up to the first that can be written, which is saved to."""
    found = []
    with suppress(Exception):
        for folder in _candidates():
            found.append(folder)
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                break
    return found


def _candidates() -> Iterator[Path]:
    if given := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(given, "popshift")
    else:
        yield Path(__file__).with_name("__pycache__")
    if (home := Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))).is_absolute():
        yield home / "popshift"
    yield files.node_cache() / "kernels"
