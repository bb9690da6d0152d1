"""The step as a GPU runs it: in tensors of fixed shapes, compiled and captured where that works and pays."""

import dataclasses
import operator
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrib.console import logger
from distrib.data.rows import Rows
from distrib.data.stream import Chunk, Stream
from distrib.errors import UserError, first_line
from distrib.kernels import forms, randomness
from distrib.kernels.index import IndexTooLarge
from distrib.models.model import StepInputs
from distrib.training import capture, loader
from distrib.training.capture import Captured
from distrib.training.packing import Packing, map_tensors
from distrib.training.step import Step

# Compiling took up to 21 s on an H100 with a cold cache, and then saved two thirds of a captured step.
_SECONDS_THAT_REPAY_COMPILING = 30
_TIMED_STEPS = 10
# Each reader holds two epochs of such a log in pinned memory.
_MOST_ROWS_READ_WHOLE, _MOST_READERS, _MOST_PACKERS = 4_000_000, 4, 2


class TensorStep:
    """Every rank makes it together. It rehearses on rows with no weight, which change no table."""

    def __init__(self, step: Step, rows: Rows) -> None:
        self._step, self._model, self._world = step, step.model, step.tables.trainers
        self._captured: Captured | None = None
        self._inputs_for = self._model.inputs_for
        self._whole: Captured | None = None  # where the graph holds all of the step
        rows = dataclasses.replace(rows, weights=torch.zeros_like(rows.weights))
        self._packing: Packing = self._choose_packing(rows)
        self.idle = self._packing.pack(self._packing.template, 1, pinned=False)[0].to(self._world.device)
        step.tables.fix_shapes(self.inputs_for(self.idle).lookups)
        self._rehearse()

    def __call__(self, batch: Tensor | StepInputs) -> Tensor:
        return self._run(batch) if isinstance(batch, Tensor) else self._step(batch)

    def inputs_for(self, packed: Tensor) -> StepInputs:
        unpacked = self._packing.unpack(packed)
        return unpacked if isinstance(unpacked, StepInputs) else self._inputs_for(unpacked, True)

    def speed_up(self, compiles: bool | None, num_steps: int) -> None:
        """With `compiles` left open, it compiles on a GPU if that many steps will repay it."""
        on_gpu = capture.is_possible(self._world.device)
        if on_gpu and not compiles:
            self._capture()
        if compiles is None and on_gpu:
            compiles = self._seconds_a_step() * num_steps > _SECONDS_THAT_REPAY_COMPILING
        if compiles:
            self._release()
            self._compile()
            if on_gpu:
                self._capture()

    def compile_with(self, compile: Callable[[Callable], Callable]) -> None:
        """The draw, the loss and the update are compiled apart."""
        self._inputs_for, self._step.loss = compile(self._model.inputs_for), compile(self._model.loss)
        self._step.tables.compile_with(compile)

    def batches(
        self, stream: Stream, start: int, stop: int, workers: int
    ) -> Generator[Tensor | StepInputs, None, None]:
        device = self._world.device
        if isinstance(self._packing.template, StepInputs):
            ahead = loader.prefetch(
                stream.steps(start, stop), lambda rows: [self._draw_and_pack(rows)], workers, device
            )
        elif stream.num_rows <= _MOST_ROWS_READ_WHOLE:
            # One thread shuffles fewer rows a second than a GPU trains, so each takes an epoch.
            length = stream.steps_per_epoch
            spans = pairwise(chain([start], range(start // length * length + length, stop, length), [stop]))
            ahead = loader.prefetch(
                spans,
                lambda span: [self._pack([chunk]) for chunk in stream.chunks(*span)],
                min(workers, _MOST_READERS),
                device,
            )
        else:
            # Here each takes some of the groups.
            chunks = stream.chunks_in_parts(start, stop, min(workers, _MOST_READERS))
            ahead = loader.prefetch(chunks, lambda parts: [self._pack(parts)], min(workers, _MOST_PACKERS), device)
        with closing(ahead):
            steps: Iterator = loader.uploaded(chain.from_iterable(ahead), device)
            yield from steps if self._step.tables.is_capturable else map(self.inputs_for, steps)

    def watch(self) -> None:
        """NCCL's watchdog cannot see into a graph. It does time out a plain exchange that is queued behind one."""
        if self._captured and self._world.size > 1:
            self._world.sum_tensor(torch.zeros(1, device=self._world.device))

    def close(self) -> None:
        self._release()
        self.compile_with(lambda function: function)

    def _run(self, packed: Tensor) -> Tensor:
        return (self._whole or self._plain)(packed)

    def _plain(self, packed: Tensor) -> Tensor:
        return self._step(self.inputs_for(packed))

    def _rehearse(self) -> None:
        self._run(self.idle)

    def _choose_packing(self, rows: Rows) -> Packing:
        """The device is sent a step's rows, or else all that the host has drawn for them."""
        # Drawing also finds out which random numbers a step needs.
        on_device = map_tensors(lambda tensor: tensor.to(self._world.device), dataclasses.replace(rows, keys={}))
        try:
            self._model.inputs_for(on_device, True)
        except (IndexTooLarge, RuntimeError, TypeError) as error:  # or a user's draw reads something on the host
            logger.info(f"Drawing on the host, which is slower ({first_line(error)}).")
            return Packing(self._draw(rows))
        return Packing(dataclasses.replace(rows, keys={each: rows.key_for(each) for each in on_device.keys}, key=None))

    def _pack(self, parts: list[Chunk]) -> Tensor:
        template, chunk = self._packing.template, parts[0]

        def joined(name: str) -> Tensor | None:
            arrays = [getattr(part, name) for part in parts]
            return None if arrays[0] is None else torch.from_numpy(np.hstack(arrays) if arrays[1:] else arrays[0])

        rows = dataclasses.replace(
            template,
            **{name: joined(name) for name in ("users", "items", "times", "weights", "row_keys")},
            epoch=torch.tensor(chunk.epoch),
            keys={each: torch.tensor([randomness.key_of(key, each) for key in chunk.keys]) for each in template.keys},
        )
        return self._packing.pack(rows, len(chunk.keys), pinned=self._world.device.type == "cuda")

    def _draw(self, rows: Rows) -> StepInputs:
        with forms.chosen("auto"):
            return self._model.inputs_for(dataclasses.replace(rows, keys={}), True)

    def _draw_and_pack(self, rows: Rows) -> Tensor:
        inputs = self._draw(rows)
        if not self._packing.fits(inputs):
            raise UserError("the method's draw must give the same shapes at every step; see docs/adding-a-method.md")
        return self._packing.pack(inputs, 1, pinned=self._world.device.type == "cuda")

    def _compile(self) -> None:
        logger.info("Compiling the step, which takes up to a minute the first time.")
        # What was compiled for an earlier model counts toward the compiler's limit of versions for a function.
        torch.compiler.reset()
        # Kernels that are chosen by their timing could add in another order on each rank, and replicas would drift.
        options: Any = {"deterministic": True} if self._world.size > 1 else None
        self.compile_with(lambda function: torch.compile(function, dynamic=False, options=options))
        with warnings.catch_warnings():
            # It advises lower precision, which changes the model.
            warnings.filterwarnings("ignore", "TensorFloat32")
            if not self._succeeds("compiled", lambda: operator.call(*self._recordable())):
                self.compile_with(lambda function: function)

    def _capture(self) -> None:
        def record() -> None:
            self._release()
            self._captured = Captured(*self._recordable())

        if not self._succeeds("captured", record):
            self._release()
        elif self._step.tables.is_capturable:
            self._whole = self._captured
        else:
            self._step.captured = self._captured

    def _recordable(self) -> tuple[Any, ...]:
        """As much of the step as a graph can hold, and arguments for it."""
        step = self._step
        if step.tables.is_capturable:
            return self._plain, self.idle
        inputs = self.inputs_for(self.idle)
        rows = {
            name: torch.ones(len(ids), step.tables.specs[name].dim, device=ids.device)
            for name, ids in inputs.lookups.items()
        }
        return step.gradients, inputs, rows

    def _release(self) -> None:
        if self._captured:
            self._captured.close()
        self._captured = self._whole = self._step.captured = None

    def _succeeds(self, what: str, work: Callable[[], Any]) -> bool:
        """On every rank. Several first try it apart, as those that succeeded would wait for one that had failed."""
        for trying in [self._world.muted] * (self._world.size > 1) + [nullcontext]:
            failure = None
            try:
                with trying():
                    work()
            except Exception as error:  # a compiler, a driver or a user's method can fail in any way
                failure = first_line(_innermost(error)) + f", on rank {self._world.rank}" * (self._world.size > 1)
            if failure := next(filter(None, self._world.gather(failure)), None):
                logger.info(f"The step could not be {what} ({failure}), so it runs without, more slowly.")
                return False
        return True

    def _seconds_a_step(self) -> float:
        """On the slowest rank."""
        for count in (1, _TIMED_STEPS):
            start = time.perf_counter()
            losses = [self._run(self.idle) for _ in range(count)]
            self.watch()
            losses[-1].item()
        return float(self._world.max(np.array([time.perf_counter() - start]))[0]) / _TIMED_STEPS


def _innermost(error: BaseException) -> BaseException:
    """The compiler wraps what went wrong in errors of its own, whose first lines say only that it failed."""
    while inner := getattr(error, "inner_exception", None) or error.__cause__:
        error = inner
    return error
