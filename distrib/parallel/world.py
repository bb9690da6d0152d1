"""The ranks of a job, and what they say to each other."""

import atexit
import faulthandler
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar, cast

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch import Tensor

from distrib.data.sharing import Sharing
from distrib.errors import Damaged, UserError
from distrib.kernels import forms
from distrib.kernels.threads import torch_threads
from distrib.parallel.allocator import naming_out_of_memory
from distrib.parallel.node import MOST_BYTES, Node
from distrib.parallel.rendezvous import fresh_store
from distrib.resources import cores_per_rank, local_ranks

Result = TypeVar("Result")

DEFAULT_TIMEOUT_SECONDS = 600
_HEARTBEAT_SECONDS = 0.5
_ABORT_SECONDS = 15


class LostContact(SystemExit):
    """Another rank died or is stuck. Only new processes can go on, so this one exits with the message."""


class World(Sharing):
    """What is on the host travels on gloo, so that it never waits for the device."""

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, local_size: int = 1) -> None:
        self.device = device
        self.rank, self.size, self.local_size = rank, size, local_size
        self.node = Node()
        self._host: Any = None
        self._heartbeats: Any = None
        self._owns_group = self._is_muted = False

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def alone(self) -> "World":
        """This rank, as a job of its own."""
        return World(self.device)

    def make_group(self, timeout: timedelta = timedelta(seconds=DEFAULT_TIMEOUT_SECONDS)) -> None:
        """TorchRec needs one even on a single rank. A program that calls us may have made its own, and keeps it."""
        if not dist.is_initialized():
            store = dist.HashStore() if self.size == 1 else fresh_store(timeout)
            backend = "nccl" if self.device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
            self._owns_group = True

    def share(self, values: np.ndarray) -> np.ndarray:
        """This rank's contiguous part of something that all ranks hold."""
        return values if self.size == 1 else np.array_split(values, self.size)[self.rank]

    def sum(self, values: np.ndarray) -> np.ndarray:
        return self._reduce(values, np.add, dist.ReduceOp.SUM)

    def max(self, values: np.ndarray) -> np.ndarray:
        return self._reduce(values, np.maximum, dist.ReduceOp.MAX)

    @property
    def shares_memory(self) -> bool:
        """Whether all the ranks, and there are several, run the CPU's kernels on one machine."""
        return 1 < self.size == self.node.size and forms.use_numba(self.device)

    def sum_tensor(self, tensor: Tensor) -> Tensor:
        if self.shares_memory and tensor.nbytes <= MOST_BYTES:
            return torch.from_numpy(self.node.reduce(tensor.detach().numpy(), np.add))
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        if self.size > 1 and not self._is_muted:
            dist.all_reduce(total)
        return total

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value, on every rank."""
        if self.size == self.node.size:
            return self.node.gather(value)
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._host)
        return values

    def broadcast(self, tensor: Tensor) -> None:
        """The first rank's values, in place."""
        dist.all_reduce(tensor.detach() if self.is_first else tensor.detach().zero_())

    def gather_on_first(self, value: Result) -> list[Result]:
        """Every rank's value on the first, and none on the others."""
        values = [value] * self.size if self.is_first else None
        if self.size > 1:
            dist.gather_object(value, values, 0, self._host)
        return values or []

    def gather_padded(self, tensor: Tensor, longest: int) -> Tensor:
        """[ranks, longest] from each rank's flat tensor."""
        padded = torch.nn.functional.pad(tensor, (0, longest - len(tensor)))
        if self._is_muted:
            return padded.new_zeros((self.size, longest))
        gathered = padded.new_empty((self.size, longest))
        dist.all_gather(list(gathered), padded, group=self._host if tensor.is_cpu else None)
        return gathered

    @contextmanager
    def muted(self) -> Iterator[None]:
        """A step's tensors keep their shapes and stay on this rank, so that it can try what may fail on it alone."""
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False

    def exchange(self, tensor: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
        """Sends consecutive runs of rows to each rank in turn, and joins the runs that arrive."""
        if self.size == 1:
            return tensor
        received = tensor.new_empty((sum(receive_counts), *tensor.shape[1:]))
        group = self._host if tensor.is_cpu else None
        dist.all_to_all_single(received, tensor.contiguous(), list(receive_counts), list(send_counts), group=group)
        return received

    def joined(self, own: np.ndarray) -> np.ndarray:
        """Every rank's rows in turn, which must not be written to. A node holds one copy."""
        if self.size == self.node.size:
            return self.node.joined(own)
        counts, row_bytes = self.gather(len(own)), own.itemsize * math.prod(own.shape[1:])
        sent, ranks = torch.from_numpy(np.frombuffer(bytearray(own), np.uint8)), range(self.size)

        def parts() -> Iterator[tuple[int, np.ndarray]]:
            # Each rank brings those of the ranks that have its place on the other nodes.
            for shift in range(0, self.size, self.node.size):
                target, source = (self.rank + shift) % self.size, (self.rank - shift) % self.size
                sizes = (
                    [len(sent) * (rank == target) for rank in ranks],
                    [counts[source] * row_bytes * (rank == source) for rank in ranks],
                )
                yield sum(counts[:source]), np.frombuffer(self.exchange(sent, *sizes).numpy(), own.dtype)

        return self.node.assembled((sum(counts), *own.shape[1:]), own.dtype, parts())

    def on_all(self, work: Callable[[], Result], *, patient: bool = False) -> list[Result]:
        """Every rank's result, which is sent to all. If the work fails on any rank, all of them raise its error.

        `patient` work, such as preparing a dataset, may outlast the timeout for as long as every rank is alive.
        """
        if self.size == 1:
            return [work()]
        result, failure = None, None
        with self._beating() if patient else nullcontext():
            try:
                result = work()
            except (UserError, OSError) as error:
                failure = (Damaged if isinstance(error, Damaged) else UserError)(str(error))
        results, failures = zip(*self.gather((result, failure)), strict=True)
        if any(failures):
            raise next(filter(None, failures))
        return list(results)

    def on_first(self, work: Callable[[], Result], *, patient: bool = False) -> Result:
        """The first rank does the work; all get its result or its error. `patient` work has their cores too."""
        with self.borrowing_cores() if patient and self.is_first else nullcontext():
            return cast(Result, self.on_all(lambda: work() if self.is_first else None, patient=patient)[0])

    def borrowing_cores(self) -> AbstractContextManager[None]:
        """Those of the node's other ranks, while they wait."""
        count = min(pa.cpu_count() * self.local_size, cores_per_rank(1))
        return _using_cores(count) if self.local_size > 1 else nullcontext()

    @contextmanager
    def _beating(self) -> Iterator[None]:
        """Ends when the block has ended on every rank. Until then a thread on each keeps answering the others."""
        ended, abandoned = threading.Event(), threading.Event()

        def beat() -> None:
            busy = torch.ones(1)
            while busy.item():
                busy.fill_(not ended.wait(_HEARTBEAT_SECONDS))
                if abandoned.is_set():
                    return
                dist.all_reduce(busy, group=self._heartbeats)

        with ThreadPoolExecutor(1, "heartbeat") as thread:
            beats = thread.submit(beat)
            try:
                yield
                ended.set()
                beats.result()
            finally:
                abandoned.set()
                ended.set()

    def _reduce(self, values: np.ndarray, function: np.ufunc, operation: Any) -> np.ndarray:
        if self.size == 1:
            return values
        if self.size == self.node.size and values.nbytes <= MOST_BYTES:
            return self.node.reduce(values, function)
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, operation, group=self._host)
        return tensor.numpy()


def choose_device(wanted: str) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    local_size, found = local_ranks(), torch.cuda.device_count()
    if local_size > found:
        raise UserError(f"{local_size} rank(s) on this node need as many GPUs, and it has {found}; or add device=cpu")
    # Without a launcher, the program that calls us keeps its own choice of GPU.
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


@contextmanager
def join(device: str = "auto", timeout: float = DEFAULT_TIMEOUT_SECONDS, kernels: str = "auto") -> Iterator[World]:
    """Joins the ranks that torchrun started, or is the only one."""
    with forms.chosen(kernels), naming_out_of_memory(), _joined(device, timeout) as world:
        yield world


@contextmanager
def _joined(device: str, timeout: float) -> Iterator[World]:
    size = int(os.environ.get("WORLD_SIZE", 1))
    local_size = local_ranks()
    world = World(choose_device(device), int(os.environ.get("RANK", 0)), size, local_size)
    if size == 1:
        try:
            yield world
        finally:
            _leave(world)
        return
    limit = timedelta(seconds=timeout)
    # torchrun sets this variable to 1 for a node's several ranks, where nobody has chosen a number.
    is_unchosen = local_size > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1"
    cores = cores_per_rank(local_size) if is_unchosen else torch.get_num_threads()
    with _naming_lost_contact(world.rank), _using_cores(cores):
        world.make_group(limit)
        world._host = dist.new_group(backend="gloo", timeout=limit)
        world._heartbeats = dist.new_group(backend="gloo", timeout=limit)
        try:
            world.node = Node.found(world.gather, world.rank, local_size, timeout)
            yield world
            # A rank that leaves while another still reads from it aborts that one.
            world.gather(None)
        except BaseException:
            if world._owns_group:
                # Leaving now would fail the others, and torchrun would stop this rank before it has said why.
                atexit.register(_abandon)
            else:
                _leave(world)
            raise
        _leave(world)


@contextmanager
def _using_cores(count: int) -> Iterator[None]:
    """For PyTorch's threads and for Arrow's, whose number `resources.on_cores` follows."""
    before = pa.cpu_count()
    pa.set_cpu_count(count)
    try:
        with torch_threads(count):
            yield
    finally:
        pa.set_cpu_count(before)


def _leave(world: World) -> None:
    for group in [None] if world._owns_group else filter(None, [world._host, world._heartbeats]):
        dist.destroy_process_group(group)
    world._host = world._heartbeats = None
    world.node.close()


def _abandon() -> None:
    """After a failure. NCCL's orderly shutdown waits for the other ranks, which wait for this one, with the GPUs held.

    Should aborting hang too, a watchdog that needs no interpreter lock ends the process.
    """
    if dist.is_initialized():
        faulthandler.dump_traceback_later(_ABORT_SECONDS, exit=True)
        cast(dist.ProcessGroup, dist.group.WORLD).abort()
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def _naming_lost_contact(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # gloo's errors have no type of their own.
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        cause = str(error).partition("\n")[0].split("] ", 1)[-1].partition(". ")[0]
        raise LostContact(
            f"popshift (rank {rank}): another rank has died, is stuck or cannot be reached ({cause}); "
            "the same command resumes"
        ) from error
