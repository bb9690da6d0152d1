"""The real commands on a synthetic log of many times Tencent's size, each under `ulimit -d`. Linux only.

`memory` runs prepare, 1,000 training steps with their checkpoint, and recommend for 10,000 users, and prints each one's
peak memory and time. It keeps finished stages in the work folder, so the same command goes on after a failure.
`speed` compares prepare's time and the rows/s at batch 4,096 with those at scale 1; run it on an idle machine.

Examples:
  python -m benchmarks.large memory work=/scratch/large scale=100 methods=[invcf,tide]
  python -m benchmarks.large speed work=/scratch/large scale=10
"""

import contextlib
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from distrib import console, files, options
from distrib.data.synth import SIZES
from distrib.errors import UserError
from distrib.options import option

_SAMPLE_SECONDS = 0.05
_SPEED_BATCH = 4096


@dataclass(kw_only=True)
class LargeOptions:
    work: str = option("A folder for the logs, datasets and runs. Allow 0.4 GB for each unit of scale.")
    scale: int = option("Times the size.", 10, minimum=1, maximum=1000)
    size: str = option("The size at scale 1.", "tencent", choices=[*SIZES])
    methods: list[str] = option("The methods to train.", ["invcf", "tide"])
    steps: int = option("Training steps.", 1000, minimum=1)
    rounds: int = option("For speed: the runs at each scale, of which the median counts.", 3, minimum=1)
    users: int = option("Users to recommend for.", 10_000, minimum=1)
    limit_gb: float = option("Each command's `ulimit -d`, in 10⁹ bytes.", 8.0, above=0)
    prepare: list[str] = option("More options for prepare, such as [split=none].", [])
    train: list[str] = option("More options for train, such as [train.scored_users=1000].", [])


class Usage(NamedTuple):
    """Peaks are in bytes. The kernel records the first; the others are sampled."""

    resident: int  # with the pages of mapped files, which the kernel can drop
    anonymous: int
    data: int  # what `ulimit -d` limits: private writable mappings, touched or not
    seconds: float
    cpu_seconds: float


def measured(arguments: list[str], limit_gb: float) -> Usage:
    """Runs `popshift ARGUMENTS`."""
    limited = ["sh", "-c", f'ulimit -d {int(limit_gb * 1e9) // 1024} && exec "$@"', "sh"]
    print(f"popshift {shlex.join(arguments)}", flush=True)
    start, anonymous, data = time.monotonic(), 0, 0
    process = subprocess.Popen([*limited, sys.executable, "-m", "distrib", *arguments])
    watched = psutil.Process(process.pid)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = watched.memory_info()
            anonymous, data = max(anonymous, memory.rss - memory.shared), max(data, memory.data)
        time.sleep(_SAMPLE_SECONDS)
    process.returncode, totals = os.waitstatus_to_exitcode(ended[1]), ended[2]
    if process.returncode:
        raise UserError(f"{arguments[0]} failed with status {process.returncode}, having mapped {data / 1e9:.2f} GB")
    return Usage(totals.ru_maxrss * 1024, anonymous, data, time.monotonic() - start, totals.ru_utime + totals.ru_stime)


class Stages:
    """Commands that each write one output. A stage is skipped while its record, its output and all before it stand."""

    def __init__(self, folder: Path, limit_gb: float) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self._limit_gb = folder, limit_gb
        self.usage: dict[str, Usage] = {}

    def run(self, name: str, out: str, arguments: list[str], after: str | None = None) -> Path:
        path, record = self.folder / out, self.folder / f"{out}.stage.json"
        command = [*arguments, f"out={path}", "overwrite=true"]
        asked = {"command": command, "limit_gb": self._limit_gb, "after": after and list(self.usage[after])}
        if not (path.exists() and record.exists() and files.read_json(record)["asked"] == asked):
            record.unlink(missing_ok=True)
            # An unfinished run would resume, and its figures would cover only the rest.
            if files.kind_of(path) == "run":
                shutil.rmtree(path)
            files.write_json(record, {"asked": asked, "usage": measured(command, self._limit_gb)})
        self.usage[name] = Usage(*files.read_json(record)["usage"])
        return path


def memory(given: LargeOptions) -> None:
    log = _log(given, given.scale)
    stages = Stages(log.with_name(f"memory-{given.size}-{given.scale}"), given.limit_gb)
    try:
        dataset = stages.run("prepare", "dataset", ["prepare", f"input={log}", *given.prepare])
        # The synthetic log's user ids count from 0.
        users, count = stages.folder / f"users-{given.users}.txt", SIZES[given.size][0] * given.scale
        users.write_text("".join(f"{user}\n" for user in range(0, count, max(1, count // given.users))[: given.users]))
        for method in given.methods:
            train = [*_train(dataset, method, given.steps), *given.train]
            run = stages.run(f"train {method}", f"run-{method}", train, after="prepare")
            recommend = ["recommend", f"run={run}", f"users={users}", "device=cpu"]
            stages.run(f"recommend {method}", f"lists-{method}.parquet", recommend, after=f"train {method}")
    finally:
        header = [f"Scale {given.scale}, under {given.limit_gb:g} GB", "Peak RSS", "Anonymous", "Data", "Time", "CPU"]
        rows = [
            [name, *(f"{size / 1e9:.2f} GB" for size in usage[:3]), *(f"{seconds:,.0f} s" for seconds in usage[3:])]
            for name, usage in stages.usage.items()
        ]
        print(console.table(header, rows))


def speed(given: LargeOptions) -> None:
    logs = [_log(given, scale) for scale in (1, given.scale)]
    # Scoring and the refit are off the clock of rows/s, so they are cut short.
    short = [f"train.batch_size={_SPEED_BATCH}", "train.scored_users=100", "refit=false", *given.train]

    def rate_on(dataset: Path, method: str) -> float:
        run = dataset.with_name("run")
        measured([*_train(dataset, method, given.steps), *short, f"out={run}", "overwrite=true"], given.limit_gb)
        return files.read_json(run / "metrics.json")["train"]["rows_per_second"]

    with tempfile.TemporaryDirectory(dir=logs[0].parent) as folder:
        datasets = [Path(folder) / f"dataset-{place}" for place in range(2)]
        small, large = (
            measured(["prepare", f"input={log}", f"out={dataset}", *given.prepare], given.limit_gb).seconds
            for log, dataset in zip(logs, datasets, strict=True)
        )
        rows = [["prepare, seconds", f"{small:,.1f}", f"{large:,.1f}", f"{large / small:.1f} times"]]
        for method in given.methods:
            # The scales take turns, so that a slow spell of the machine falls on both.
            rounds = [[rate_on(dataset, method) for dataset in datasets] for _ in range(given.rounds)]
            rates = [statistics.median(each) for each in zip(*rounds, strict=True)]
            rows.append([f"{method}, rows/s", *(f"{rate:,.0f}" for rate in rates), f"{rates[1] / rates[0]:.0%} kept"])
    print(console.table(["", "Scale 1", f"Scale {given.scale}", ""], rows))


def _train(dataset: Path, method: str, steps: int) -> list[str]:
    return ["train", f"data={dataset}", f"method={method}", f"train.max_steps={steps}", "device=cpu"]


def _log(given: LargeOptions, scale: int) -> Path:
    log = files.path_of(given.work) / f"{given.size}-{scale}.parquet"
    if not log.exists():
        measured(["synth", f"out={log}", f"size={given.size}", f"scale={scale}"], given.limit_gb)
    return log


def main(arguments: list[str]) -> None:
    modes = {"memory": memory, "speed": speed}
    if not arguments or {"-h", "--help"} & {*arguments}:
        print(f"{__doc__}\nOptions:\n{options.describe(LargeOptions)}")
    elif arguments[0] not in modes:
        raise UserError(f"begin with {' or '.join(modes)}, not {arguments[0]!r}")
    else:
        modes[arguments[0]](options.build(LargeOptions, options.split_arguments(arguments[1:])))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (UserError, OSError) as error:
        sys.exit(f"large: {error}")
