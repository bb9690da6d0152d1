"""One step: draw, look up, differentiate, update."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from distrib.models.model import Model, StepInputs
from distrib.parallel.dense import DenseParameters
from distrib.parallel.tables import Tables
from distrib.training.profiling import span


class Gradients(NamedTuple):
    loss: Tensor  # this rank's part
    tables: dict[str, Tensor]  # by the looked-up rows
    dense: list[Tensor]


class Step:
    """A faster form of the step puts compiled or captured functions in place of `loss` and `gradients`."""

    def __init__(self, model: Model, tables: Tables, dense: DenseParameters) -> None:
        self.model, self.tables, self.dense = model, tables, dense
        self.loss: Callable[..., Tensor] = model.loss
        self.captured: Callable[[StepInputs, Mapping[str, Tensor]], Gradients] | None = None

    def __call__(self, inputs: StepInputs) -> Tensor:
        with span("lookup"):
            looked_up = self.tables.lookup(inputs.lookups)
        with span("loss"):
            gradients = (self.captured or self.gradients)(inputs, looked_up)
        with span("apply_gradients"):
            self.tables.apply_gradients(gradients.tables)
            self.dense.apply_gradients(gradients.dense)
        return gradients.loss

    def gradients(self, inputs: StepInputs, looked_up: Mapping[str, Tensor]) -> Gradients:
        leaves = {
            name: rows.detach().requires_grad_(not self.tables.specs[name].frozen) for name, rows in looked_up.items()
        }
        trained = {name: rows for name, rows in leaves.items() if rows.requires_grad}
        loss = self.loss(inputs, leaves, self.tables.trainers.sum_tensor)
        sources = [*trained.values(), *self.dense.trained]
        found = torch.autograd.grad(loss, sources, allow_unused=True)
        whole = [torch.zeros_like(each) if own is None else own for each, own in zip(sources, found, strict=True)]
        return Gradients(loss.detach(), dict(zip(trained, whole, strict=False)), whole[len(trained) :])
