"""What a command prints. Only the first rank speaks."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from distrib.console import is_first_rank, logger


def say(text: str) -> None:
    if is_first_rank():
        # An ASCII locale cannot show every id.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


_PRINTER = _Printer()


@contextmanager
def printing_events() -> Iterator[None]:
    """Prints what the libraries log as they work."""
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [_PRINTER], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
