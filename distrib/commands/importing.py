"""Imports are most of a small job's time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder


@contextmanager
def without_collecting() -> Iterator[None]:
    """What an import makes stays, so the garbage collector would look at it in vain, many times."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def spare_pandas() -> None:
    """Arrow imports pandas, if it is installed, to ask whether a value is a data frame. A command is never given one.

    Arrow asks once, and tries again only when it is told to convert to or from pandas.
    """
    if "pandas" not in sys.modules:
        import pyarrow as pa

        sys.meta_path.insert(0, finder := _WithoutPandas())
        try:
            pa.array([0])
        finally:
            sys.meta_path.remove(finder)


class _WithoutPandas(MetaPathFinder):
    def find_spec(self, name: str, *_: object) -> None:  # type: ignore[override]
        if name == "pandas":
            raise ModuleNotFoundError(name=name)
