"""A model with its weights placed on the ranks, and the steps that train it."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch
from torch import Tensor

from distrib.data.rows import Rows
from distrib.data.stream import Stream
from distrib.kernels import forms, threads
from distrib.kernels.forms import use_numba
from distrib.models.model import Model, StepInputs
from distrib.parallel.allocator import keep_freed_memory, return_freed_memory
from distrib.parallel.dense import DenseParameters
from distrib.parallel.placement import place
from distrib.parallel.world import World
from distrib.training import loader
from distrib.training.packing import map_tensors
from distrib.training.step import Step
from distrib.training.tensor_step import TensorStep

_ROWS_DRAWN_AT_ONCE = 16384


class Learner:
    def __init__(self, model: Model, placement: str, world: World) -> None:
        self.model, self.world = model, world
        keep_freed_memory()
        model.method.to(world.device)
        self.tables = place(model.specs, placement, world)
        self.dense = DenseParameters(model.method, self.tables.trainers)
        self._is_idle = self.tables.trainers.size < world.size and not world.is_first
        self._tensor_step: TensorStep | None = None
        self.plain_step = Step(model, self.tables, self.dense)

    def inputs_for(self, rows: Rows) -> StepInputs:
        """One step by itself. `batches` is faster for many."""
        if use_numba(self.world.device):
            return self.model.inputs_for(rows)
        return self.model.inputs_for(map_tensors(lambda tensor: tensor.to(self.world.device), rows), fixed=True)

    def step(self, batch: StepInputs | Tensor) -> Tensor:
        """Returns this rank's part of the loss, without waiting for the device. The next step may overwrite it."""
        if self._is_idle:
            return torch.zeros((), device=self.world.device)
        return self._tensor_step(batch) if self._tensor_step else self.plain_step(batch)  # type: ignore[arg-type]

    def watch(self) -> None:
        """Before the host waits for the device, so that a stuck exchange times out. All ranks call it together."""
        if self._tensor_step:
            self._tensor_step.watch()

    def share_weights(self) -> None:
        """Before ranks rank with the live weights. All of them call it together."""
        if self.tables.trainers.size < self.world.size:
            for tensor in [*(shard.weights for shard in self.tables.shards.values()), *self.dense.state().values()]:
                self.world.broadcast(tensor)

    def warm_up(self, idle: Rows) -> None:
        """A step with no weight changes no table, but compiles kernels and builds indexes before the clock runs."""
        with self._rehearsing():
            self.step(self.inputs_for(idle))

    @contextmanager
    def batches(
        self,
        stream: Stream,
        start: int,
        stop: int,
        *,
        workers: int | None = None,
        compiles: bool | None = None,
        may_stop_early: bool = False,
    ) -> Iterator[Iterator[StepInputs | Tensor]]:
        """What `step` takes for steps [start, stop). All ranks enter it together, and it is warmed up by then."""
        if self.tables.trainers.size < self.world.size:
            # What a draw builds on first use may be asked for again when ranking, and then all ranks must have it.
            with self.model.history.divided(self.world.node), forms.chosen("auto"):
                self.model.method.draw(stream.idle(start))
        if self._is_idle:
            yield itertools.repeat(torch.empty(0))
            return
        num_rows, trainers = len(stream.groups) * stream.layout.group_size, self.tables.trainers
        with ExitStack() as held:
            held.callback(return_freed_memory)
            if trainers.size < self.world.size:
                held.enter_context(self.world.borrowing_cores())
            num_threads, workers = loader.share_cores(trainers, num_rows, workers, self.model)
            held.enter_context(threads.torch_threads(num_threads))
            source: Iterator
            if use_numba(self.world.device):
                self.warm_up(stream.idle(start))
                source = loader.prefetch(stream.steps(start, stop), self.inputs_for, workers, self.world.device)
                if not workers and not self.model.backbone.propagates:
                    source = loader.in_runs(source, max(1, _ROWS_DRAWN_AT_ONCE // num_rows))
            else:
                with self._rehearsing():
                    self._tensor_step = TensorStep(self.plain_step, next(stream.steps(start, start + 1)))
                    held.callback(setattr, self, "_tensor_step", None)
                    held.enter_context(closing(self._tensor_step))
                    # Early stopping usually ends a fit within a quarter of its limit.
                    self._tensor_step.speed_up(compiles, (stop - start) // (4 if may_stop_early else 1))
                source = self._tensor_step.batches(stream, start, stop, workers)
            held.enter_context(closing(source))  # type: ignore[type-var]
            yield self._announced(source) if self.tables.looks_ahead else source

    def _announced(self, source: Iterator) -> Iterator[StepInputs]:
        """Tells the tables of a step's ids just before the step ahead of it."""
        current = next(source)
        for following in source:
            self.tables.look_ahead(following.lookups)
            yield current
            current = following
        yield current

    @contextmanager
    def _rehearsing(self) -> Iterator[None]:
        """The dense state is kept, and what the first draw builds from the history is built by all ranks together."""
        before = {name: tensor.clone() for name, tensor in self.dense.state().items()}
        with self.model.history.divided(self.tables.trainers.node):
            yield
        with torch.no_grad():
            for name, tensor in self.dense.state().items():
                tensor.copy_(before[name])
