"""Signals that ask a job to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Preempted(SystemExit):
    """Every rank raises it once the checkpoint is published. The exit status is the shell's, 128 + the signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


@dataclass
class StopRequest:
    signal_number: int = 0


@contextmanager
def listening() -> Iterator[StopRequest]:
    """The handler only sets a flag: under Slurm a signal arrives twice, and the ranks must first agree on a step."""
    request = StopRequest()

    def remember(number: int, frame: FrameType | None) -> None:
        request.signal_number = number

    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, remember) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
