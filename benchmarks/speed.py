"""Training and ranking speed, side by side with the textbook step, RecBole and implicit. Run it on an idle machine.

Examples:
  python -m benchmarks.speed tencent.parquet
  python -m benchmarks.speed tencent.parquet --only invcf top_k
  python -m benchmarks.speed tencent.parquet --only gpu
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measure, peers, textbook
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.data.synth import SynthOptions, synth
from distrib.evaluation.selection import SelectOptions, Validation
from distrib.ranking.ranker import Ranker, blocks

REPEATS = 3
BATCH_SIZES = [1024, 8192, 32768, 131072]
# The best on the validation split of those that `--only tune_implicit` tries.
IMPLICIT_BPR = {"learning_rate": 0.15, "regularization": 0.01, "iterations": 100}


class Speed:
    """Each public function yields the lines of one comparison."""

    def __init__(self, log: Path, work: Path) -> None:
        self._log, self._work = log, work

    def invcf(self) -> Iterator[str]:
        slow = textbook.rows_per_second(self._history(), 1024, 128, seconds=8)
        yield _ratio("InvCF, batch 1,024", self._rate(self._whole(), "invcf", 1024, 600), "textbook", slow)

    def tide(self) -> Iterator[str]:
        dataset = self._synthetic()
        (peer,) = peers.run("recbole", "rates", History(dataset, ["train"]), model="BPR", batch_sizes=[8192], seconds=5)
        yield _ratio("TIDE, batch 8,192", self._rate(dataset, "tide", 8192, 300), "RecBole's BPR", peer)

    def bpr(self) -> Iterator[str]:
        ours = [self._rate(self._whole(), "bpr", size, 4_000_000 // max(size, 4096)) for size in BATCH_SIZES]
        recbole = peers.run("recbole", "rates", self._history(), model="BPR", batch_sizes=BATCH_SIZES, seconds=3)
        for size, own, peer in zip(BATCH_SIZES, ours, recbole, strict=True):
            yield _ratio(f"BPR, batch {size:,}", own, "RecBole", peer)
        yield _ratio("BPR, best batch", max(ours), "RecBole at its best", max(recbole))
        yield _ratio(
            "BPR, best batch", max(ours), "implicit", peers.run("implicit", "bpr_rate", self._history(), iterations=8)
        )

    def top_k(self) -> Iterator[str]:
        run = measure.trained(self._whole(), self._work / "ranking", {"method": "softmax", "train.epochs": 1})
        scorer, users, rates = run.scorer("served", measure.CPU), np.arange(run.dataset.num_users), []
        for _ in range(REPEATS):
            start = time.perf_counter()
            ranker = Ranker(scorer)
            for block in blocks(len(users), 20):
                ranker.top(users[block], 20, ["train"])
            rates.append(len(users) / (time.perf_counter() - start))
        peer = peers.run("implicit", "top_k_rate", self._history(), k=20)
        yield _ratio("Top 20 for all users", statistics.median(rates), "implicit", peer, "users/s")

    def time_to_accuracy(self) -> Iterator[str]:
        score, iteration, seconds = self._implicit_best(IMPLICIT_BPR)
        yield f"implicit's BPR is best at iteration {iteration}: validation NDCG@20 {score:.4f} after {seconds:.1f} s"
        for method, epochs in (("softmax", 6), ("bpr", 20)):
            settings = {"method": method, "train.epochs": epochs, "device": "cpu", "overwrite": True}
            curve = measure.trained(self._split(), self._work / "run", settings).metrics["train"]["curve"]
            if point := next((point for point in curve if point["valid"] >= score), None):
                ours = point["seconds"]
                yield f"{method} passes it in epoch {point['epoch']}, after {ours:.1f} s: {ours / seconds:.2f}×"
            else:
                yield f"{method} reaches only {max(point['valid'] for point in curve):.4f} in {epochs} epochs"

    def tune_implicit(self) -> Iterator[str]:
        for rate, penalty in [(0.05, 0.01), (0.05, 0.001), (0.15, 0.01), (0.15, 0.001)]:
            settings = IMPLICIT_BPR | {"learning_rate": rate, "regularization": penalty}
            yield "{}: NDCG@20 {:.4f} at iteration {}".format(settings, *self._implicit_best(settings))

    def gpu(self) -> Iterator[str]:
        """The accuracy at each batch size is that of the best of 12 epochs, on the validation split."""
        synthetic = measure.prepared(self._synthetic_log(), self._work / "synthetic-split")
        for method, dataset, sizes in (
            ("invcf", self._split(), [4096, 16384]),
            ("tide", synthetic, [8192, 65536, 131072]),
        ):
            for size in sizes:
                settings = {"method": method, "train.batch_size": size, "train.epochs": 12, "overwrite": True}
                summary = measure.trained(dataset, self._work / "run", settings | {"device": "cuda"}).metrics["train"]
                rate, score = summary["rows_per_second"], summary["chosen_score"]
                yield f"{method}, batch {size:,}: {rate:,.0f} rows/s, NDCG@20 {score:.4f}"

    def _implicit_best(self, settings: dict[str, Any]) -> tuple[float, int, float]:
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
        return scores[best], best, seconds[best - 1]

    def _rate(self, dataset: Dataset, method: str, batch_size: int, steps: int) -> float:
        settings = {"method": method, "train.batch_size": batch_size, "train.max_steps": steps, "device": "cpu"}
        runs = (measure.trained(dataset, self._work / "run", settings | {"overwrite": True}) for _ in range(REPEATS))
        return statistics.median(run.metrics["train"]["rows_per_second"] for run in runs)

    def _whole(self) -> Dataset:
        return measure.prepared(self._log, self._work / "whole", split="none")

    def _split(self) -> Dataset:
        return measure.prepared(self._log, self._work / "split")

    def _history(self) -> History:
        return History(self._whole(), ["train"])

    def _synthetic_log(self) -> Path:
        if not (log := self._work / "synthetic.parquet").exists():
            synth(SynthOptions(out=str(log), size="tencent"))
        return log

    def _synthetic(self) -> Dataset:
        return measure.prepared(self._synthetic_log(), self._work / "synthetic", split="none")


def _ratio(what: str, ours: float, peer: str, theirs: float, unit: str = "rows/s") -> str:
    return f"{what}: {ours:,.0f} {unit}; {peer}: {theirs:,.0f}; {ours / theirs:.2f}×"


def main() -> None:
    usual = ["invcf", "tide", "bpr", "top_k", "time_to_accuracy"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path, help="a log without times, such as tencent.parquet")
    parser.add_argument("--only", nargs="+", default=usual, choices=[*usual, "tune_implicit", "gpu"])
    parser.add_argument("--work", type=Path, help="a folder that keeps the prepared datasets")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        speed = Speed(arguments.log, (arguments.work or Path(scratch)).absolute())
        for name in arguments.only:
            for line in getattr(speed, name)():
                print(line, flush=True)


if __name__ == "__main__":
    main()
