"""Reads and prepares steps ahead of the one being trained."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from distrib import resources
from distrib.models.model import Model
from distrib.parallel.world import World

Read = TypeVar("Read")
Prepared = TypeVar("Prepared")

_MOST_WORKERS = 12
# With fewer rows for a thread, handing the interpreter lock back and forth costs more than the thread saves.
_ROWS_A_THREAD, _ROWS_A_WORKER = 512, 4096
# From this many rows, two cores do better to share both the draw and the step than to take one each.
_ROWS_SHARED_WELL = 16384


def share_cores(world: World, num_rows: int, workers: int | None, model: Model) -> tuple[int, int]:
    """How many threads run a step of that many rows, and how many load it. Those of the step spin when idle."""
    cores = resources.cores_per_rank(world.local_size)
    if world.device.type != "cpu":
        return 1, min(cores - 1, _MOST_WORKERS) if workers is None else workers
    whole_tables = model.backbone.propagates
    threads = min(torch.get_num_threads(), cores if whole_tables else max(1, num_rows // _ROWS_A_THREAD))
    if workers is None and model.method.draws_slowly and not whole_tables:
        workers = min(max(min(threads, cores) // 3, int(num_rows < _ROWS_SHARED_WELL)), cores - 1, _MOST_WORKERS)
    if workers is None:
        # Loading is about a tenth of a step's work, so it needs a core of its own where the step has many.
        workers = int(num_rows >= _ROWS_A_WORKER and (cores > threads or cores >= 6))
    return max(1, min(threads, cores - workers)), workers


def prefetch(
    source: Iterator[Read], prepare: Callable[[Read], Prepared], workers: int, device: torch.device
) -> Generator[Prepared, None, None]:
    """In order, with at most a few for each worker held in memory."""
    if not workers:
        yield from map(prepare, source)
        return

    def prepare_next(reading: Future) -> list[Prepared]:
        return [prepare(read) for read in reading.result()]

    reader, pool = (ThreadPoolExecutor(count, "loader", partial(_start_thread, device)) for count in (1, workers))
    ahead: deque[Future] = deque()
    try:
        while True:
            while len(ahead) < 2 * workers + 1:
                ahead.append(pool.submit(prepare_next, reader.submit(lambda: list(islice(source, 1)))))
            if not (prepared := ahead.popleft().result()):
                return
            yield from prepared
    finally:
        pool.shutdown(cancel_futures=True)
        reader.shutdown(cancel_futures=True)


def in_runs(source: Iterator[Prepared], length: int) -> Generator[Prepared, None, None]:
    """Takes several at a time. A step empties the processor's caches, and small work then takes twice as long."""
    while run := list(islice(source, length)):
        yield from run


def _start_thread(device: torch.device) -> None:
    torch.set_num_threads(1)
    if device.type == "cuda":
        # Or pinning memory would take some on the node's first GPU.
        torch.cuda.set_device(device)


def uploaded(blocks: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Each step of pinned blocks [steps, bytes], on the device. A block is copied while earlier steps still run."""
    side = torch.cuda.Stream(device) if device.type == "cuda" else None
    for block in blocks:
        if side is not None:
            with torch.cuda.stream(side):
                block = block.to(device, non_blocking=True)
            torch.cuda.current_stream().wait_stream(side)
            block.record_stream(torch.cuda.current_stream())
        yield from block.unbind()
