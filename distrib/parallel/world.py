"""The ranks of a job, and what they say to each other."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distrib.errors import UserError

Result = TypeVar("Result")

DEFAULT_TIMEOUT_SECONDS = 600
# Waiting for one rank's long job, such as preparing a dataset, is no sign of a stuck rank.
_PATIENT = timedelta(days=1)


class World:
    """What is on the host travels on gloo, so that it never waits for the device."""

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, local_size: int = 1) -> None:
        self.device = device
        self.rank, self.size, self.local_size = rank, size, local_size
        self._host: Any = None
        self._patient: Any = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, values: np.ndarray) -> np.ndarray:
        """This rank's contiguous part of something that all ranks hold."""
        return values if self.size == 1 else np.array_split(values, self.size)[self.rank]

    def sum(self, values: np.ndarray) -> np.ndarray:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: np.ndarray) -> np.ndarray:
        return self._reduce(values, dist.ReduceOp.MAX)

    def sum_tensor(self, tensor: Tensor) -> Tensor:
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        if self.size > 1:
            dist.all_reduce(total)
        return total

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value, on every rank."""
        return self._gather(value, self._host)

    def gather_padded(self, tensor: Tensor, longest: int) -> Tensor:
        """[ranks, longest] from each rank's flat tensor."""
        padded = torch.nn.functional.pad(tensor, (0, longest - len(tensor)))
        gathered = padded.new_empty((self.size, longest))
        dist.all_gather(list(gathered), padded, group=self._host if tensor.is_cpu else None)
        return gathered

    def exchange(self, tensor: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
        """Sends consecutive runs of rows to each rank in turn, and joins the runs that arrive."""
        if self.size == 1:
            return tensor
        received = tensor.new_empty((sum(receive_counts), *tensor.shape[1:]))
        group = self._host if tensor.is_cpu else None
        dist.all_to_all_single(received, tensor.contiguous(), list(receive_counts), list(send_counts), group=group)
        return received

    def on_all(self, work: Callable[[], Result], *, patient: bool = False) -> list[Result]:
        """Every rank's result. If the work fails on any rank, all of them raise its error."""
        result, failure = None, None
        try:
            result = work()
        except (UserError, OSError) as error:
            if self.size == 1:
                raise
            failure = str(error)
        outcomes = self._gather((result, failure), self._patient if patient else self._host)
        for _, message in outcomes:
            if message is not None:
                raise UserError(message)
        return [result for result, _ in outcomes]

    def on_first(self, work: Callable[[], Result], *, patient: bool = False) -> Result:
        """The first rank does the work; all get its result or its error."""
        return self.on_all(lambda: work() if self.is_first else None, patient=patient)[0]  # type: ignore[return-value]

    def _gather(self, value: Any, group: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=group)
        return values

    def _reduce(self, values: np.ndarray, operation: Any) -> np.ndarray:
        if self.size == 1:
            return values
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, operation, group=self._host)
        return tensor.numpy()


def choose_device(wanted: str) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    local_size, found = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if local_size > found:
        raise UserError(f"{local_size} rank(s) on this node need as many GPUs, and it has {found}; or add device=cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


@contextmanager
def join(device: str = "auto", timeout: float = DEFAULT_TIMEOUT_SECONDS, need_group: bool = False) -> Iterator[World]:
    """Joins the ranks that torchrun started, or is the only one. TorchRec needs a process group even then."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    world = World(choose_device(device), int(os.environ.get("RANK", 0)), size, local_size)
    if size == 1 and not need_group:
        yield world
        return
    limit = timedelta(seconds=timeout)
    backend = "nccl" if world.device.type == "cuda" else "gloo"
    # A program that calls us may have made its own group, and then keeps it.
    borrowed = dist.is_initialized()
    if not borrowed and size == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=limit)
    elif not borrowed:
        dist.init_process_group(backend, timeout=limit)
    if size > 1:
        world._host = dist.new_group(backend="gloo", timeout=limit)
        world._patient = dist.new_group(backend="gloo", timeout=_PATIENT)
    try:
        yield world
        # A rank that leaves while another still reads from it aborts that one.
        world.gather(None)
    finally:
        for group in filter(None, [world._host, world._patient]) if borrowed else [None]:
            dist.destroy_process_group(group)
