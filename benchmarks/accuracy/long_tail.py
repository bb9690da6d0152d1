"""The default method against InvCF on a log's long-tail split. Finished runs are kept in the work folder.

Usage: python -m benchmarks.accuracy.long_tail WORK LOG [--methods robust invcf] [--seeds 3]

InvCF gets the same choice under shift, with the popularity dial, and the best of its temperatures on validation.
Results are added to benchmarks/results/long_tail.json.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measure, records
from distrib.data.dataset import Dataset
from distrib.runs.run import Run

RECORD = "long_tail"
_INVCF = {"method": "invcf", "select.shift": "mean", "select.dial": True, "select.users": 5000, "train.patience": 3}
CANDIDATES: dict[str, list[dict[str, Any]]] = {
    "robust": [{}],
    "invcf": [_INVCF | {"method.temperature": each, "train.max_epochs": 30} for each in (0.15, 0.1)],
}


def scores(dataset: Dataset, method: str, seeds: int) -> dict[str, Any]:
    def trained(place: int, seed: int) -> Run:
        settings = CANDIDATES[method][place] | {"seed": seed, "checkpoint.keep": 1}
        return measure.trained(dataset, dataset.path.with_name(f"{method}-{place}-{seed}"), settings)

    validated = [trained(place, 0).metrics["train"]["chosen_score"] for place in range(len(CANDIDATES[method]))]
    best = int(np.argmax(validated))
    runs = [trained(best, seed).metrics for seed in range(seeds)]
    by_test = {test: [run[test]["ndcg@20"] for run in runs] for test in dataset.splits[2:]}
    chosen = {"settings": CANDIDATES[method][best], "validated": validated, "epoch": runs[0]["train"]["chosen_epoch"]}
    return by_test | {"mean": np.mean(list(by_test.values()))} | chosen


def recorded(work: Path, log: Path, method: str, seeds: int) -> dict[str, Any]:
    name = log.parent.name if log.stem == "train" else log.stem
    found = scores(measure.prepared(log, work / name / "dataset", split="longtail"), method, seeds)
    records.save(RECORD, records.load(RECORD) | {f"{name} {method}": found})
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("log", type=Path)
    parser.add_argument("--methods", nargs="+", default=list(CANDIDATES))
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    for method in given.methods:
        print(method, recorded(given.work, given.log, method, given.seeds), flush=True)


if __name__ == "__main__":
    main()
