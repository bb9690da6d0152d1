"""`train.profile=true`: a PyTorch profiler trace of a few steps on each rank."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

from torch import profiler

from distrib import files
from distrib.parallel.world import World

_SKIPPED, _WARM_UP, _RECORDED = 2, 2, 20
_is_tracing = ContextVar("is_tracing", default=False)


def span(name: str) -> AbstractContextManager:
    """Names a part of the step in the trace. The profiler's own marks cost a tenth of a small step even when idle."""
    return profiler.record_function(name) if _is_tracing.get() else nullcontext()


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
    token = _is_tracing.set(True)
    try:
        with profiler.profile(schedule=schedule, on_trace_ready=write) as running:
            yield running.step
    finally:
        _is_tracing.reset(token)
