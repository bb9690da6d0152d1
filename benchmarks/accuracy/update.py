"""The walk's served model against a refit from nothing, on the future test.

Usage: python -m benchmarks.accuracy.update LOGS_FOLDER [TRAIN OPTION ...] [--logs ciao]
       [--seeds N] [--nights N] [--earlier 1]

Both get the same past. The refit trains on all of it for as many epochs as the walk's fit chose, and ranks with the
walk's dial, half-life and calibration, so only the tables differ. With --nights, a third model is trained on nine
tenths of the past and takes the rest in that many updates.
"""

import argparse
import dataclasses
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import distrib
from benchmarks import records
from benchmarks.future import cut as future_cut
from distrib import console, options
from distrib.runs.run import Run


def refit(walked: Run, past: pd.DataFrame, out: Path, given: dict[str, Any]) -> Path:
    fixed = {"split": "none", "train.epochs": math.ceil(walked.chosen.epochs)}
    run = Run(distrib.train(past, out, options=given | walked.manifest.derived | fixed).path)
    served = dataclasses.replace(run.manifest.models["served"], weights=walked.manifest.models["served"].weights)
    run.update_manifest(models={"served": served}, dial=walked.dial, half_life=walked.manifest.half_life)
    return out


def nightly(past: pd.DataFrame, nights: int, out: Path, given: dict[str, Any]) -> Path:
    ends = np.linspace(0.9 * len(past), len(past), nights + 1).round().astype(int)
    distrib.train(past[: ends[0]], out / "0", options=given)
    for night in range(nights):
        distrib.update(out / str(night), past[ends[night] : ends[night + 1]], out / str(night + 1))
    return out / str(nights)


def compare(cut: future_cut.Cut, nights: int, given: dict[str, Any]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        distrib.train(cut.past, folder / "walk", options=given)
        runs = {"walk": folder / "walk", "refit": refit(Run(folder / "walk"), cut.past, folder / "refit", given)}
        if nights:
            runs["nights"] = nightly(cut.past, nights, folder / "nights", given)
        lists = {name: distrib.load(run).recommend_many(cut.users).to_pandas() for name, run in runs.items()}
    return {name: float(cut.ndcg(each).mean()) for name, each in lists.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--logs", nargs="+", choices=future_cut.LOGS, default=future_cut.LOGS)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--nights", type=int, default=0)
    parser.add_argument("--earlier", type=int, default=0, help="1 scores the period before, and records nothing")
    arguments, rest = parser.parse_known_args()
    given, figures, rows = options.split_arguments(rest), {}, []
    for log in arguments.logs:
        cut = future_cut.cut(arguments.folder, log, earlier=arguments.earlier)
        by_seed = pd.DataFrame(
            [compare(cut, arguments.nights, given | {"seed": seed}) for seed in range(arguments.seeds)]
        )
        figures[log], means = by_seed.to_dict("list"), by_seed.mean()
        rows.append([log, *(f"{mean:.4f} ({mean / means['refit']:.1%})" for mean in means)])
    print(console.table(["NDCG@20 (of the refit's)", *by_seed], rows))
    if not arguments.earlier and not given:
        records.save("update", records.load("update") | figures)


if __name__ == "__main__":
    main()
