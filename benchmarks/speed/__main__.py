"""Training speed on the CPU, side by side with the textbook step, implicit and RecBole.

Run it on an idle machine. Each comparison replaces its own part of benchmarks/results/speed.json.

Examples:
  python -m benchmarks.speed tencent.parquet
  python -m benchmarks.speed tencent.parquet --only recbole time_to_accuracy
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import distrib  # noqa: F401  # before PyTorch, as in the command, for its OpenMP setting
from benchmarks import measure, peers, records
from benchmarks.speed import textbook
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.data.synth import SynthOptions, synth
from distrib.evaluation.selection import SelectOptions, Validation
from distrib.kernels import threads
from distrib.kernels.cpu import team
from distrib.runs.run import Run

Figures = dict[str, Any]

BATCH_SIZES = [1024, 8192, 32768, 131072]
# The best on the validation split of those that `--only tune_implicit` tries.
IMPLICIT_BPR = {"learning_rate": 0.15, "regularization": 0.01, "iterations": 100}
_TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


class Speed:
    """Each public function is one comparison. Rates are rows a second, with the loader."""

    def __init__(self, log: Path, work: Path, repeats: int, length: float) -> None:
        self._log, self._work, self._repeats, self._length = log, work, repeats, length

    def invcf(self) -> Figures:
        """At batch 1,024."""
        return self._race(
            popshift=lambda: self._rate("invcf", 1024, 800_000),
            textbook=lambda: textbook.rows_per_second(self._history(), 1024, 128, seconds=4 * self._length),
        )

    def bpr(self) -> Figures:
        """At our best batch size. implicit takes one row at a time."""
        rates = self._by_batch_size("bpr", self._whole())
        best = max(rates, key=rates.__getitem__)
        return {"by_batch_size": rates} | self._race(
            popshift=lambda: self._rate("bpr", best, 10_000_000),
            implicit=lambda: peers.run(
                "implicit", "bpr_rate", self._history(), iterations=max(1, int(5 * self._length))
            ),
        )

    def ranks(self) -> Figures:
        """InvCF at batch 8,192 in one process, and on two `ddp` ranks with half the cores each."""

        def on_two_ranks() -> float:
            settings = self._settings("invcf", 8192, 800_000) | {"parallel": "ddp", "refit": False}
            settings |= {"data": self._whole().path, "out": self._work / "ranks"}
            command = [sys.executable, *_TORCHRUN, "--nproc_per_node=2", "-m", "distrib", "train"]
            subprocess.run(
                [*command, *(f"{key}={value}" for key, value in settings.items())],
                env=os.environ | {"OMP_NUM_THREADS": str(max(1, team.size() // 2))},
                stdout=subprocess.DEVNULL,
                check=True,
            )
            return Run(self._work / "ranks").metrics["train"]["rows_per_second"]

        return self._race(one_process=lambda: self._rate("invcf", 8192, 800_000), two_ranks=on_two_ranks)

    def serial(self) -> Figures:
        """On one thread, the share of training that is outside the kernels that threads share. It bounds their gain."""
        run, seconds, figures = team.run, [], {}

        def timed(*arguments: Any) -> None:
            start = time.perf_counter()
            run(*arguments)
            seconds.append(time.perf_counter() - start)

        for method, size, rows in (("invcf", 1024, 400_000), ("invcf", 8192, 400_000), ("bpr", 131072, 5_000_000)):
            settings = self._settings(method, size, rows) | {"train.workers": 0}
            # The first run loads the kernels.
            self._rate(method, size, 1)
            seconds.clear()
            with threads.torch_threads(1), patch.object(team, "run", timed):
                summary = measure.trained(self._whole(), self._work / "run", settings).metrics["train"]
            share = 1 - sum(seconds) / summary["seconds"]
            figures[f"{method}, batch {size}"] = {"one_thread": summary["rows_per_second"], "serial_share": share}
        return figures

    def recbole(self) -> Figures:
        """Our BPR, and our TIDE on a synthetic log with times, against RecBole's BPR, each at its best batch size."""
        figures = {}
        for method, dataset in (("bpr", self._whole()), ("tide", self._synthetic())):
            history, seconds = History(dataset, ["train"]), 3 * self._length
            ours = self._by_batch_size(method, dataset)
            theirs = peers.run("recbole", "rates", history, model="BPR", batch_sizes=BATCH_SIZES, seconds=seconds)
            rates = {"popshift": ours, "recbole": dict(zip(BATCH_SIZES, theirs, strict=True))}
            figures[method] = rates | {"ratio": max(ours.values()) / max(theirs)}
        return figures

    def time_to_accuracy(self) -> Figures:
        """The first epoch that passes the best validation NDCG@20 of implicit's BPR, or else the best epoch."""
        figures = {"implicit": self._implicit_best(IMPLICIT_BPR)}
        for method, epochs in (("softmax", 6), ("bpr", 20)):
            settings = {"method": method, "train.epochs": epochs, "device": "cpu", "overwrite": True}
            curve = measure.trained(self._split(), self._work / "run", settings).metrics["train"]["curve"]
            passing = [point for point in curve if point["valid"] >= figures["implicit"]["valid"]]
            point = passing[0] if passing else max(curve, key=lambda point: point["valid"])
            figures[method] = {key: point[key] for key in ("valid", "epoch", "seconds")} | {"passes": bool(passing)}
        return figures

    def tune_implicit(self) -> Figures:
        return {
            f"rate {rate}, penalty {l2}": self._implicit_best(
                IMPLICIT_BPR | {"learning_rate": rate, "regularization": l2}
            )
            for rate in (0.05, 0.15)
            for l2 in (0.01, 0.001)
        }

    def _race(self, **rates: Callable[[], float]) -> Figures:
        """Two rates in turn, several times, since a shared machine's speed drifts. The ratio is the median one."""
        rounds = [[rate() for rate in rates.values()] for _ in range(self._repeats)]
        ratio = statistics.median(first / second for first, second in rounds)
        return dict(zip(rates, zip(*rounds, strict=True), strict=True)) | {"ratio": ratio}

    def _implicit_best(self, settings: dict[str, Any]) -> Figures:
        history, prefix = History(self._split(), ["train"]), self._work / "implicit"
        seconds = peers.run(
            "implicit", "fit", history, kind="bpr", settings=settings, save_to=str(prefix), save_every=10
        )
        validation, scores = Validation(history, SelectOptions()), {}
        for iteration in range(10, len(seconds) + 1, 10):
            vectors = Path(f"{prefix}-{iteration}.npz")
            scores[iteration] = validation.judge(measure.ranker_of(vectors, history), 0).score
            vectors.unlink()
        best = max(scores, key=scores.__getitem__)
        return {"valid": scores[best], "epoch": best, "seconds": seconds[best - 1]}

    def _by_batch_size(self, method: str, dataset: Dataset) -> dict[int, float]:
        return {size: self._rate(method, size, min(1000 * size, 4_000_000), dataset) for size in BATCH_SIZES}

    def _rate(self, method: str, batch_size: int, rows: int, dataset: Dataset | None = None) -> float:
        run = measure.trained(dataset or self._whole(), self._work / "run", self._settings(method, batch_size, rows))
        return run.metrics["train"]["rows_per_second"]

    def _settings(self, method: str, batch_size: int, rows: int) -> dict[str, Any]:
        steps = max(1, round(rows * self._length / batch_size))
        return {
            "method": method,
            "train.batch_size": batch_size,
            "train.max_steps": steps,
            "device": "cpu",
            "overwrite": True,
        }

    def _whole(self) -> Dataset:
        return measure.prepared(self._log, self._work / "whole", split="none")

    def _split(self) -> Dataset:
        return measure.prepared(self._log, self._work / "split")

    def _history(self) -> History:
        return History(self._whole(), ["train"])

    def _synthetic(self) -> Dataset:
        if not (log := self._work / "synthetic.parquet").exists():
            synth(SynthOptions(out=str(log), size="tencent"))
        return measure.prepared(log, self._work / "synthetic", split="none")


def main() -> None:
    usual = ["invcf", "bpr", "ranks", "serial"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path, help="a log without times, such as tencent.parquet")
    parser.add_argument(
        "--only", nargs="+", default=usual, choices=[*usual, "recbole", "time_to_accuracy", "tune_implicit"]
    )
    parser.add_argument("--work", type=Path, help="a folder that keeps the prepared datasets")
    parser.add_argument("--short", action="store_true", help="one brief round, with no record")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = (arguments.work or Path(scratch)).absolute()
        speed = Speed(arguments.log, work, *((1, 0.1) if arguments.short else (3, 1.0)))
        for name in arguments.only:
            figures = getattr(speed, name)()
            print(f"{name}: {json.dumps(figures)}", flush=True)
            if not arguments.short:
                records.save("speed", records.load("speed") | {name: figures})


if __name__ == "__main__":
    main()
