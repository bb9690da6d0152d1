"""Running out of memory or disk, which each library reports in a way of its own."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from distrib.errors import UserError, first_line

_OF_MEMORY = re.compile(
    r"(can't|cannot|could not|failed to) allocate|bad_alloc|Out of Memory Error|(m|re)alloc of size \d+ failed"
    r"|can't start new thread|Failed to launch worker thread|failed to map segment|not enough memory",
    re.IGNORECASE,
)
# NumPy reports a short write with no errno. DuckDB calls a full spill folder a lack of memory.
_OF_DISK = re.compile(
    r"No space left|quota exceeded|File too large|\d+ requested and \d+ written|max_temp_directory_size"
)
_TELLING_KINDS = ("RuntimeError", "OSError", "ImportError", "ArrowException", "OperationalError")


class Shortage(UserError):
    """The job needs more memory or disk than it has. Its input is not at fault."""


@contextmanager
def naming_shortages(place: object = None) -> Iterator[None]:
    """Replaces an error that a shortage caused, whatever it has been taken for since. `place` is being written."""
    try:
        yield
    except Exception as error:
        causes = list(_causes(error))
        # Of nested outputs the outermost is the one that the user named.
        if (place and isinstance(error, Shortage)) or not any(isinstance(cause, Shortage) for cause in causes):
            for cause in reversed(causes):
                if message := _described(cause, place):
                    raise Shortage(message) from error
        raise


def reserve(file: IO[bytes], size: int) -> None:
    """For a file that is written through a map, where a full disk would end the process with SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, max(size, 1))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _described(error: BaseException, place: object) -> str | None:
    text, number = first_line(error), getattr(error, "errno", None)
    # Other kinds of error can quote a user's text.
    is_telling = not number and any(kind.__name__ in _TELLING_KINDS for kind in type(error).__mro__)
    if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or (is_telling and _OF_DISK.search(str(error))):
        from distrib.resources import spill_folder

        beside = f"beside {place}" if place else "beside out="
        return f"a disk is full ({text}); make room {beside} or in {spill_folder()} (TMPDIR), and run it again"
    if number == errno.ENOMEM or isinstance(error, MemoryError) or (is_telling and _OF_MEMORY.search(text)):
        return f"out of memory ({text}); give the job more, or run fewer ranks on each node (see `popshift plan`)"
    return None
