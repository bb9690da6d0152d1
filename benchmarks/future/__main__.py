"""The default method on the future test, untuned, against the best peer; and what each of its parts adds.

Usage: python -m benchmarks.future {targets,ablation} LOGS_FOLDER [--seeds 3] [--logs ciao] [--tasks repeats]
    [--without order trend]

`targets` scores the last tenth of each log. `ablation` scores the tenth before, where the design was chosen. Results
are added to benchmarks/results/future.json.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import records
from benchmarks.future.cut import LOGS, TASKS, cut
from benchmarks.future.running import fit, ndcg

RECORD = "future"
WITHOUT = ("taste", "order", "near", "follows", "trend", "trend.users,trend.users.slow", "habit")


def measure(folder: Path, log: str, variants: dict[str, list[str]], seeds: int, earlier: int, asked: list[str]) -> None:
    """Records "VARIANT: TASK LOG". Returning users and visitors are served by one run."""
    for tasks, given in ((["returning", "visitors"], []), (["repeats"], ["repeats=true"])):
        periods = {task: cut(folder, log, task, earlier) for task in tasks if task in asked and log in TASKS[task]}
        for variant, arguments in variants.items() if periods else ():
            if variant == "no habit" and not given:
                continue
            scores: dict[str, list[float]] = {task: [] for task in periods}
            started = time.perf_counter()
            for seed in range(seeds):
                with tempfile.TemporaryDirectory() as work:
                    run = fit(next(iter(periods.values())).past, [*given, *arguments, f"seed={seed}"], Path(work))
                    for task, period in periods.items():
                        scores[task].append(ndcg(run, period))
            seconds = (time.perf_counter() - started) / seeds
            found = {f"{variant}: {task} {log}": {"ndcg": own, "seconds": seconds} for task, own in scores.items()}
            records.save(RECORD, records.load(RECORD) | found)


def table(variant: str, bars: dict[str, float]) -> str:
    """Each mean score beside its share of the bar, and by task the geometric mean of those shares."""
    figures, lines = records.load(RECORD), []
    for task, logs in TASKS.items():
        names = [log for log in logs if f"{variant}: {task} {log}" in figures and f"{task} {log}" in bars]
        scores = np.array([np.mean(figures[f"{variant}: {task} {log}"]["ndcg"]) for log in names])
        shares = scores / [bars[f"{task} {log}"] for log in names]
        cells = [f"{log} {score:.4f} ({share:.3f})" for log, score, share in zip(names, scores, shares, strict=True)]
        lines += [f"{variant}, {task}: {np.exp(np.log(shares).mean()):.3f}; {', '.join(cells)}"] if names else []
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["targets", "ablation"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--logs", nargs="*", default=LOGS)
    parser.add_argument("--tasks", nargs="*", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--without", nargs="*", default=WITHOUT)
    given = parser.parse_args()
    ablations = {"whole": [], **{f"no {names}": [f"method.without=[{names}]"] for names in given.without}}
    variants = ablations if given.part == "ablation" else {"default": []}
    for log in given.logs:
        measure(given.folder, log, variants, given.seeds, int(given.part == "ablation"), given.tasks)
    bars: dict[str, float] = {}
    if given.part == "ablation":
        whole = {key.removeprefix("whole: "): each for key, each in records.load(RECORD).items() if "whole" in key}
        bars = {key: np.mean(each["ndcg"]) for key, each in whole.items()}
    else:
        for key, peer in (records.load("future_peers_quoted") | records.load("future_peers")).items():
            case = key.rpartition(" ")[0]
            bars[case] = max(bars.get(case, 0), peer["ndcg"])
    print("\n".join(table(variant, bars) for variant in variants))


if __name__ == "__main__":
    main()
