"""A method's small dense parameters, replicated on every rank."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distrib.kernels.adagrad import EPSILON
from distrib.models.method import Method
from distrib.parallel.world import World


class DenseParameters:
    """One all-reduce and Adagrad. PyTorch's DDP wrapper would break on a method that trains its parts in phases."""

    def __init__(self, method: Method, world: World) -> None:
        self._method, self._world = method, world
        self.trained = [parameter for parameter in method.parameters() if parameter.requires_grad]
        self._sizes = [parameter.numel() for parameter in self.trained]
        self._accumulators = torch.zeros(sum(self._sizes), device=world.device)

    @torch.no_grad()
    def apply_gradients(self, own: Sequence[Tensor]) -> None:
        if not self.trained:
            return
        gradients = self._world.sum_tensor(torch.cat([gradient.flatten() for gradient in own]))
        self._accumulators.addcmul_(gradients, gradients)
        steps = gradients / (self._accumulators.sqrt() + EPSILON)
        for parameter, step in zip(self.trained, steps.split(self._sizes), strict=True):
            parameter.sub_(step.view_as(parameter), alpha=self._method.options.dense_rate)

    def state(self) -> dict[str, Tensor]:
        """Views of the method's parameters and buffers, and of the optimizer's state."""
        return method_state(self._method) | {"dense:accumulators": self._accumulators}


def method_state(method: Method) -> dict[str, Tensor]:
    return {f"method:{name}": tensor for name, tensor in method.state_dict().items()}
