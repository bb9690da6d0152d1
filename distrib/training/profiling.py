"""`train.profile=true`: a PyTorch profiler trace of a few steps on each rank."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import profiler

from distrib import files
from distrib.parallel.world import World

_SKIPPED, _WARM_UP, _RECORDED = 2, 2, 20


@contextmanager
def traced(folder: files.Location | None, phase: str, world: World) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step."""
    if folder is None:
        yield lambda: None
        return

    def write(finished: profiler.profile) -> None:
        folder.mkdir(exist_ok=True)
        with files.uploading(folder) as local:
            finished.export_chrome_trace(str(local / f"{phase}-rank-{world.rank:05}.json"))

    schedule = profiler.schedule(wait=_SKIPPED, warmup=_WARM_UP, active=_RECORDED, repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=write) as running:
        yield running.step
