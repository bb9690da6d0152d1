"""One phase of training: the fit, or a later stage of the walk. Wherever it is interrupted, it resumes."""

import dataclasses
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from distrib.console import logger
from distrib.data.stream import Stream
from distrib.errors import Diverged
from distrib.evaluation.selection import Validated
from distrib.files import Location
from distrib.kernels import threads
from distrib.runs.options import TrainOptions
from distrib.training import preemption, profiling
from distrib.training.checkpoints import Checkpoints
from distrib.training.learner import Learner
from distrib.training.tracking import Tracker

# Steps between the ranks' agreements on stopping and saving.
_POLL_STEPS = 10


@dataclass
class Progress:
    """The loop's whole state. The stream's position follows from the step."""

    step: int = 0
    seconds: float = 0.0
    epoch_loss: float = 0.0
    best_step: int | None = None
    best_score: float = 0.0
    best_dial: float = 0.0
    stale_epochs: int = 0
    curve: list[dict[str, Any]] = field(default_factory=list)


class Outcome(NamedTuple):
    checkpoint: Location  # of the chosen step
    step: int
    validated: Validated | None
    progress: Progress


@dataclass
class Phase:
    name: str
    folder: Location  # the run's
    options: TrainOptions
    learner: Learner
    stream: Stream
    limit: int  # steps
    # Scores the current weights, given the latest dial. Without it the last step is the chosen one.
    judge: Callable[[float], Validated] | None = None
    # Changes the freshly initialised weights before the first step.
    warm_start: Callable[[Learner], None] | None = None
    # Sees each epoch's point of the curve on every rank; it may raise to abandon the run.
    on_epoch: Callable[[dict[str, Any]], None] | None = None


class Loop:
    def __init__(self, phase: Phase) -> None:
        self._phase, self._options, self._learner = phase, phase.options, phase.learner
        self._world = phase.learner.world
        keep = phase.options.checkpoint.keep
        self._checkpoints = Checkpoints(phase.folder / "checkpoints", phase.name, phase.learner.tables, keep)
        self._progress = Progress()
        self._saved_step: int | None = None
        self._unread_loss = torch.zeros((), dtype=torch.float64, device=self._world.device)
        self._read_step = 0
        self._longest_pause = 0.0

    def run(self) -> Outcome:
        with preemption.listening() as stop, closing(self._checkpoints):
            self._resume()
            if not self._is_done:
                self._train(stop)
            self._save()
            self._checkpoints.publish()
            outcome = self._choose()
            self._stop_if_asked(int(self._world.max(np.array([stop.signal_number]))[0]))
        return outcome

    @property
    def _is_done(self) -> bool:
        progress, patience = self._progress, self._options.train.patience
        return progress.step >= self._phase.limit or 0 < patience <= progress.stale_epochs

    def _resume(self) -> None:
        stored = self._checkpoints.last_whole(self._phase.limit)
        if stored is None:
            self._learner.tables.initialise(self._options.seed)
            if self._phase.warm_start:
                self._phase.warm_start(self._learner)
            with self._learner.model.history.divided(self._world.node):
                self._learner.model.method.fill(self._learner.tables)
            return
        stored.load_tables(self._learner.tables)
        stored.load_dense(self._learner.dense.state())
        self._progress = Progress(**stored.progress)
        self._saved_step = self._read_step = self._progress.step
        logger.info(f"Resuming the {self._phase.name} from step {self._progress.step:,}.")

    def _train(self, stop: preemption.StopRequest) -> None:
        phase, progress, options = self._phase, self._progress, self._options
        all_threads = torch.get_num_threads()
        every_steps = options.checkpoint.every_steps
        self._tracker = Tracker(phase.folder / "tensorboard", phase.name, progress.step, phase.limit)
        with (
            closing(self._tracker),
            self._learner.batches(
                phase.stream,
                progress.step,
                phase.limit,
                workers=options.train.workers,
                compiles=options.train.compile,
                may_stop_early=bool(phase.judge and options.train.patience),
            ) as batches,
            profiling.traced(
                phase.folder / "profile" if options.train.profile else None, phase.name, self._world
            ) as tick,
        ):
            self._clock = self._saved_at = time.monotonic()
            while not self._is_done:
                with profiling.span("load"):
                    batch = next(batches)
                self._unread_loss += self._learner.step(batch)
                progress.step += 1
                self._tracker.advance()
                tick()
                if progress.step % options.train.log_every == 0:
                    self._read_loss()
                if progress.step % phase.stream.steps_per_epoch == 0:
                    with self._off_the_clock(), threads.torch_threads(all_threads):
                        self._end_epoch()
                if progress.best_step == progress.step or (every_steps and progress.step % every_steps == 0):
                    with self._off_the_clock():
                        self._save()
                if progress.step % _POLL_STEPS == 0:
                    self._poll(stop)
            self._stop_clock()

    def _stop_clock(self) -> None:
        self._read_loss()
        self._progress.seconds += time.monotonic() - self._clock

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        self._stop_clock()
        paused = time.monotonic()
        yield
        self._clock = time.monotonic()
        self._longest_pause = max(self._longest_pause, self._clock - paused)

    def _poll(self, stop: preemption.StopRequest) -> None:
        self._learner.watch()
        overdue = time.monotonic() - self._saved_at > self._options.checkpoint.every_seconds
        flags = np.array([stop.signal_number, overdue, self._checkpoints.is_writing])
        signal_number, overdue, writing = self._world.max(flags)
        if signal_number or overdue or (self._checkpoints.is_pending and not writing):
            with self._off_the_clock():
                self._checkpoints.advance()
                if signal_number or overdue:
                    self._save()
                self._stop_if_asked(int(signal_number))
        stop.allow_for(self._checkpoints.longest_save, self._longest_pause)

    def _stop_if_asked(self, signal_number: int) -> None:
        if signal_number:
            self._checkpoints.publish()
            logger.info(
                f"{signal.Signals(signal_number).name}: saved step {self._progress.step:,} of the {self._phase.name} "
                "and stopped. The same command resumes."
            )
            raise preemption.Preempted(signal_number)

    def _read_loss(self) -> None:
        """The only wait for the device. It comes before every save, so that a diverged step is never kept."""
        progress, stream = self._progress, self._phase.stream
        if progress.step == self._read_step:
            return
        self._learner.watch()
        loss = float(self._world.sum(np.array([self._unread_loss.item()]))[0]) * stream.layout.batch_size
        if not math.isfinite(loss):
            raise Diverged(f"the loss stopped being finite by step {progress.step:,}; lower method.rate")
        progress.epoch_loss += loss
        self._tracker.record(
            progress.step, loss=loss / (stream.rows_before(progress.step) - stream.rows_before(self._read_step))
        )
        self._unread_loss.zero_()
        self._read_step = progress.step

    def _end_epoch(self) -> None:
        phase, progress = self._phase, self._progress
        epoch = progress.step // phase.stream.steps_per_epoch
        loss, progress.epoch_loss = progress.epoch_loss / phase.stream.num_rows, 0.0
        point = {"epoch": epoch, "step": progress.step, "seconds": progress.seconds, "loss": loss}
        if validated := self._validate():
            point |= {"valid": validated.score, "dial": validated.dial}
            self._tracker.record(progress.step, valid=validated.score)
            if progress.best_step is None or validated.score > progress.best_score:
                progress.best_step, progress.best_score, progress.best_dial = progress.step, *validated
                progress.stale_epochs = 0
            else:
                progress.stale_epochs += 1
        progress.curve.append(point)
        if phase.on_epoch:
            phase.on_epoch(point)

    def _validate(self) -> Validated | None:
        phase, progress = self._phase, self._progress
        if not phase.judge or progress.step <= self._learner.model.method.warm_up_epochs * phase.stream.steps_per_epoch:
            return None
        self._learner.share_weights()
        latest = progress.curve[-1] if progress.curve else {}
        return phase.judge(latest.get("dial", self._options.select.dial_for(self._learner.model.method)))

    def _save(self) -> None:
        if self._saved_step != self._progress.step:
            self._checkpoints.save(dataclasses.asdict(self._progress), self._learner.dense.state())
            self._saved_step, self._saved_at = self._progress.step, time.monotonic()

    def _choose(self) -> Outcome:
        """A stop in mid-epoch competes with the best epoch but leaves no trace, so that a longer run can go on."""
        progress, step = self._progress, self._progress.step
        if step % self._phase.stream.steps_per_epoch:
            validated = self._validate()
        else:
            last = progress.curve[-1] if progress.curve else {}
            validated = Validated(last["valid"], last["dial"]) if "valid" in last else None
        if (
            self._options.train.patience
            and progress.best_step
            and (not validated or validated.score <= progress.best_score)
        ):
            step, validated = progress.best_step, Validated(progress.best_score, progress.best_dial)
        return Outcome(self._checkpoints.path(step), step, validated, progress)
