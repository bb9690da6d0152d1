"""What saving, hashing and publishing add to `train`, and to opening its run.

    python -m benchmarks.speed.checkpoint_cost [LOG] [--size demo|tencent] [--repeats 3] [TRAIN OPTION ...]

Without a log it uses the synthetic one. Two figures bound the cost: the time for which the command waited for storage,
and that plus the processor time of the thread that writes behind the step, which is lost too where that thread has no
core of its own.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import threading
import time
from collections import Counter
from typing import Any

import distrib
from benchmarks import records
from distrib import cli, console, files
from distrib.files.lease import Lease
from distrib.runs import weights
from distrib.runs.share import Share
from distrib.runs.weights import StoredWeights
from distrib.training.checkpoints import Checkpoints

STORAGE = {
    Checkpoints: ["save", "advance", "last_whole", "_commit"],
    Share: ["write"],
    StoredWeights: ["__init__"],
    files.Output: ["check", "set_aside", "publish", "_check_renaming", "_clear_up"],
    Lease: ["acquire", "release"],
    files: ["write_json", "record_files"],
}
spent: dict[str, float] = Counter()  # type: ignore[assignment]
inside = threading.local()


def record(owner: Any, name: str) -> None:
    """Adds each outermost call's time to `spent`."""
    original = getattr(owner, name)

    def timed(*arguments: Any) -> Any:
        if getattr(inside, "call", False):
            return original(*arguments)
        is_main = threading.current_thread() is threading.main_thread()
        clock = time.perf_counter if is_main else time.thread_time
        start, inside.call = clock(), True
        try:
            return original(*arguments)
        finally:
            spent["waited" if is_main else "behind"] += clock() - start
            spent["saves"] += name == "save"
            inside.call = False

    setattr(owner, name, timed)


def measure(command: list[str], out: str) -> dict[str, float]:
    spent.clear()
    start = time.perf_counter()
    cli.dispatch([*command, f"out={out}"])
    figures = {"saves": spent["saves"], "train_seconds": time.perf_counter() - start}
    figures |= {"waited_seconds": spent["waited"], "behind_cpu_seconds": spent["behind"]}
    # As in a new process, which has to check every byte.
    weights._intact.clear()
    spent.clear()
    distrib.load(out)
    return figures | {"open_check_seconds": spent["waited"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", default="demo")
    parser.add_argument("--repeats", type=int, default=3)
    arguments, rest = parser.parse_known_args()
    log, options = next((each for each in rest if "=" not in each), None), [each for each in rest if "=" in each]
    name = files.location_of(log).name.partition(".")[0] if log else arguments.size
    for owner, functions in STORAGE.items():
        for function in functions:
            record(owner, function)
    # Under the current folder, since /tmp is often memory and would hide the disk.
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.redirect_stdout(io.StringIO()):
        if log is None:
            cli.dispatch(["synth", f"out={(log := f'{folder}/log.parquet')}", f"size={arguments.size}"])
        command = ["train", f"data={log}", *options]
        # The first run compiles and imports, which would flatter the share.
        runs = [measure(command, f"{folder}/run{repeat}") for repeat in range(arguments.repeats + 1)][1:]
    medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    records.save(f"checkpoint_cost_{name}", {"options": options, "runs": runs, "medians": medians})
    print(console.table(["", "Median"], [[key, f"{value:.3g}"] for key, value in medians.items()]))


if __name__ == "__main__":
    main()
