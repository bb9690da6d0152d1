"""A function's kernels as one CUDA graph, which the host launches with one call."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import cuda

from distrib.training.packing import map_tensors, tensors_of


def is_possible(device: torch.device) -> bool:
    return device.type == "cuda"


class Captured:
    """Takes arguments shaped like the examples. Its results are overwritten by the next call."""

    def __init__(self, function: Callable[..., Any], *examples: Any) -> None:
        """The function has already run, so nothing in it is left to upload or compile. It runs twice more."""
        arguments = map_tensors(torch.clone, examples)
        self._inputs, self._graph, side = tensors_of(arguments), cuda.CUDAGraph(), cuda.Stream()
        side.wait_stream(cuda.current_stream())
        try:
            with cuda.stream(side):
                function(*arguments)
                # A failed capture leaves the allocator in doubt, so its usual cause is looked for first.
                with _forbidding_waits():
                    function(*arguments)
                # NCCL's watchdog and a checkpoint's writer may call CUDA meanwhile.
                with cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                    self._results = function(*arguments)
        finally:
            cuda.current_stream().wait_stream(side)

    def __call__(self, *arguments: Any) -> Any:
        for own, given in zip(self._inputs, tensors_of(arguments), strict=True):
            own.copy_(given)
        self._graph.replay()
        return self._results

    def close(self) -> None:
        """NCCL cannot shut down while a graph holds its kernels."""
        self._graph.reset()


@contextmanager
def _forbidding_waits() -> Iterator[None]:
    before = cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        cuda.set_sync_debug_mode(before)
