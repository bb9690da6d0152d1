"""A method's small dense parameters, replicated on every rank."""

import torch
from torch import Tensor

from distrib.models.method import Method
from distrib.parallel.tables import EPSILON
from distrib.parallel.world import World


class DenseParameters:
    """One all-reduce and Adagrad. PyTorch's DDP wrapper would break on a method that trains its parts in phases."""

    def __init__(self, method: Method, world: World) -> None:
        self._method, self._world = method, world
        self._parameters = list(method.parameters())
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._accumulators = torch.zeros(sum(self._sizes), device=world.device)

    @torch.no_grad()
    def apply_gradients(self) -> None:
        if not self._parameters:
            return
        own = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in self._parameters]
        gradients = self._world.sum_tensor(torch.cat([gradient.flatten() for gradient in own]))
        self._accumulators.addcmul_(gradients, gradients)
        steps = gradients / (self._accumulators.sqrt() + EPSILON)
        for parameter, step in zip(self._parameters, steps.split(self._sizes), strict=True):
            parameter.sub_(step.view_as(parameter), alpha=self._method.options.dense_rate)
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        """Views of the method's parameters and buffers, and of the optimizer's state."""
        return method_state(self._method) | {"dense:accumulators": self._accumulators}


def method_state(method: Method) -> dict[str, Tensor]:
    return {f"method:{name}": tensor for name, tensor in method.state_dict().items()}
