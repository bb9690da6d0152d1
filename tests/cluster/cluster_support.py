"""Real ranks that can be sent a signal at a chosen call, and what the tests of launchers share."""

import functools
import itertools
import multiprocessing.forkserver
import os
import pkgutil
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from support import assert_same_weights, free_port, last_checkpoint, popshift

from distrib import cli
from distrib.runs.run import Run
from distrib.runs.weights import read_manifest

PATIENCE = 600
STEP = "distrib.training.learner:Learner.step"
# 21 steps an epoch on the tests' dataset. Every option that decides how long it runs is named.
TINY = ["method=bpr", "method.dim=8", "method.rate=0.1", "device=cpu"]
TINY += ["train.batch_size=256", "train.group_size=64", "train.epochs=3", "train.patience=5", "train.workers=0"]
GATED = [*TINY, "method=gated", "train.epochs=6", "train.patience=0", "refit=false", "checkpoint.every_steps=21"]


@functools.cache
def _forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["warm_rank"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        patch.setenv("OMP_NUM_THREADS", "1")
        multiprocessing.forkserver.ensure_running()
    return context


class Fault(NamedTuple):
    """That rank sends itself the signal, or raises the error, as it makes its nth call of the function."""

    function: str
    call: int
    effect: signal.Signals | Exception
    rank: int = 0

    def plant(self):
        path, _, name = self.function.replace(":", ".").rpartition(".")
        owner, calls = pkgutil.resolve_name(path), itertools.count(1)
        original = getattr(owner, name)

        def faulty(*arguments, **keywords):
            if next(calls) == self.call:
                if isinstance(self.effect, Exception):
                    raise self.effect
                signal.raise_signal(self.effect)
            return original(*arguments, **keywords)

        setattr(owner, name, faulty)


class Ranks:
    """One command on `count` ranks. `before` is called first on each, with its rank."""

    def __init__(self, count, arguments, *faults, before=None):
        self._folder = tempfile.TemporaryDirectory()
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count}
        shared |= {"LOCAL_WORLD_SIZE": count, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        environment = os.environ | {key: str(value) for key, value in shared.items()}
        job = [str(argument) for argument in arguments], environment, self._folder.name, faults, before
        self.processes = [_forks().Process(target=_rank, args=(rank, *job), daemon=True) for rank in range(count)]
        for process in self.processes:
            process.start()

    def wait(self, *ranks):
        """The exit codes of those ranks, or of all. Any others are then killed."""
        awaited = [self.processes[rank] for rank in ranks] or self.processes
        for process in awaited:
            process.join(PATIENCE)
        codes = [process.exitcode for process in awaited]
        for process in self.processes:
            process.kill()
            process.join()
        return codes

    @property
    def output(self):
        return "".join(path.read_text() for path in sorted(Path(self._folder.name).iterdir()))


def _rank(rank, arguments, environment, folder, faults, before):
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    with open(Path(folder) / str(rank), "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    cli.FIRST_RANK_GRACE_SECONDS = 0.5
    for fault in faults:
        if fault.rank == rank:
            fault.plant()
    if before:
        before(rank)
    cli.main(arguments)


def command(data, out, *arguments):
    return ["train", f"data={getattr(data, 'path', data)}", f"out={out}", *TINY, *arguments]


def finish(data, out, *arguments):
    """In this process."""
    popshift(*command(data, out, *arguments))
    return Run(Path(out))


def progress_of(run, phase="fit"):
    """The loop's state at the last checkpoint, less its clocks."""
    progress = read_manifest(last_checkpoint(run, phase))["progress"]
    for timed in (progress, *progress["curve"]):
        del timed["seconds"]
    return progress


def assert_same_run(out, expected, exactly=True):
    """The same last checkpoints, models and, if `exactly`, early stopping and metrics."""
    run = Run(Path(getattr(out, "path", out)))
    assert run.manifest.finished and run.manifest.models == expected.manifest.models
    assert_same_weights(last_checkpoint(run), last_checkpoint(expected), exactly)
    for model in run.manifest.models.values():
        assert_same_weights(run.path / "models" / model.name, expected.path / "models" / model.name, exactly)
    if exactly:
        left, right = progress_of(run), progress_of(expected)
        assert left.pop("epoch_loss") == pytest.approx(right.pop("epoch_loss"), rel=1e-12)
        assert left.pop("curve") == [pytest.approx(point, rel=1e-12) for point in right.pop("curve")]
        assert left == right
        assert run.metrics["test"] == expected.metrics["test"]


def wait_until(condition, explain=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)
    return result


def has_checkpoint(out):
    return any(Path(out).glob("checkpoints/fit-*"))


def kill_tree(pid):
    """A process that the test started, and its descendants."""
    try:
        processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return
    for process in processes:
        if process.is_running():
            process.kill()


def require_root_and(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    if missing or os.geteuid():
        reason = f"needs {', '.join(missing)}" if missing else "needs root"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
