"""One phase's checkpoints: written behind the step, published atomically, pruned, and found again."""

import re
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from distrib import files
from distrib.console import logger
from distrib.errors import UserError
from distrib.files import Location
from distrib.models.table import shapes_of
from distrib.parallel.tables import Tables
from distrib.runs import weights
from distrib.runs.share import Share
from distrib.runs.weights import Damaged, StoredFile, StoredWeights
from distrib.shortage import naming_shortages

# A rank copies a share up to this size and writes it behind the step. A larger one is written while the step waits.
MOST_COPIED_BYTES = 256 << 20
_NAME = re.compile(r"(\w+)-(\d{9,})")


class _Pending(NamedTuple):
    """First every rank writes its files, and then the first rank commits them."""

    work: Future
    draft: Location
    uncommitted: dict[str, Any] | None  # the progress, while the files are written


def _start(work: Callable[[], Any]) -> Future:
    thread = ThreadPoolExecutor(1, "checkpoint")
    future = thread.submit(work)
    thread.shutdown(wait=False)
    return future


def prune(folder: Location, keep: Collection[Location] = ()) -> None:
    """Removes every phase's checkpoints but those. Only the first rank does this."""
    kept = {each.name for each in keep}
    _remove([each for each in files.children(folder) if _NAME.fullmatch(each.name) and each.name not in kept])
    if isinstance(folder, Path):
        with suppress(OSError):
            folder.rmdir()


def _remove(checkpoints: list[Location]) -> None:
    for checkpoint in checkpoints:
        files.confirm_lease(checkpoint)
        if isinstance(checkpoint, Path):
            # Moved first, so that a kill cannot leave half a checkpoint under its name.
            checkpoint = checkpoint.rename(str(files.temporary_in(checkpoint.parent)))
        files.remove(checkpoint)


class Checkpoints:
    """All ranks call its functions together. A checkpoint's progress has its `step` and the `best_step` so far."""

    def __init__(self, folder: Location, phase: str, tables: Tables, keep: int) -> None:
        self._folder, self._phase, self._tables, self._keep = folder, phase, tables, keep
        self._world = tables.world
        self._pending: _Pending | None = None
        # Seconds, from a save's start to its publication, less any waiting before its commit. The same on all ranks.
        self.longest_save = 0.0

    def path(self, step: int) -> Location:
        return self._folder / f"{self._phase}-{step:09}"

    def last_whole(self, limit: int) -> StoredWeights | None:
        """The latest one up to step `limit` that is whole, and whose best is too. Later ones are removed."""
        steps, found = self._world.on_first(self._steps_after_clearing), None
        candidates = [step for step in reversed(steps) if step <= limit]
        for step in candidates:
            try:
                stored = StoredWeights(self.path(step), self._world)
                if stored.progress["best_step"] not in (None, step):
                    StoredWeights(self.path(stored.progress["best_step"]), self._world)
            except Damaged as error:
                logger.info(f"Checkpoint {self.path(step).name} cannot be used: {error}.")
            else:
                found, self.longest_save = stored, stored.manifest.get("save_seconds", 0.0)
                break
        if candidates and not found:
            logger.info(f"No whole checkpoint is left, so the {self._phase} starts again.")
        later = [self.path(step) for step in steps if not found or step > found.progress["step"]]
        self._world.on_first(lambda: _remove(later), patient=True)
        return found

    def save(self, progress: dict[str, Any], dense: Mapping[str, Tensor]) -> None:
        """Starts a save. It counts only after `publish`."""
        self.publish()
        started = time.monotonic()
        draft, suffix = self._on_all(lambda: self._new_draft(progress["step"]) if self._world.is_first else None)[0]
        share = Share(self._tables, dense)
        if behind := share.nbytes <= MOST_COPIED_BYTES:
            share.copy()
        writing = _start(lambda: (share.write(draft, suffix), time.monotonic() - started))
        self._pending = _Pending(writing, draft, progress)
        # The other ranks must not step on, and time out, while one is writing in place.
        self._world.on_all(lambda: bool(behind or wait([writing])), patient=True)

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    @property
    def is_writing(self) -> bool:
        """On this rank."""
        return self._pending is not None and not self._pending.work.done()

    def advance(self) -> None:
        """Waits for the save's files or its commit, and starts what follows behind the step."""
        pending, self._pending = self._pending, None
        if pending is None:
            return
        (work, draft, progress), is_first = pending, self._world.is_first
        results = self._on_all(work.result, draft if progress else None)
        if progress is None:
            self.longest_save = max(self.longest_save, results[0])
            return
        parts, seconds = [part for parts, _ in results for part in parts], max(seconds for _, seconds in results)
        commit = _start(lambda: self._commit(draft, parts, progress, seconds) if is_first else None)
        self._pending = _Pending(commit, draft, None)

    def publish(self) -> None:
        """Waits for the save in progress, if there is one, and makes it the latest checkpoint."""
        while self.is_pending:
            self.advance()

    def close(self) -> None:
        """Lets this rank's thread end, so that nothing is written once the job has left its folder."""
        wait([self._pending.work] if self._pending else [])

    def _on_all(self, work: Callable[[], Any], spoilt: Location | None = None) -> list[Any]:
        """`spoilt` is what to remove if the work fails."""
        try:
            return self._world.on_all(naming_shortages()(work))
        except (UserError, OSError) as error:
            if spoilt and self._world.is_first:
                with suppress(OSError, UserError):
                    _remove([spoilt])
            raise UserError(
                f"cannot write a checkpoint in {self._folder}: {error}; "
                "once that is mended, the same command resumes from the last whole checkpoint"
            ) from error

    def _new_draft(self, step: int) -> tuple[Location, str]:
        """A folder and a suffix for the ranks' files, which together make names that were never used.

        S3 cannot rename, so there the files go straight to their folder, which counts once it has its manifest.
        """
        files.confirm_lease(self._folder)
        if isinstance(self._folder, files.S3Path):
            return self.path(step), f"-{files.new_token()}"
        (draft := files.temporary_in(self._folder)).mkdir(parents=True)
        return draft, ""

    def _commit(self, draft: Location, parts: list[StoredFile], progress: dict[str, Any], seconds: float) -> float:
        started = time.monotonic()
        shapes = shapes_of(self._tables.specs.values())
        manifest = weights.CheckpointIndex(
            popshift="checkpoint",
            format=weights.FORMAT,
            tables=shapes,
            files=parts,
            progress=progress,
            save_seconds=seconds,
        )
        weights.write_manifest(draft, manifest)
        if isinstance(draft, Path):
            files.flush(draft)
            draft.rename(str(self.path(progress["step"])))
            files.flush(self._folder)
        seconds += time.monotonic() - started
        steps = self._steps()
        if len(steps) > self._keep:
            needed = {*steps[-self._keep :], *map(self._best_of, steps[-self._keep :])}
            _remove([self.path(step) for step in steps if step not in needed])
        return seconds

    def _best_of(self, step: int) -> int | None:
        try:
            return weights.read_manifest(self.path(step))["progress"]["best_step"]
        except Damaged:
            return None

    def _steps(self) -> list[int]:
        names = (_NAME.fullmatch(each.name) for each in files.children(self._folder))
        return sorted(int(name[2]) for name in names if name and name[1] == self._phase)

    def _steps_after_clearing(self) -> list[int]:
        """Removes what a killed save left."""
        _remove([each for each in files.children(self._folder) if files.is_temporary(each)])
        if isinstance(self._folder, files.S3Path):
            _remove([each for each in map(self.path, self._steps()) if not (each / "manifest.json").is_file()])
        return self._steps()
