"""`update` against training anew: one update with the period's last tenth, and ten updates in a row.

    python -m benchmarks.update LOG [--score test|valid] [--seeds N] [--chain-share X] [TRAIN OPTION ...]

The log is cut 8:1:1 by time. The training period is all that comes before the scored split. Every model is made by
`popshift train` or `popshift update` with their defaults, and its `recommend` lists are scored by `evaluate`. Times are
whole commands in one warm process: reading the log, training, and for `train` its early stopping, scores and refit.
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib import cli, console, files
from distrib.data.dataset import Dataset
from distrib.evaluation.truth import Truth
from distrib.runs.run import Run

CHAIN = 10


def popshift(command: str, *arguments: str, **options: Any) -> float:
    """Runs it quietly, and returns its seconds."""
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        cli.dispatch([command, *arguments, *(f"{key}={value}" for key, value in options.items())])
    return time.perf_counter() - start


class Bench:
    def __init__(self, log: str, split: str, folder: Path) -> None:
        self.split, self.folder = split, folder
        popshift("prepare", input=log, out=folder / "dataset", split="temporal")
        popshift("splits", data=folder / "dataset", out=folder / "splits")
        self.dataset = dataset = Dataset(folder / "dataset")
        parts = [pq.read_table(folder / "splits" / f"{name}.parquet") for name in dataset.known_before(split)]
        self.period = pa.concat_tables(parts).drop_columns("liked")
        users = dataset.ids("user").take(Truth(dataset, split).users())
        (folder / "users.txt").write_text("".join(f"{user}\n" for user in users.to_pylist()), encoding="utf-8")

    def log(self, start: float, stop: float) -> Path:
        """That part of the training period, by rows."""
        path, count = self.folder / f"log-{start:.3f}-{stop:.3f}.parquet", len(self.period)
        if not path.exists():
            pq.write_table(self.period[round(start * count) : round(stop * count)], path)
        return path

    def train(self, stop: float, out: Path, arguments: list[str]) -> float:
        if (min_rating := self.dataset.manifest["min_rating"]) is not None:
            arguments = [f"min_rating={min_rating}", *arguments]
        return popshift("train", *arguments, data=self.log(0, stop), out=out)

    def ndcg(self, run: Path, with_dial: bool) -> float:
        """Without its dial a run is judged on its vectors, where recent counts cannot hide a stale model."""
        lists, metrics = self.folder / "lists.parquet", self.folder / "metrics.json"
        popularity = 0 if with_dial else -Run(run).dial
        popshift(
            "recommend", run=run, out=lists, users=self.folder / "users.txt", popularity=popularity, overwrite=True
        )
        popshift("evaluate", data=self.dataset.path, recommendations=lists, out=metrics, overwrite=True)
        return files.read_json(metrics)[self.split]["ndcg@20"]


def measure(bench: Bench, folder: Path, chain_share: float, arguments: list[str]) -> dict[str, list[float]]:
    """By model: NDCG@20 with and without the dial, and the command's seconds."""
    results = {}

    def record(label: str, run: Path, seconds: float) -> None:
        ndcgs = [bench.ndcg(run, True), bench.ndcg(run, False)] if Run(run).dial else [bench.ndcg(run, True)] * 2
        results[label] = [*ndcgs, seconds]

    bench.train(0.9, folder / "old", arguments)
    record("trained anew", folder / "anew", bench.train(1, folder / "anew", arguments))
    record("not updated", folder / "old", np.nan)
    seconds = popshift("update", run=folder / "old", input=bench.log(0.9, 1), out=folder / "updated")
    record("one update", folder / "updated", seconds)
    run, cuts, times = folder / "old", np.linspace(1 - chain_share, 1, CHAIN + 1), []
    if chain_share != 0.1:
        bench.train(cuts[0], run := folder / "older", arguments)
    for link in range(CHAIN):
        times.append(popshift("update", run=run, input=bench.log(*cuts[link : link + 2]), out=folder / f"link-{link}"))
        run = folder / f"link-{link}"
    record(f"{CHAIN} updates over the last {chain_share:.0%} (time: each)", run, float(np.mean(times)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log")
    parser.add_argument("--score", choices=("test", "valid"), default="test")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--chain-share", type=float, default=0.1, help="the part of the period that ten updates add")
    given, arguments = parser.parse_known_args()
    figures = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(given.log, given.score, Path(scratch))
        for seed in range(given.seeds):
            folder = Path(scratch) / f"seed-{seed}"
            for label, values in measure(bench, folder, given.chain_share, [f"seed={seed}", *arguments]).items():
                figures[label].append(values)
    means = {label: np.mean(values, axis=0) for label, values in figures.items()}
    rows = []
    for label, values in means.items():
        cells = zip(values, values / means["trained anew"], (4, 4, 1), strict=True)
        rows.append([label, *("-" if np.isnan(x) else f"{x:.{digits}f} ({share:.1%})" for x, share, digits in cells)])
    print(f"{len(bench.period):,} rows, scored on {given.score}, mean of {given.seeds} seed(s)")
    print(console.table(["", "NDCG@20", "Without the dial", "Seconds"], rows))


if __name__ == "__main__":
    main()
