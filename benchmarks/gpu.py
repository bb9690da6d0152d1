"""Every GPU check and benchmark, stopped after 8 minutes. It writes benchmarks/results/gpu.json as it goes.

Examples:
  python -m benchmarks.gpu tencent.parquet
  python -m benchmarks.gpu --rehearse
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import measure, records
from benchmarks.speed import ranking
from distrib import files
from distrib.commands.printing import printing_events
from distrib.data.synth import SynthOptions, synth
from distrib.runs.run import Run

Figures = dict[str, Any]

LIMIT_SECONDS = 8 * 60
_CHECKS_SECONDS = 180
# A method, a batch size, and the rows a second to reach on one H100.
RATES: list[tuple[str, int, float | None]] = [("invcf", 4096, 10e6), ("robust", 8192, None), ("softmax", 4096, 20e6)]
RATES += [("tide", 8192, 25e6), ("bpr", 131072, 70e6)]
# At so many times Tencent's size, where the loader decodes the rows anew in each epoch.
LARGE_METHODS, _LARGE_SCALE = ["bpr", "robust"], 10
_ROWS_WITHOUT_TARGET = 10e6
WHOLE_COMMAND_SECONDS, USERS_A_SECOND = 25, 1e6
_ROOT = Path(__file__).parent.parent


class Suite:
    def __init__(self, arguments: argparse.Namespace, work: Path) -> None:
        self._arguments, self._work, self._deadline = arguments, work, time.monotonic() + LIMIT_SECONDS
        self._rehearses: bool = arguments.rehearse
        self._where = {"device": "cpu", "kernels": "tensor"} if self._rehearses else {"device": "cuda"}
        self._log = arguments.log.absolute() if arguments.log else self._synthetic(1)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def parts(self) -> Iterator[tuple[str, Callable[[], Figures]]]:
        """What matters most comes first."""
        yield "whole command", self._whole_command
        for case in RATES:
            yield case[0], partial(self._rates, *case)
            if case[0] in ("robust", "softmax"):
                yield f"{case[0]} top 20", partial(self._top_k, case[0])
        yield "checks", self._checks
        for method in LARGE_METHODS:
            yield f"{method} on a large log", partial(self._rates, method, 65536, None, _LARGE_SCALE)
        for number, command in enumerate(self._arguments.beside):
            yield f"beside {number + 1}", partial(self._run, shlex.split(command))

    def _checks(self) -> Figures:
        side_by_side = [] if self._rehearses else ["--numprocesses=8"]
        tests = ["tests/training/test_cuda.py", "tests/backbones/test_lightgcn.py"]
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", *side_by_side, *tests]
        return self._run(command, _CHECKS_SECONDS, cwd=_ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"})

    def _rates(self, method: str, batch_size: int, target: float | None, scale: int = 0) -> Figures:
        """With the loader, and without the time to capture and compile, which `seconds` includes."""
        log = self._synthetic(scale or 1) if scale or method == "tide" else self._log
        dataset, figures = measure.prepared(log, self._work / f"{log.name}-whole", split="none"), {}
        for name, compiles in {"captured": False, "compiled": not self._rehearses}.items():
            rows = (target or _ROWS_WITHOUT_TARGET) * (3 if compiles else 1)
            settings = self._settings(method, batch_size, rows) | {"train.compile": compiles}
            start = time.perf_counter()
            summary = measure.trained(dataset, self._work / f"{method}-{scale}-{name}", settings).metrics["train"]
            figures[name] = {"rows_per_second": summary["rows_per_second"], "seconds": time.perf_counter() - start}
        return {"batch_size": batch_size, "target": target, **figures}

    def _whole_command(self) -> Figures:
        settings = {"data": self._log} | self._where
        return self._train(Path(sys.executable), settings, "command") | {"target_seconds": WHOLE_COMMAND_SECONDS}

    def _top_k(self, method: str) -> Figures:
        run, kernels = Run(self._work / f"{method}-0-captured"), self._where.get("kernels", "auto")
        return {"users_per_second": ranking.rate(run, self._where["device"], kernels, None), "target": USERS_A_SECOND}

    def _synthetic(self, scale: int) -> Path:
        if not (log := self._work / f"synthetic-{scale}.parquet").exists():
            size, scale = ("demo", 1) if self._rehearses else ("tencent", scale)
            synth(SynthOptions(out=str(log), size=size, scale=scale))
        return log

    def _settings(self, method: str, batch_size: int, rows: float) -> dict[str, Any]:
        batch_size, steps = (256, 3) if self._rehearses else (batch_size, round(rows / batch_size))
        return {"method": method, "train.batch_size": batch_size, "train.max_steps": steps} | self._where

    def _train(self, python: Path, settings: dict[str, Any], name: str) -> Figures:
        out = Path(tempfile.mkdtemp(prefix=name, dir=self._work)) / "run"
        command = [
            str(python),
            "-m",
            "distrib",
            "train",
            f"out={out}",
            *(f"{key}={value}" for key, value in settings.items()),
        ]
        figures = self._run(command, cwd=self._work)
        if figures["status"] == 0:
            metrics = files.read_json(out / "metrics.json")
            figures["rows_per_second"] = metrics["train"]["rows_per_second"]
            figures["valid_ndcg@20"] = metrics.get("valid", {}).get("ndcg@20")
        return figures

    def _run(self, command: list[str], limit: float = LIMIT_SECONDS, **options: Any) -> Figures:
        start, timeout = time.perf_counter(), min(limit, self.seconds_left)
        finished = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=timeout, **options
        )
        lines = finished.stdout.replace(f"{self._work}/", "").splitlines()
        return {"status": finished.returncode, "seconds": time.perf_counter() - start, "output": lines[-40:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path, nargs="?", help="tencent.parquet; by default a synthetic log of its size")
    parser.add_argument("--only", nargs="+", metavar="PART", help="the names of the parts to run; by default all")
    parser.add_argument("--beside", action="append", default=[], help="any command, whose output joins the record")
    parser.add_argument("--rehearse", action="store_true", help="a tiny form on the CPU, with no record")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        sys.exit("There is no CUDA device; --rehearse runs a tiny form on the CPU.")
    record: Figures = {} if arguments.rehearse else {"gpu": torch.cuda.get_device_name(), "cuda": torch.version.cuda}
    failed = []
    with tempfile.TemporaryDirectory() as work, printing_events():
        suite = Suite(arguments, Path(work))
        for name, part in suite.parts():
            if arguments.only and name not in arguments.only:
                continue
            try:
                # A part that runs in this process cannot be cut short, and may take this long.
                record[name] = part() if suite.seconds_left > 45 else {"status": "out of time"}
            except Exception as error:  # the other parts still count
                record[name] = {"status": f"{type(error).__name__}: {error}"}
            failed += [name] if record[name].get("status") else []
            print(f"{name}: {json.dumps(record[name], indent=1)}", flush=True)
            if not arguments.rehearse:
                records.save("gpu", record)
    sys.exit(f"Failed or unfinished: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
