"""Accuracy at a batch that feeds 64 GPUs, against the default batch's.

    python -m benchmarks.accuracy.large_batch LOG [TRAIN OPTION ...] [--method invcf] [--seeds 1] [--factors 1 2 3]

The large batch is trained at each multiple of the method's rate. Points that the record has are not trained again.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import records
from distrib import options
from distrib.commands.train_options import train_options
from distrib.jobs.train import train

NAME = "large_batch"


def measure(given: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        run = train(train_options(given | {"out": f"{folder}/run", "refit": False}))
        return {
            "batch_size": run.options.train.batch_size,
            "rate": run.options.flat()["method.rate"],
            "epochs": run.metrics["train"]["chosen_epoch"],
            **{split: run.metrics[split]["ndcg@20"] for split in ("valid", "test")},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log")
    parser.add_argument("--method", default="invcf")
    parser.add_argument("--batch", type=int, default=65536)
    parser.add_argument("--factors", type=float, nargs="+", default=[1])
    parser.add_argument("--seeds", type=int, default=1)
    arguments, extra = parser.parse_known_args()
    job = {"data": arguments.log, "method": arguments.method} | options.split_arguments(extra)
    rate, large = train_options(job).flat()["method.rate"], {"train.batch_size": arguments.batch}
    points: dict[str, dict[str, Any]] = {"default batch": {}}
    for factor in arguments.factors:
        points[f"{arguments.batch} at {factor:g} × the rate"] = large | {"method.rate": rate * factor}
    for seed in range(arguments.seeds):
        for label, point in points.items():
            key = ", ".join([Path(arguments.log).name, arguments.method, *extra, f"seed {seed}", label])
            if key not in records.load(NAME):
                measured = measure(job | point | {"seed": seed})
                records.save(NAME, records.load(NAME) | {key: measured})
            print(key, records.load(NAME)[key], flush=True)


if __name__ == "__main__":
    main()
