"""How long work shows what it is doing: progress bars, and a logger that the commands print."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

Piece = TypeVar("Piece")

logger = logging.getLogger("distrib")


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def progress(description: str, total: int, unit: str, initial: int = 0) -> tqdm:
    """A bar on a terminal; nothing in a log file."""
    hidden = None if is_first_rank() else True
    return tqdm(desc=description, total=total, initial=initial, unit=unit, leave=False, disable=hidden)


def counted(description: str, total: int, unit: str, parts: Iterable[tuple[int, Piece]]) -> Iterator[Piece]:
    """The parts under a bar. Each comes with its size."""
    with progress(description, total, unit) as bar:
        for size, part in parts:
            yield part
            bar.update(size)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left, the others to the right."""
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in lines
    )
