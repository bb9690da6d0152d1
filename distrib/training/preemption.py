"""Signals that ask a job to save and stop, and how early they must come."""

import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from distrib.console import logger

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# What launch/train.sbatch asks Slurm for.
DEFAULT_WARNING_SECONDS = 180


class Preempted(SystemExit):
    """Raised once no trained step is unsaved. The exit status is the shell's, 128 + the signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


@dataclass
class StopRequest:
    signal_number: int = 0
    warning_seconds: int = DEFAULT_WARNING_SECONDS

    def allow_for(self, save_seconds: float, pause_seconds: float) -> None:
        """Asks for a longer warning if these need one. launch/train.sbatch reads the line, and sends that warning."""
        if (needed := warning_for(save_seconds, pause_seconds)) > self.warning_seconds:
            self.warning_seconds = needed
            logger.info(f"Stopping needs a warning of {needed} s, as a save takes {save_seconds:.0f} s.")


def warning_for(save_seconds: float, pause_seconds: float = 0) -> int:
    """A signal may find a validation and a save under way, and one more save follows.

    The margin is half of that and a minute.
    """
    return 60 * (1 + math.ceil(1.5 * (2 * save_seconds + pause_seconds) / 60))


@contextmanager
def listening() -> Iterator[StopRequest]:
    """The handler only sets a flag: under Slurm a signal arrives twice, and the ranks must first agree on a step."""
    request = StopRequest()

    def remember(number: int, frame: FrameType | None) -> None:
        request.signal_number = request.signal_number or number

    with _handling(SIGNALS, remember):
        yield request
    # It came after the ranks' last agreement, when everything was saved.
    if request.signal_number:
        signal.raise_signal(request.signal_number)


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """For the time outside `listening`, when there is no step to save. Unwinding removes locks and partial outputs.

    Ctrl-C already unwinds, as KeyboardInterrupt.
    """
    request = StopRequest()

    def stop(number: int, frame: FrameType | None) -> None:
        if not request.signal_number:
            request.signal_number = number
            raise Preempted(number)

    with _handling((signal.SIGTERM, signal.SIGUSR1), stop):
        try:
            yield
        except BaseException:
            # DuckDB and numba turn a handler's exception into one of their own.
            if not request.signal_number:
                raise
    if request.signal_number:
        name = signal.Signals(request.signal_number).name
        logger.info(f"{name}: stopped with no step unsaved. The same command resumes.")
        raise Preempted(request.signal_number) from None


@contextmanager
def _handling(numbers: tuple[int, ...], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
