"""Real ranks that can be sent a signal at a chosen call, and what the tests of launchers share."""

import itertools
import os
import pkgutil
import shutil
import signal
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from support import PATIENCE, Ranks, assert_same_weights, last_checkpoint, popshift  # noqa: F401

from distrib.runs.run import Run
from distrib.runs.weights import read_manifest

STEP = "distrib.training.learner:Learner.step"
# 21 steps an epoch on the tests' dataset. Every option that decides how long it runs is named.
TINY = ["method=bpr", "method.dim=8", "method.rate=0.1", "device=cpu"]
TINY += ["train.batch_size=256", "train.group_size=64", "train.epochs=3", "train.patience=5", "train.workers=0"]
GATED = [*TINY, "method=gated", "train.epochs=6", "train.patience=0", "refit=false", "checkpoint.every_steps=21"]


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
