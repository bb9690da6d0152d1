"""One rank of a whole `train`, which books its CPU time by phase. It reads FOLDER/job.json and writes FOLDER/RANK.json.

The time and memory are what the job adds to a process that has imported its large libraries.
"""

import functools
import json
import os
import pkgutil
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba  # noqa: F401
import pyarrow  # noqa: F401
import torch  # noqa: F401

from benchmarks.scaling.launch import keep_to_threads

# A phase is the time inside these functions, less that of any other phase inside them.
PHASES = {
    "starting": [],
    "baselines": [f"distrib.evaluation.baselines:Baselines.{name}" for name in ("validated", "after")],
    "counting": [f"distrib.models.signals.cooccurrence:{name}" for name in ("count_all", "count_last_split")],
    "tables": ["distrib.training.loop:Loop._resume"],
    "steps": ["distrib.training.loop:Loop._train"],
    "saving": ["distrib.training.loop:Loop._save", "distrib.training.checkpoints:Checkpoints.publish"],
    "weights": ["distrib.jobs.walk:Walk._calibrate"],
    "scoring": ["distrib.evaluation.results:score_model", "distrib.evaluation.selection:Validation.judge"],
    "other": ["distrib.jobs.train:_complete"],
}
_SAMPLE_SECONDS = 0.1


class Costs:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.peaks = {"anonymous": 0, "shared": 0}
        self._phase, self._since, self._idle = "starting", time.process_time(), _memory()
        self._transport: dict[str, float] = {}
        threading.Thread(target=self._watch, daemon=True).start()

    def begin(self, phase: str) -> str:
        """Returns the phase that ends."""
        now, ended = time.process_time(), self._phase
        self.seconds[ended] += now - self._since
        self._phase, self._since = phase, now
        return ended

    def booking(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def booked(*arguments: Any, **keywords: Any) -> Any:
            interrupted = self.begin(phase)
            try:
                return function(*arguments, **keywords)
            finally:
                self.begin(interrupted)
                self._note_transport()

        return booked

    @property
    def transport(self) -> float:
        """The CPU seconds of gloo's and NCCL's own threads, which the phases include."""
        return sum(self._transport.values())

    def _note_transport(self) -> None:
        for task in Path("/proc/self/task").iterdir():
            with suppress(OSError):
                if any(name in (task / "comm").read_text().lower() for name in ("gloo", "nccl")):
                    self._transport[task.name] = int((task / "schedstat").read_text().split()[0]) / 1e9

    def _watch(self) -> None:
        while True:
            self.peaks = {name: max(self.peaks[name], size - self._idle[name]) for name, size in _memory().items()}
            time.sleep(_SAMPLE_SECONDS)


def _memory() -> dict[str, int]:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if "Rss" in line)
    return {
        name: 1024 * int(status[key].split()[0]) for name, key in [("anonymous", "RssAnon"), ("shared", "RssShmem")]
    }


def main(folder: Path) -> None:
    costs, started = Costs(), time.monotonic()
    for phase, names in PHASES.items():
        for name in names:
            path, _, attribute = name.replace(":", ".").rpartition(".")
            owner = pkgutil.resolve_name(path)
            setattr(owner, attribute, costs.booking(phase, getattr(owner, attribute)))
    train = json.loads((folder / "job.json").read_text())["train"]
    pkgutil.resolve_name("distrib.cli:dispatch")(["train", *train, f"out={folder / 'run'}"])
    costs.begin("other")
    figures = {f"{phase}_s": costs.seconds[phase] for phase in PHASES} | {"transport_s": costs.transport}
    figures |= {"cpu_s": sum(costs.seconds.values()), "wall_s": time.monotonic() - started}
    figures |= {f"{name}_mb": size / 1e6 for name, size in costs.peaks.items()}
    (folder / f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    keep_to_threads()
    main(Path(sys.argv[1]))
