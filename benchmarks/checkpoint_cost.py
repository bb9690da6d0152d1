"""What checkpoints at the default interval add to training time.

    python -m benchmarks.checkpoint_cost [LOG OR DATASET] [--repeats 3] [TRAIN OPTION ...]

Without a log it uses the synthetic one of Tencent's size. By default a checkpoint follows every epoch that is the best
so far. Two figures bound the cost: the time for which the loop waited for a save, and that plus the processor time of
the thread that writes behind the step, which is lost too where that thread has no core of its own.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distrib import cli, console, files
from distrib.runs import weights
from distrib.runs.run import Run
from distrib.training.checkpoints import Checkpoints

JOB = ["train.epochs=5", "refit=false"]
spent = Counter[str]()


def record(owner: Any, name: str, clock: Callable[[], float]) -> None:
    """Adds each call's time to `spent`, less that of any `advance` inside it."""
    original = getattr(owner, name)

    def timed(*arguments: Any) -> Any:
        start, advanced = clock(), spent["advance"]
        result = original(*arguments)
        inside = spent["advance"] - advanced if name == "save" else 0
        spent.update({name: clock() - start - inside, f"{name} calls": 1})  # type: ignore[dict-item]
        return result

    setattr(owner, name, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    arguments, rest = parser.parse_known_args()
    data, options = next((each for each in rest if "=" not in each), None), [each for each in rest if "=" in each]
    record(Checkpoints, "save", time.perf_counter)
    record(Checkpoints, "advance", time.perf_counter)
    record(Checkpoints, "_commit", time.thread_time)
    record(weights, "write_part", time.thread_time)
    results = []
    # Under the current folder, since /tmp is often memory and would hide the disk.
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.redirect_stdout(io.StringIO()):
        if data is None:
            cli.dispatch(["synth", f"out={(data := f'{folder}/log.parquet')}", "size=tencent"])
        if files.kind_of(Path(data)) != "dataset":
            cli.dispatch(["prepare", f"input={data}", f"out={(data := f'{folder}/dataset')}"])
        for repeat in range(arguments.repeats):
            spent.clear()
            cli.dispatch(["train", f"data={data}", f"out={folder}/run{repeat}", *JOB, *options])
            seconds = Run(Path(folder) / f"run{repeat}").metrics["train"]["seconds"]
            waited = spent["save"] + spent["advance"]
            behind = spent["write_part"] + spent["_commit"]
            results.append([spent["save calls"], seconds, waited / seconds, (waited + behind) / seconds])
    saves, seconds, waited, in_all = map(statistics.median, zip(*results, strict=True))
    header = ["Saves", "Training, s", "Waited", "Waited, and the writer's CPU"]
    print(console.table(header, [[f"{saves:g}", f"{seconds:.1f}", f"{waited:.1%}", f"{in_all:.1%}"]]))


if __name__ == "__main__":
    main()
