"""Shares a rank's cores between PyTorch's threads and our own."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_each(work: Callable[[int], None], tasks: Sequence[int], count: int) -> None:
    """On up to `count` threads, each of which runs PyTorch alone, so that kernels overlap as matrix products do."""
    if min(count, len(tasks)) <= 1:
        for task in tasks:
            work(task)
        return
    with torch_threads(1), ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        list(pool.map(work, tasks))
