"""Which form of a primitive runs: the tensor form that defines it, or on the CPU its numba form in cpu/."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

_kernels = ContextVar("kernels", default="auto")


@contextmanager
def chosen(kernels: str) -> Iterator[None]:
    """With "tensor", this thread runs on a CPU what a GPU runs. Loader threads keep numba, as they do beside a GPU."""
    token = _kernels.set(kernels)
    try:
        yield
    finally:
        _kernels.reset(token)


def use_numba(place: Tensor | torch.device) -> bool:
    on_cpu = place.is_cpu if isinstance(place, Tensor) else place.type == "cpu"
    return on_cpu and not torch.compiler.is_compiling() and _kernels.get() == "auto"


def array_of(tensor: Tensor) -> np.ndarray:
    """What a kernel takes: one memory layout, so that it is compiled once and vectorised."""
    return np.ascontiguousarray((tensor.detach() if tensor.requires_grad else tensor).numpy())


def with_gradients(value: np.ndarray, gradients: Sequence[np.ndarray], inputs: Sequence[Tensor]) -> Tensor:
    """A scalar that a kernel computed together with its gradient by each input."""
    return _Known.apply(value, gradients, *inputs)


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: np.ndarray, gradients: Sequence[np.ndarray], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.from_numpy(value)

    @staticmethod
    def backward(ctx: Any, by_value: Tensor) -> tuple[Tensor | None, ...]:
        factor, gradients, ctx.gradients = by_value.item(), ctx.gradients, None
        found = (
            torch.from_numpy(own if factor == 1 else own * factor) if is_needed else None
            for own, is_needed in zip(gradients, ctx.needs_input_grad[2:], strict=True)
        )
        return None, None, *found
