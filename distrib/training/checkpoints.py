"""One phase's checkpoints: written behind the step, published atomically, pruned, and found again."""

import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from distrib import files, resources
from distrib.console import logger
from distrib.errors import UserError
from distrib.parallel.tables import Tables
from distrib.runs import weights
from distrib.runs.weights import Damaged, StoredWeights

# A copy is made only if this many of them would fit.
_HEADROOM = 3


class _Pending(NamedTuple):
    """A save has two stages: every rank writes its part, and then the first commits them."""

    work: Future
    uncommitted: dict[str, Any] | None  # the progress, during the first stage


def _start(work: Callable[[], Any], behind: bool = True) -> Future:
    thread = ThreadPoolExecutor(1, "checkpoint")
    future = thread.submit(work)
    thread.shutdown(wait=not behind)
    return future


class Checkpoints:
    """All ranks call its functions together. A checkpoint's progress has its `step` and the `best_step` so far."""

    def __init__(self, folder: Path, phase: str, tables: Tables, keep: int) -> None:
        self._folder, self._phase, self._tables, self._keep = folder, phase, tables, keep
        self._world = tables.world
        self._staging = folder / ".partial"
        self._pending: _Pending | None = None

    def path(self, step: int) -> Path:
        return self._folder / f"{self._phase}-{step:09}"

    def last_whole(self, limit: int) -> StoredWeights | None:
        """The latest one up to step `limit` that is whole, and whose best is too. Later ones are removed."""
        steps, found = self._world.on_first(self._steps), None
        candidates = [step for step in reversed(steps) if step <= limit]
        for step in candidates:
            try:
                stored = StoredWeights(self.path(step), self._world)
                if stored.progress["best_step"] not in (None, step):
                    StoredWeights(self.path(stored.progress["best_step"]), self._world)
            except Damaged as error:
                logger.info(f"Checkpoint {self.path(step).name} cannot be used: {error}.")
            else:
                found = stored
                break
        if candidates and not found:
            logger.info(f"No whole checkpoint is left, so the {self._phase} starts again.")
        self._world.on_first(lambda: self._remove([s for s in steps if not found or s > found.progress["step"]]))
        return found

    def save(self, progress: dict[str, Any], dense: Mapping[str, Tensor]) -> None:
        """Starts a save. It counts only after `publish`."""
        self.publish()
        tables, world = self._tables, self._world
        self._on_all(lambda: self._clear_staging() if world.is_first else None)
        size = sum(spec.num_rows * (spec.dim + 1) * 4 for spec in tables.specs.values()) // world.size
        behind = world.device.type != "cpu" or _HEADROOM * size < resources.free_host_bytes(world.local_size)
        tensors = weights.snapshot(tables, dense, copy=behind)
        self._pending = _Pending(_start(lambda: weights.write_part(self._staging, tables, tensors), behind), progress)

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    @property
    def is_writing(self) -> bool:
        """On this rank."""
        return self._pending is not None and not self._pending.work.done()

    def advance(self) -> None:
        """Waits for the save's current stage, and starts its next one behind the step."""
        pending, self._pending = self._pending, None
        if pending is not None:
            parts, progress = self._on_all(pending.work.result), pending.uncommitted
            if progress is not None:
                commit = _start(lambda: self._commit(parts, progress) if self._world.is_first else None)
                self._pending = _Pending(commit, None)

    def publish(self) -> None:
        """Waits for the save in progress, if there is one, and makes it the latest checkpoint."""
        while self.is_pending:
            self.advance()

    def _on_all(self, work: Any) -> list[Any]:
        try:
            return self._world.on_all(work)
        except (UserError, OSError) as error:
            self._world.on_first(lambda: shutil.rmtree(self._staging, ignore_errors=True))
            raise UserError(
                f"cannot write a checkpoint in {self._folder}: {error}; "
                "once that is mended, the same command resumes from the last whole checkpoint"
            ) from error

    def _clear_staging(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir(parents=True)

    def _commit(self, parts: list[dict[str, Any]], progress: dict[str, Any]) -> None:
        weights.write_manifest(self._staging, self._tables, parts, progress)
        files.flush(self._staging)
        self._staging.rename(self.path(progress["step"]))
        files.flush(self._folder)
        steps = self._steps()
        needed = {*steps[-self._keep :], *map(self._best_of, steps[-self._keep :])}
        self._remove([step for step in steps if step not in needed])

    def _best_of(self, step: int) -> int | None:
        try:
            return weights.read_manifest(self.path(step))["progress"]["best_step"]
        except Damaged:
            return None

    def _steps(self) -> list[int]:
        numbers = (path.name.removeprefix(f"{self._phase}-") for path in self._folder.glob(f"{self._phase}-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def _remove(self, steps: list[int]) -> None:
        for step in steps:
            # Moved first, so that a kill cannot leave half a checkpoint under its name.
            shutil.rmtree(self._staging, ignore_errors=True)
            shutil.rmtree(self.path(step).rename(self._staging))
