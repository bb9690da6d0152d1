"""Reads and stages steps ahead of the one being trained."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from distrib import resources
from distrib.data.stream import Rows
from distrib.models.model import Staged
from distrib.parallel.world import World

_MOST_WORKERS = 12
# With fewer rows a rank, handing the interpreter lock back and forth costs more than the thread saves.
_FEWEST_ROWS_FOR_A_WORKER = 4096


def default_workers(world: World, batch_size: int) -> int:
    """A thread needs a core of its own to help. On the CPU one keeps up with the step."""
    if world.device.type == "cpu" and batch_size < _FEWEST_ROWS_FOR_A_WORKER * world.size:
        return 0
    spare_cores = resources.cores_per_rank(world.local_size) - 1
    return min(spare_cores, 1 if world.device.type == "cpu" else _MOST_WORKERS)


def prefetch(
    steps: Iterator[Rows], count: int, stage: Callable[[Rows], Staged], workers: int
) -> Generator[Staged, None, None]:
    """The first `count` steps in order, with at most a few for each worker held in memory."""
    if not workers:
        yield from map(stage, itertools.islice(steps, count))
        return
    reader, stagers = ThreadPoolExecutor(1, "reader"), ThreadPoolExecutor(workers, "stager")
    ahead: deque[Future] = deque()
    try:
        for _ in range(count):
            ahead.append(stagers.submit(lambda rows: stage(rows.result()), reader.submit(next, steps)))
            if len(ahead) > 2 * workers + 2:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        stagers.shutdown(cancel_futures=True)
        reader.shutdown(cancel_futures=True)
