"""How a job that can resume gets its folder: `train`, `update`, `tune` and `backtest`.

It goes on in its own earlier folder, or starts a new one. A new one that is to replace another is kept under a hidden
name until the job ends, so that the old one serves meanwhile.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from distrib import files
from distrib.console import logger
from distrib.errors import UserError
from distrib.files import Location, Output
from distrib.files.cache import keeping_copies
from distrib.parallel.world import World

_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT", "POPSHIFT_RESTART_COUNT")
_UNFINISHED = "unfinished"


class Job(ABC):
    """What a command tells `claimed` about itself. Only the first rank is asked, and `output` comes first."""

    # Whether even a first output stays hidden until it is whole.
    appears_whole = False

    @abstractmethod
    def output(self) -> Output:
        """Where it writes, which kind of folder, and which inputs it must not replace."""

    def wrote(self, folder: Location) -> bool:
        """Tells apart two commands that write the same kind."""
        return True

    @abstractmethod
    def difference(self, folder: Location) -> str | None:
        """Why it cannot go on in that folder, as in "was trained with seed=0, not 1"; None if it can."""

    @abstractmethod
    def is_finished(self, folder: Location) -> bool: ...

    @abstractmethod
    def start(self, folder: Path) -> None:
        """Fills a new, empty, local folder, manifest.json included. Its parent is free for scratch files."""

    def resume(self, folder: Location) -> None:  # noqa: B027
        """Sees the folder in which it is to go on. It may reopen a finished one, or refuse."""


class Claim(NamedTuple):
    out: Location
    folder: Location  # to work in; it becomes `out` when the block ends well
    is_finished: bool


@contextmanager
def claimed(job: Job, world: World) -> Iterator[Claim]:
    """All ranks enter it. No other job writes to the output until the block ends."""
    with keeping_copies(), ExitStack() as held:
        claim = world.on_first(lambda: _take(job, held), patient=True)
        yield claim
        world.on_first(held.close, patient=True)


def _take(job: Job, held: ExitStack) -> Claim:
    output = job.output()
    with ExitStack() as opening:
        opening.enter_context(output.held())
        if folder := _own_folder(job, output):
            job.resume(folder)
        else:
            folder = _new_folder(job, output)
        claim = Claim(output.location, folder, job.is_finished(folder))
        if folder != output.location:
            opening.push(lambda failure, *_: None if failure else output.publish(folder))
        held.enter_context(opening.pop_all())
    return claim


def _own_folder(job: Job, output: Output) -> Location | None:
    out, is_taken = output.location, output.is_taken()
    if is_taken and not job.wrote(out):
        raise UserError(f"{out} was written by another command, which alone replaces it; choose another out=")
    if output.overwrite or not is_taken:
        for folder in output.found_aside(_UNFINISHED):
            if files.kind_of(folder) == output.kind and job.wrote(folder) and not job.difference(folder):
                return folder
    # A restarted job repeats its overwrite=true, and must not lose its work to it.
    is_restarted = any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS)
    if not is_taken or (output.overwrite and job.is_finished(out) and not is_restarted):
        return None
    if (difference := job.difference(out)) and not output.overwrite:
        raise UserError(f"{out} {difference}; choose another out=, or add overwrite=true to replace it")
    return None if difference else out


def _new_folder(job: Job, output: Output) -> Location:
    is_taken = output.is_taken()
    with output.workspace() as workspace:
        (draft := workspace / "new").mkdir()
        job.start(draft)
        files.record_files(draft)
        for abandoned in output.found_aside(_UNFINISHED):
            files.remove(abandoned)
        if not is_taken and not job.appears_whole:
            output.publish(draft)
            return output.location
        folder = output.set_aside(draft, _UNFINISHED)
    if is_taken:
        logger.info(f"{output.location} stays as it is until the new {output.kind} is whole, in {folder.name}.")
    return folder
