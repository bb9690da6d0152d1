"""The evidence for `robust`. Finished runs are kept in the work folder, so a command that is cut off goes on.

Examples:
  python -m benchmarks.robust longtail work tencent.parquet
  python -m benchmarks.robust temporal work ciao.csv ml-latest-small.csv movietweetings.dat
  python -m benchmarks.robust ablation work tencent.parquet yahoo ciao.csv movietweetings.dat
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measure, peers
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.evaluation.scoring import score_split
from distrib.evaluation.selection import SelectOptions, Validation
from distrib.evaluation.truth import Truth
from distrib.ranking.ranker import Ranker
from distrib.runs.run import Run

NDCG, SEEDS = "ndcg@20", 3
ABLATIONS: dict[str, dict[str, Any]] = {
    "robust": {},
    "no graph averaging": {"method.hops": 0},
    "uniform negatives": {"method.negative_power": 0},
    "no dial": {"select.dial": False, "select.default_dial": 0},
    "unshifted selection": {"select.shift": "none"},
}


def longtail(work: Path, logs: list[Path]) -> Iterator[str]:
    dataset = _dataset(work, logs[0])
    tests, means = dataset.splits[2:], {}
    yield _header("Test NDCG@20, mean (range) of 3 seeds", *tests, "Mean")
    for name, settings in (("robust", {}), ("invcf", {"experiment": "tencent_invcf_mf"})):
        runs = [_run(dataset, name, settings, seed) for seed in range(SEEDS)]
        scores = np.array([[run.metrics[test][NDCG] for test in tests] for run in runs])
        scores = np.column_stack([scores, scores.mean(1)])
        means[name] = scores.mean(0)
        yield _row(name, *(f"{each.mean():.4f} ({each.min():.4f}–{each.max():.4f})" for each in scores.T))
    yield _row("robust's gain", *(f"{gain - 1:+.0%}" for gain in means["robust"] / means["invcf"]))


def temporal(work: Path, logs: list[Path]) -> Iterator[str]:
    yield _header("Test NDCG@20", "Method", "Users", "All users", "Warm users", "Warm only")
    warm = []
    for log in logs:
        dataset = _dataset(work, log)
        runs = {name: _run(dataset, name, {"method": name}) for name in ("robust", "invcf", "tide")}
        scores = {name: run.metrics["test"] for name, run in runs.items()}
        scores["popular"] = runs["robust"].metrics["popular"]["test"]
        scores["implicit ALS"] = _tuned_als(dataset, runs["robust"].manifest.half_life)
        for name, each in scores.items():
            yield _row(log.stem, name, *(cell for part in (each, each["warm"]) for cell in _cells(part)))
        warm.append([scores[name]["warm"][NDCG] for name in ("robust", "popular")])
    ours, popular = np.array(warm).T
    yield f"\nWarm users, robust over popular: {', '.join(f'{gain - 1:+.1%}' for gain in ours / popular)}."
    yield f"Mean of those gains: {np.mean(ours / popular) - 1:+.1%}."
    yield f"Gain of the mean scores: {ours.sum() / popular.sum() - 1:+.1%}."


def ablation(work: Path, logs: list[Path]) -> Iterator[str]:
    """Every variant is judged alike, by the validation score that `robust` selects on."""
    datasets = [_dataset(work, log) for log in logs]
    yield _header("Validation NDCG@20", *(log.stem for log in logs))
    for name, settings in ABLATIONS.items():
        cells = []
        for dataset in datasets:
            validation = Validation(History(dataset, ["train"]), SelectOptions(shift="mean"))
            is_default = {"select.shift": not validation.is_reweighted, "method.negative_power": not dataset.has_times}
            if any(is_default.get(key) for key in settings):
                cells.append("does not apply")
                continue
            run = _run(dataset, name, settings)
            cells.append(f"{validation.judge(Ranker(run.scorer('held_out', measure.CPU)), run.dial).score:.4f}")
        yield _row(name, *cells)


def _dataset(work: Path, log: Path) -> Dataset:
    split = "longtail" if log.stem == "tencent" else None
    return measure.prepared(log, work / log.stem / "dataset", split=split)


def _run(dataset: Dataset, name: str, settings: dict[str, Any], seed: int = 0) -> Run:
    """Untuned, but stopped by epoch 30."""
    out = dataset.path.with_name(f"{name.replace(' ', '-')}-{seed}")
    return measure.trained(dataset, out, settings | {"seed": seed, "train.max_epochs": 30, "checkpoint.keep": 1})


def _tuned_als(dataset: Dataset, half_life: float | None) -> dict[str, Any]:
    history, prefix = History(dataset, ["train"]), dataset.path.with_name("als")
    validation, candidates = Validation(history, SelectOptions()), []
    for alpha, penalty in itertools.product([1, 5, 20], [3, 30, 200]):
        settings = {"alpha": alpha, "regularization": penalty, "iterations": 10}
        peers.run("implicit", "fit", history, kind="als", settings=settings, save_to=str(prefix), save_every=10)
        ranker = measure.ranker_of(Path(f"{prefix}-10.npz"), history, half_life)
        candidates.append((validation.judge(ranker, 0).score, ranker))
    return score_split(max(candidates, key=lambda candidate: candidate[0])[1], Truth(dataset, "test"), [20])


def _cells(scores: dict[str, Any]) -> tuple[str, str]:
    return f"{scores['users']:,}", f"{scores[NDCG]:.4f} ± {scores['intervals'][NDCG][1] - scores[NDCG]:.4f}"


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _header(*cells: str) -> str:
    return f"{_row(*cells)}\n{'|---' * len(cells)}|"


def main() -> None:
    parts = {part.__name__: part for part in (longtail, temporal, ablation)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("work", type=Path)
    parser.add_argument("logs", type=Path, nargs="+")
    arguments = parser.parse_args()
    for line in parts[arguments.part](arguments.work.absolute(), arguments.logs):
        print(line, flush=True)


if __name__ == "__main__":
    main()
