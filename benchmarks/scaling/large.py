"""The real commands on a synthetic log of many times Tencent's size, each under `ulimit -d`. Linux only.

`memory` runs prepare, 1,000 training steps with their checkpoint, and recommend for 10,000 users, and prints each one's
peak memory, disk and time. It keeps finished commands in the work folder, so the same command goes on after a failure.
`speed` compares prepare's time and the rows/s at batch 4,096 with those at scale 1; run it on an idle machine.
`update` times prepare on the whole log, and an update with each of its last two days.

Examples:
  python -m benchmarks.scaling.large memory work=/scratch/large scale=100 methods=[invcf]
  python -m benchmarks.scaling.large speed work=/scratch/large scale=10
"""

import contextlib
import itertools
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
import pyarrow.compute as pc
import pyarrow.dataset as ds

from benchmarks import records
from distrib import console, files, options
from distrib.data.dataset import Dataset
from distrib.data.synth import SIZES
from distrib.errors import UserError
from distrib.options import option

_SAMPLE_SECONDS = 0.05
_SAMPLES_OF_MEMORY_TO_DISK = 5
_SPEED_BATCH = 4096
_DAY = 86_400


@dataclass(kw_only=True)
class LargeOptions:
    work: str = option("A folder for the logs, datasets and runs. Allow 0.45 GB for each unit of scale.")
    scale: int = option("Times the size.", 10, minimum=1, maximum=1000)
    size: str = option("The size at scale 1.", "tencent", choices=[*SIZES])
    methods: list[str] = option("The methods to train.", ["invcf", "tide"])
    steps: int = option("Training steps.", 1000, minimum=1)
    rounds: int = option("For speed: the runs at each scale, of which the median counts.", 3, minimum=1)
    users: int = option("Users to recommend for.", 10_000, minimum=1)
    limit_gb: float = option("Each command's `ulimit -d`, in 10⁹ bytes.", 8.0, above=0)
    disk_gb: float = option("A command is stopped when the work folder holds this many 10⁹ bytes.", 50.0, above=0)
    prepare: list[str] = option("More options for prepare, such as [split=none].", [])
    train: list[str] = option("More options for train, such as [train.scored_users=1000].", [])


class Usage(NamedTuple):
    """Peaks are in bytes. The kernel records the first; the others are sampled."""

    resident: int  # with the pages of mapped files, which the kernel can drop
    anonymous: int
    data: int  # what `ulimit -d` limits: private writable mappings, touched or not
    disk: int  # beyond what the work folder held at the start
    seconds: float
    cpu_seconds: float


def bytes_in(folder: Path) -> int:
    """A file with several links counts once."""
    sizes = {}
    for path in (Path(parent, name) for parent, _, names in os.walk(folder) for name in names):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def _unnamed_bytes(process: psutil.Process) -> int:
    """In temporary files that it holds open or mapped, and that no folder lists."""
    links = [*Path(f"/proc/{process.pid}/fd").iterdir()]
    return sum(
        {(status := link.stat()).st_ino: status.st_size for link in links if "(deleted)" in os.readlink(link)}.values()
    )


def measured(arguments: list[str], given: LargeOptions) -> Usage:
    """Runs `popshift ARGUMENTS`, with its temporary files in the work folder."""
    limited = ["sh", "-c", f'ulimit -d {int(given.limit_gb * 1e9) // 1024} && exec "$@"', "sh"]
    print(f"popshift {shlex.join(arguments)}", flush=True)
    work = files.path_of(given.work)
    work.mkdir(parents=True, exist_ok=True)
    start, anonymous, data, disk = time.monotonic(), 0, 0, (held := bytes_in(work))
    command = [*limited, sys.executable, "-m", "distrib", *arguments]
    process = subprocess.Popen(command, env=os.environ | {"TMPDIR": str(work)})
    watched, samples = psutil.Process(process.pid), itertools.count()
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, PermissionError):
            memory = watched.memory_info()
            anonymous, data = max(anonymous, memory.rss - memory.shared), max(data, memory.data)
            if not next(samples) % _SAMPLES_OF_MEMORY_TO_DISK:
                disk = max(disk, bytes_in(work) + _unnamed_bytes(watched))
        if disk > given.disk_gb * 1e9:
            process.kill()
            process.wait()
            raise UserError(f"{arguments[0]} was stopped with {disk / 1e9:.3g} GB in {work}; remove what it left there")
        time.sleep(_SAMPLE_SECONDS)
    process.returncode, totals = os.waitstatus_to_exitcode(ended[1]), ended[2]
    if process.returncode:
        raise UserError(f"{arguments[0]} failed with status {process.returncode}, having mapped {data / 1e9:.2f} GB")
    times = time.monotonic() - start, totals.ru_utime + totals.ru_stime
    return Usage(totals.ru_maxrss * 1024, anonymous, data, disk - held, *times)


class Commands:
    """Each writes one output, and is skipped while its record, its output and all before it stand."""

    def __init__(self, folder: Path, given: LargeOptions) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self._given = folder, given
        self.usage: dict[str, Usage] = {}

    def run(self, name: str, out: str, arguments: list[str], after: str | None = None) -> Path:
        path, record = self.folder / out, self.folder / f"{out}.usage.json"
        command = [*arguments, f"out={path}", "overwrite=true"]
        asked = {"command": command, "limit_gb": self._given.limit_gb, "after": after and list(self.usage[after])}
        if not (path.exists() and record.exists() and files.read_json(record)["asked"] == asked):
            record.unlink(missing_ok=True)
            # An unfinished run would resume, and its figures would cover only the rest.
            if files.kind_of(path) == "run":
                shutil.rmtree(path)
            files.write_json(record, {"asked": asked, "usage": measured(command, self._given)})
        self.usage[name] = Usage(*files.read_json(record)["usage"])
        return path


def memory(given: LargeOptions) -> None:
    log = _log(given, given.scale)
    commands = Commands(log.with_name(f"memory-{given.size}-{given.scale}"), given)
    try:
        dataset = commands.run("prepare", "dataset", ["prepare", f"input={log}", *given.prepare])
        size, num_rows = bytes_in(dataset), sum(Dataset(dataset).manifest["rows"].values())
        figures = {"rows": num_rows, "dataset_bytes": size}
        print(f"The dataset takes {size / 1e9:.2f} GB, {size / num_rows:.1f} bytes a row.")
        # The synthetic log's user ids count from 0.
        users, count = commands.folder / f"users-{given.users}.txt", SIZES[given.size][0] * given.scale
        users.write_text("".join(f"{user}\n" for user in range(0, count, max(1, count // given.users))[: given.users]))
        for method in given.methods:
            train = [*_train(dataset, method, given.steps), *given.train]
            run = commands.run(f"train {method}", f"run-{method}", train, after="prepare")
            recommend = ["recommend", f"run={run}", f"users={users}", "device=cpu"]
            commands.run(f"recommend {method}", f"lists-{method}.parquet", recommend, after=f"train {method}")
        _record("memory", given, figures | {name: usage._asdict() for name, usage in commands.usage.items()})
    finally:
        header = [
            f"Scale {given.scale}, under {given.limit_gb:g} GB",
            "Peak RSS",
            "Anonymous",
            "Data",
            "Disk",
            "Time",
            "CPU",
        ]
        rows = [
            [name, *(f"{size / 1e9:.2f} GB" for size in usage[:4]), *(f"{seconds:,.0f} s" for seconds in usage[4:])]
            for name, usage in commands.usage.items()
        ]
        print(console.table(header, rows))


def speed(given: LargeOptions) -> None:
    logs = [_log(given, scale) for scale in (1, given.scale)]
    # Scoring and the refit are off the clock of rows/s, so they are cut short.
    short = [f"train.batch_size={_SPEED_BATCH}", "train.scored_users=100", "refit=false", *given.train]

    def rate_on(dataset: Path, method: str) -> float:
        run = dataset.with_name("run")
        measured([*_train(dataset, method, given.steps), *short, f"out={run}", "overwrite=true"], given)
        return files.read_json(run / "metrics.json")["train"]["rows_per_second"]

    with tempfile.TemporaryDirectory(dir=logs[0].parent) as folder:
        datasets = [Path(folder) / f"dataset-{place}" for place in range(2)]
        small, large = (
            measured(["prepare", f"input={log}", f"out={dataset}", *given.prepare], given).seconds
            for log, dataset in zip(logs, datasets, strict=True)
        )
        rows = [["prepare, seconds", f"{small:,.1f}", f"{large:,.1f}", f"{large / small:.1f} times"]]
        figures = {"prepare_seconds": [small, large]}
        for method in given.methods:
            # The scales take turns, so that a slow spell of the machine falls on both.
            rounds = [[rate_on(dataset, method) for dataset in datasets] for _ in range(given.rounds)]
            rates = [statistics.median(each) for each in zip(*rounds, strict=True)]
            rows.append([f"{method}, rows/s", *(f"{rate:,.0f}" for rate in rates), f"{rates[1] / rates[0]:.0%} kept"])
            figures[f"{method}_rows_per_second"] = rates
    _record("speed", given, figures)
    print(console.table(["", "Scale 1", f"Scale {given.scale}", ""], rows))


def update(given: LargeOptions) -> None:
    whole = _log(given, given.scale)
    commands, log = Commands(whole.with_name(f"update-{given.size}-{given.scale}"), given), ds.dataset(whole)
    before, days = commands.folder / "before", [commands.folder / f"day-{number}" for number in (1, 2)]
    if not days[-1].exists():
        last = max(pc.max(batch[0]).as_py() for batch in log.to_batches(columns=["timestamp"]) if len(batch))
        edges = itertools.pairwise([-(2**63), last - 2 * _DAY, last - _DAY, last])
        for path, (start, end) in zip([before, *days], edges, strict=True):
            rows = log.scanner(filter=(pc.field("timestamp") > start) & (pc.field("timestamp") <= end))
            ds.write_dataset(rows, path, format="parquet", existing_data_behavior="delete_matching")
    dataset = commands.run("prepare", "dataset", ["prepare", f"input={before}", "split=none", *given.prepare])
    figures = {"prepare": commands.usage["prepare"][4:]}
    for method in given.methods:
        name, train = f"train {method}", [*_train(dataset, method, given.steps), *given.train]
        run = commands.run(name, f"run-{method}", train, "prepare")
        # The second night is the usual case: it also merges the first one's indexes.
        for day in days:
            name, earlier, arguments = f"update {method}, {day.name}", name, [f"run={run}", f"input={day}"]
            run = commands.run(name, f"{day.name}-{method}", ["update", *arguments, "device=cpu"], earlier)
            figures[name] = commands.usage[name][4:]
    _record("update", given, {name: {"seconds": each[0], "cpu_seconds": each[1]} for name, each in figures.items()})
    rows = [
        [name, f"{seconds:,.1f} s", f"{cpu:,.1f} s", f"{seconds / figures['prepare'][0]:.0%}"]
        for name, (seconds, cpu) in figures.items()
    ]
    print(console.table([f"Scale {given.scale}", "Time", "CPU", "Of prepare's time"], rows))


def _record(mode: str, given: LargeOptions, figures: dict) -> None:
    records.save(f"large_{mode}_{given.size}_{given.scale}", figures)


def _train(dataset: Path, method: str, steps: int) -> list[str]:
    return ["train", f"data={dataset}", f"method={method}", f"train.max_steps={steps}", "device=cpu"]


def _log(given: LargeOptions, scale: int) -> Path:
    log = files.path_of(given.work) / f"{given.size}-{scale}.parquet"
    if not log.exists():
        measured(["synth", f"out={log}", f"size={given.size}", f"scale={scale}"], given)
    return log


def main(arguments: list[str]) -> None:
    modes = {"memory": memory, "speed": speed, "update": update}
    if not arguments or {"-h", "--help"} & {*arguments}:
        print(f"{__doc__}\nOptions:\n{options.describe(LargeOptions)}")
    elif arguments[0] not in modes:
        raise UserError(f"begin with {', '.join(modes)}, not {arguments[0]!r}")
    else:
        modes[arguments[0]](options.build(LargeOptions, options.split_arguments(arguments[1:])))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (UserError, OSError) as error:
        sys.exit(f"large: {error}")
