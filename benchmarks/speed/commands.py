"""Times each command and each Python call from a fresh process, and shows where the wall time goes.

Usage: python -m benchmarks.speed.commands LOG… [--only train recommend] [--cold] [--repeats 3] [--against PYTHON]

A log is a file with times, or `synth:SCALE` for that multiple of the synthetic log of Tencent's size. Cold runs come
first, in order, with no kernel compiled yet, as after installing. --against times another installation beside this one.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import records
from distrib import files
from distrib.console import table
from distrib.data.preparation.prepare import prepare
from distrib.data.preparation.split_files import write_splits
from distrib.data.prepare_options import PrepareOptions
from distrib.data.synth import SynthOptions, synth

RECORD = "commands"
_STOPWATCH = Path(__file__).with_name("stopwatch.py")
_DAY_SHARE = 0.002
_COMMANDS = {
    "train": "train data=LOG out=run",
    "recommend": "recommend run=run out=top.parquet",
    "export": "export run=run out=vectors",
    "evaluate": "evaluate run=run",
    "report": "report runs=[run] out=report.html",
    "prepare": "prepare input=LOG out=dataset",
    "backtest": "backtest data=LOG out=backtest periods=8",
    "update": "update run=../before input=DAY out=next",
}
_CALLS = {
    "distrib.train": "distrib.train(LOG, 'called')",
    "recommend_many": "distrib.load('run').recommend_many()",
    "recommend one": "distrib.load('run').recommend('1')",
    "distrib.export": "distrib.export('run', 'exported')",
    "distrib.evaluate": "distrib.evaluate('run')",
    "distrib.prepare": "distrib.prepare(LOG, 'prepared')",
    "distrib.backtest": "distrib.backtest(LOG, 'tested')",
    "distrib.update": "distrib.update('../before', DAY, 'updated')",
}
# What no ranking command can do without.
_FLOOR = {"libraries": "import os, numba, pyarrow.parquet, torch; os._exit(0)"}


def code_of(job: str, log: Path, day: Path) -> str:
    if job in _COMMANDS:
        words = [word.replace("=LOG", f"={log}").replace("=DAY", f"={day}") for word in _COMMANDS[job].split()]
        return f"from distrib.cli import main; main({words!r})"
    return _FLOOR.get(job) or f"import distrib; LOG, DAY = {str(log)!r}, {str(day)!r}; {_CALLS[job]}"


def timed(python: str, code: str, folder: Path, cache: Path | None, repeats: int = 0) -> dict[str, Any]:
    """One run under the stopwatch gives the parts. Its thread slows that run, so any `repeats` give the time.

    Each starts without what the others wrote, compiled kernels included.
    """
    shares, environment = folder / "shares.json", os.environ | ({"NUMBA_CACHE_DIR": str(cache)} if cache else {})
    shares.write_text("{}")

    def present() -> set[Path]:
        return {*folder.iterdir(), *(cache.glob("*/*") if cache else ())}

    seconds, before = [], present()
    for arguments in [[str(_STOPWATCH), str(shares), code], *[["-c", code]] * repeats]:
        for written in present() - before:
            files.remove(written)
        started = time.perf_counter()
        ended = subprocess.run([python, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
        seconds.append(time.perf_counter() - started)
        if ended.returncode:
            return {"error": ended.stderr.strip().splitlines()[-1]}
    return {"seconds": round(statistics.median(seconds[1:] or seconds), 2), "parts": json.loads(shares.read_text())}


def cut_last_day(log: Path, folder: Path) -> None:
    """Writes past.parquet and day.parquet."""
    write_splits(prepare(PrepareOptions(input=str(log), out=str(folder / "all"), split="none")), folder / "rows", False)
    rows = pq.read_table(folder / "rows" / "train.parquet").drop_columns("liked")
    is_late = pc.field("timestamp") > rows["timestamp"][int(len(rows) * (1 - _DAY_SHARE))]
    pq.write_table(rows.filter(~is_late), folder / "past.parquet")
    pq.write_table(rows.filter(is_late), folder / "day.parquet")


def measure(
    log: Path, jobs: list[str], python: str, states: list[str], folder: Path, cache: Path | None, repeats: int
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    day = folder / "day.parquet"
    for state in states:
        (work := folder / state).mkdir()
        for job in jobs:
            if job.endswith("update") and not (folder / "before").exists():
                cut_last_day(log, folder)
                timed(python, "import distrib; distrib.train('past.parquet', 'before')", folder, cache)
            found[f"{job}, {state}"] = timed(python, code_of(job, log, day), work, cache, repeats)
        shutil.rmtree(work)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", nargs="+")
    parser.add_argument("--only", nargs="+", default=[*_COMMANDS, *_CALLS, *_FLOOR])
    parser.add_argument("--cold", action="store_true", help="also time the first log with nothing compiled")
    parser.add_argument("--against", help="the Python of another installation")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each job, of which the median counts")
    parser.add_argument("--train", nargs="+", default=[], help="more options for the train command")
    given = parser.parse_args()
    _COMMANDS["train"] = " ".join([_COMMANDS["train"], *given.train])
    pythons = {"this": sys.executable} | ({"against": given.against} if given.against else {})
    with tempfile.TemporaryDirectory() as scratch:
        for number, name in enumerate(given.logs):
            log, states = Path(name).resolve(), ["cold", "warm"] if given.cold and not number else ["warm"]
            if name.startswith("synth:"):
                log = Path(scratch) / f"{number}.parquet"
                synth(SynthOptions(out=str(log), size="tencent", scale=int(name.removeprefix("synth:"))))
            for which, python in pythons.items():
                (folder := Path(scratch) / f"{number}-{which}").mkdir()
                cache = Path(scratch) / which if given.cold else None
                found = measure(log, given.only, python, states, folder, cache, given.repeats)
                shutil.rmtree(folder)
                figures, key = records.load(RECORD), f"{Path(name).name}, {which}"
                records.save(RECORD, figures | {key: figures.get(key, {}) | found})
                print(table([key, "Seconds", "Of which"], [_row(job, each) for job, each in found.items()]), flush=True)


def _row(job: str, result: dict[str, Any]) -> list[str]:
    parts = ", ".join(f"{part} {seconds:.1f}" for part, seconds in list(result.get("parts", {}).items())[:5])
    return [job, str(result.get("seconds", "failed")), result.get("error", parts)]


if __name__ == "__main__":
    main()
