"""A file's checksum is an XXH3 hash of each of its blocks, so that a reader can check only the blocks that it reads."""

from functools import partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

BLOCK_BYTES = 1 << 20
_DIGITS = 16


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return "".join(map(xxh3_64_hexdigest, iter(partial(file.read, BLOCK_BYTES), b"")))


def num_blocks(checksum: str) -> int:
    return len(checksum) // _DIGITS


def matches(checksum: str, block: int, content: Any) -> bool:
    return checksum.startswith(xxh3_64_hexdigest(content), block * _DIGITS)
