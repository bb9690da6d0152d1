"""Accuracy at a batch that feeds 64 GPUs, against the default batch's.

    python -m benchmarks.scaling_batch LOG --method invcf [--factors 1 3] [--seeds 1] [TRAIN OPTION ...]

The large batch is trained at the rate that `train` derives for it, or with `--factors` at those multiples of the
method's own. Points that are in the record already are not trained again.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import records
from distrib import options
from distrib.commands.train_options import train_options
from distrib.training.train import train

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
    parser.add_argument("--factors", type=float, nargs="*")
    parser.add_argument("--seeds", type=int, default=1)
    arguments, extra = parser.parse_known_args()
    job = {"data": arguments.log, "method": arguments.method} | options.split_arguments(extra)
    rate, large = train_options(job).flat()["method.rate"], {"train.batch_size": arguments.batch}
    points = {"default batch": {}} | (
        {
            f"{arguments.batch} at {factor:g} × the rate": large | {"method.rate": rate * factor}
            for factor in arguments.factors
        }
        if arguments.factors
        else {f"{arguments.batch} at the derived rate": large}
    )
    for seed in range(arguments.seeds):
        for label, point in points.items():
            key = ", ".join([Path(arguments.log).name, arguments.method, *extra, f"seed {seed}", label])
            if key not in records.load(NAME):
                measured = measure(job | point | {"seed": seed})
                records.save(NAME, records.load(NAME) | {key: measured})
            print(key, records.load(NAME)[key], flush=True)


if __name__ == "__main__":
    main()
