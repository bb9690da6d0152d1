"""`popshift plan`'s memory against the measured peak of `train`, less the idle process. Linux only.

    python -m benchmarks.scaling.plan_memory [--users 800000] [--items 200000] [--ranks 1] [TRAIN OPTION ...]

The default has 1 GB of tables. The idle process is the same job on a tiny log. A rank's memory is its anonymous
resident pages, read every 5 ms; its whole resident peak, which also counts mapped files, is shown beside it.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import records
from distrib import console, options
from distrib.commands.plan import parse, plan
from distrib.data.prepare_options import SplitOptions
from distrib.data.tables import prepare_table
from distrib.jobs.footprint import size_text

JOB = ["device=cpu", "method=invcf", "method.dim=256", "train.max_steps=30", "checkpoint.every_steps=10"]
LAUNCHER = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
HELD_OUT_ROWS = 300


def make_dataset(out: Path, users: int, items: int) -> Path:
    """Every user and item has a training row. Few rows are held out, so that scoring is short."""
    random, rows = np.random.default_rng(0), 2 * max(users, items)
    total = rows + 3 * HELD_OUT_ROWS
    table = {
        "user_id": np.concatenate([np.arange(users), random.integers(users, size=total - users)]),
        "item_id": np.concatenate([random.permutation(items), random.integers(items, size=total - items)]),
        "timestamp": 10**9 + np.arange(total),
    }
    return prepare_table(table, out, SplitOptions(ratios=[rows, HELD_OUT_ROWS, HELD_OUT_ROWS])).path


def peaks(dataset: Path, num_ranks: int, job: list[str]) -> np.ndarray:
    """The largest rank's anonymous and whole resident bytes."""
    launcher = [*LAUNCHER, "--local-addr=127.0.0.1", f"--nproc_per_node={num_ranks}"] if num_ranks > 1 else []
    command = [sys.executable, *launcher, "-m", "distrib", "train", f"data={dataset}", f"out={dataset}-run", *job]
    process, most = psutil.Popen(command, stdout=subprocess.DEVNULL), np.zeros(2)
    ranks = [process] if num_ranks == 1 else []
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            ranks = ranks if len(ranks) == num_ranks else process.children()
            for usage in (rank.memory_info() for rank in ranks):
                most = np.maximum(most, [usage.rss - usage.shared, usage.rss])
        time.sleep(0.005)
    if process.returncode:
        sys.exit("train failed")
    return most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--users", type=int, default=800_000)
    parser.add_argument("--items", type=int, default=200_000)
    parser.add_argument("--ranks", type=int, default=1)
    arguments, extra = parser.parse_known_args()
    job = [*JOB, *extra]
    with tempfile.TemporaryDirectory() as folder:
        tiny = make_dataset(Path(folder) / "tiny", 2000, 500)
        large = make_dataset(Path(folder) / "large", arguments.users, arguments.items)
        given = options.split_arguments([f"data={large}", f"ranks_per_node={arguments.ranks}", *job])
        planned = plan(parse(given)).footprint.peaks("cpu")[1]
        measured = peaks(large, arguments.ranks, job) - peaks(tiny, arguments.ranks, job)
    figures = {"planned": planned, "anonymous": measured[0], "with_mapped_files": measured[1]}
    records.save("plan_memory", records.load("plan_memory") | {" ".join([f"{arguments.ranks} ranks", *extra]): figures})
    rows = [
        [name, size_text(size), size_text(planned), f"{planned / size - 1:+.0%}"]
        for name, size in zip(["Anonymous", "With mapped files"], measured, strict=True)
    ]
    print(console.table(["Peak, less idle", "Measured", "Planned", "Error"], rows))


if __name__ == "__main__":
    main()
