"""Runs a command or some Python, and says where its wall time went. It imports nothing that it would time.

Usage: python benchmarks/speed/stopwatch.py SHARES.json CODE
"""

import json
import re
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from types import FrameType

_EVERY_SECONDS = 0.01
_PART = re.compile(
    r"/distrib/(data/logs|data/preparation|ranking|evaluation|training|jobs|runs|files|serving|report|models/signals)/"
)


def part_of(frame: FrameType | None) -> str:
    """The innermost of popshift's packages on the stack, unless something is being imported or compiled."""
    found = None
    while frame:
        name = frame.f_code.co_filename
        if "importlib._bootstrap" in name:
            return "imports"
        if name.endswith("numba/core/dispatcher.py"):
            found = "kernels' loading"
        found = found or ((match := _PART.search(name)) and match[1])
        frame = frame.f_back
    return found or "other"


def sample(seconds: dict[str, float], thread: int, done: threading.Event) -> None:
    last = time.perf_counter()
    while not done.wait(_EVERY_SECONDS):
        now = time.perf_counter()
        seconds[part_of(sys._current_frames().get(thread))] += now - last
        last = now


if __name__ == "__main__":
    # This folder's names must not hide a library's.
    sys.path.pop(0)
    shares: dict[str, float] = defaultdict(float)
    ended = threading.Event()
    sampler = threading.Thread(target=sample, args=(shares, threading.get_ident(), ended), daemon=True)
    sampler.start()
    exec(sys.argv[2], {})
    ended.set()
    sampler.join()
    longest_first = sorted(shares, key=shares.__getitem__, reverse=True)
    Path(sys.argv[1]).write_text(json.dumps({part: round(shares[part], 2) for part in longest_first}))
