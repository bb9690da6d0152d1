"""A model with its weights placed on the ranks, and the one step that trains it."""

import torch
from torch import Tensor
from torch.profiler import record_function

from distrib.data.stream import Rows
from distrib.models.model import Model, Staged
from distrib.parallel.allocator import keep_freed_memory
from distrib.parallel.dense import DenseParameters
from distrib.parallel.placement import place
from distrib.parallel.world import World


class Learner:
    def __init__(self, model: Model, placement: str, world: World) -> None:
        self.model, self.world = model, world
        keep_freed_memory()
        model.method.to(world.device)
        self.tables = place(model.specs, placement, world)
        self.dense = DenseParameters(model.method, world)

    def stage(self, rows: Rows) -> Staged:
        return self.model.stage(rows, pin=self.world.device.type == "cuda")

    def step(self, staged: Staged) -> Tensor:
        """Returns this rank's part of the loss, without waiting for the device."""
        with record_function("lookup"):
            looked_up = self.tables.lookup(staged.lookups)
        with record_function("loss"):
            loss = self.model.loss(staged, looked_up, self.world.sum_tensor)
        with record_function("apply_gradients"):
            self.tables.apply_gradients(loss)
            self.dense.apply_gradients()
        return loss.detach()

    def warm_up(self, idle: Rows) -> None:
        """A step with no weight changes no table, but compiles kernels and builds indexes before the clock runs."""
        before = {name: tensor.clone() for name, tensor in self.dense.state().items()}
        self.step(self.stage(idle))
        with torch.no_grad():
            for name, tensor in self.dense.state().items():
                tensor.copy_(before[name])
