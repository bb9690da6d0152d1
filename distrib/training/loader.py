"""Reads and stages steps ahead of the one being trained."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from distrib.data.stream import Rows
from distrib.models.model import Staged
from distrib.parallel import resources
from distrib.parallel.world import World

_MOST_WORKERS = 12


def default_workers(world: World) -> int:
    """A thread needs a core of its own to help. On the CPU one keeps up with the step."""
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
