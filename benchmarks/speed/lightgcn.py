"""LightGCN's two forms with BPR, 2 layers and batch 1,024: their speed beside RecBole's, and their accuracy.

Examples:
  python -m benchmarks.speed.lightgcn speed tencent.parquet
  python -m benchmarks.speed.lightgcn accuracy tencent.parquet --device cuda --jobs 4
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import peers
from distrib import resources
from distrib.commands.train_options import train_options
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.data.preparation.prepare import PrepareOptions, prepare
from distrib.jobs.train import train

LAYERS, BATCH_SIZE = 2, 1024
TIMED_STEPS = {"exact": 100, "scalable": 1000}
SPEED_TARGETS = {"exact": 6, "scalable": 50}
ACCURACY_TARGET = 0.98

Settings = dict[str, Any]


def fit(dataset: Path, settings: Settings, label: str = "") -> dict[str, Any]:
    """The metrics of one `popshift train`."""

    def show(point: dict[str, Any]) -> None:
        if label and "valid" in point:
            print(label, "epoch {epoch}: valid {valid:.5f} after {seconds:.0f} s".format(**point), file=sys.stderr)

    shared = {"method": "bpr", "backbone": "lightgcn", "backbone.layers": LAYERS, "train.batch_size": BATCH_SIZE}
    with tempfile.TemporaryDirectory() as folder:
        places = {"data": dataset, "out": Path(folder) / "run", "refit": False}
        return train(train_options(shared | places | settings), show).metrics


def speed(dataset: Dataset, arguments: argparse.Namespace) -> Iterator[str]:
    history, config = History(dataset, ["train"]), {"n_layers": LAYERS}
    (peer,) = peers.run(
        "recbole", "rates", history, model="LightGCN", batch_sizes=[BATCH_SIZE], seconds=15, config=config
    )
    yield "| Trainer | Rows/s | Times RecBole | Target |\n|---|---|---|---|"
    yield f"| RecBole | {peer:,.0f} | | |"
    for form, steps in TIMED_STEPS.items():
        settings = {"backbone.form": form, "device": "cpu", "train.max_steps": steps, "train.patience": 0}
        rate = fit(dataset.path, settings)["train"]["rows_per_second"]
        yield f"| {form} | {rate:,.0f} | {rate / peer:.1f} | {SPEED_TARGETS[form]} |"


def accuracy(dataset: Dataset, arguments: argparse.Namespace) -> Iterator[str]:
    """Both forms get the same rates to try, and each keeps the rate and epoch that are best on valid."""
    cores = resources.cores_per_rank(arguments.jobs)
    shared = {"device": arguments.device, "seed": arguments.seed, "train.max_epochs": arguments.epochs}
    shared["train.workers"] = min(cores - 1, 3)
    forms: dict[str, Settings] = {"exact": {"backbone.form": "exact"}, "scalable": {"backbone.form": "scalable"}}
    for counts in arguments.neighbours:
        forms[f"scalable {counts}"] = forms["scalable"] | {"backbone.neighbours": [*map(int, counts.split(","))]}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, context, torch.set_num_threads, (cores,)) as pool:
        pending = {
            (form, rate): pool.submit(fit, dataset.path, shared | own | {"method.rate": rate}, f"{form}, rate {rate},")
            for form, own in forms.items()
            for rate in arguments.rates
        }
        runs = {case: future.result() for case, future in pending.items()}
    yield "| Form | Rate | Chosen epoch | Epochs run | Valid NDCG@20 | Test NDCG@20 |\n|---|---|---|---|---|---|"
    for (form, rate), metrics in runs.items():
        epochs = f"{metrics['train']['chosen_epoch']:g} | {metrics['train']['epochs']:g}"
        yield f"| {form} | {rate} | {epochs} | {metrics['valid']['ndcg@20']:.5f} | {metrics['test']['ndcg@20']:.5f} |"
    chosen = {form: max(arguments.rates, key=lambda rate: runs[form, rate]["valid"]["ndcg@20"]) for form in forms}
    scores = {form: runs[form, rate]["test"]["ndcg@20"] for form, rate in chosen.items()}
    for form in list(forms)[1:]:
        yield (
            f"\n{form} at rate {chosen[form]} has {scores[form] / scores['exact']:.1%} of the test NDCG@20 of exact at "
            f"rate {chosen['exact']}; the target is {ACCURACY_TARGET:.0%}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(required=True)
    timed = modes.add_parser("speed", help="rows/s on the CPU, beside RecBole")
    scored = modes.add_parser("accuracy", help="NDCG@20 of each form at its best rate")
    for mode, measure in ((timed, speed), (scored, accuracy)):
        mode.add_argument("data", type=Path, help="a log, or a prepared dataset")
        mode.set_defaults(measure=measure)
    scored.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    scored.add_argument("--rates", type=float, nargs="+", default=[0.03, 0.1], help="learning rates to try")
    scored.add_argument("--epochs", type=int, default=30, help="the limit of early stopping")
    scored.add_argument("--neighbours", nargs="+", default=[], help="further fan-outs to try, such as 16,2")
    scored.add_argument("--jobs", type=int, default=1, help="runs side by side")
    scored.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if (arguments.data / "manifest.json").exists():
            dataset = Dataset(arguments.data)
        else:
            dataset = prepare(PrepareOptions(input=str(arguments.data), out=str(Path(folder) / "dataset")))
        print(*arguments.measure(dataset, arguments), sep="\n")


if __name__ == "__main__":
    main()
