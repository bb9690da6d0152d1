"""Stores a tiny dataset, an interrupted run and a finished run in today's formats, for later releases to open.

    python tests/formats/make.py NUMBER

Run it once for each new format, and never again for one that has been released.
"""

import contextlib
import shutil
import signal
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from support import on_ranks, popshift, small_log  # noqa: E402

from distrib.commands.train_options import train_options  # noqa: E402
from distrib.jobs.train import train  # noqa: E402
from distrib.training import preemption  # noqa: E402

OPTIONS = {"data": "dataset", "method": "invcf", "method.dim": 4, "method.negatives": 8, "device": "cpu"}
OPTIONS |= {"parallel": "ddp", "train.batch_size": 64, "train.group_size": 32, "train.epochs": 3, "checkpoint.keep": 1}


def make(out):
    # Relative paths, so that nothing of this machine is stored.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        small_log("log.parquet", users=41, items=29, rows=700)
        popshift("prepare", "input=log.parquet", "out=dataset")
        # On two ranks, so that its models are in several files.
        assert on_ranks(2, [["train", "out=finished", *(f"{key}={value}" for key, value in OPTIONS.items())]]) == [None]
        popshift("recommend", "run=finished", "out=lists.csv", "k=3", "device=cpu")
        with contextlib.suppress(preemption.Preempted):
            train(train_options(OPTIONS | {"out": "interrupted"}), lambda _: signal.raise_signal(signal.SIGTERM))
        shutil.rmtree("finished/checkpoints")
        # Each run's own copy of the dataset is left out, and the test puts it back.
        for run in ("finished", "interrupted"):
            shutil.rmtree(f"{run}/dataset")
        shutil.copytree(".", out, ignore=shutil.ignore_patterns("tensorboard", "log.parquet"))
    out.chmod(0o755)
    for path in filter(Path.is_file, out.rglob("*")):
        assert scratch.encode() not in path.read_bytes() and bytes(HERE.parent) not in path.read_bytes(), path


if __name__ == "__main__":
    make(HERE / str(int(sys.argv[1])))
