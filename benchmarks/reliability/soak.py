"""Kills a training job again and again, and compares the model it ends with to an undisturbed job's.

    python -m benchmarks.reliability.soak [--kills 30] [--ranks 1 2 3] [--against N] [--seed 0] [TRAIN OPTION ...]

Each attempt is the same command on a number of ranks drawn from --ranks. Where that is always the undisturbed job's
number, the weights must be equal bit for bit. One rank is sent SIGKILL and the others follow, as when a node is lost.
The kill comes at a random time after a random mark: the command's start, a step, a save or an evaluation. Every rank
logs the rows of each step.
"""

import argparse
import functools
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import records
from distrib import cli
from distrib.data.history import History
from distrib.models.model import StepInputs
from distrib.parallel.placement import has_torchrec
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker
from distrib.runs.run import Run
from distrib.runs.share import Share
from distrib.runs.weights import StoredWeights
from distrib.training.learner import Learner

JOB = ["device=cpu", "method=invcf", "method.dim=16", "train.epochs=3", "train.batch_size=1024", "train.patience=5"]
JOB += ["checkpoint.every_steps=4"]
# Ranks are forked once everything is imported, which would otherwise be most of the time.
FORK = multiprocessing.get_context("fork")
# For each mark: what is called there, by which call the fuse is lit, and its longest delay in seconds.
MARKS: dict[str, tuple[Any, str, int, float]] = {
    "start-up": (cli, "dispatch", 1, 0.3),
    "step": (Learner, "step", 16, 0.02),
    "save": (Share, "write", 4, 0.005),
    "evaluation": (Ranker, "top", 1, 0.005),
}


def before_each_call(owner: Any, name: str, action: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def preceded(*arguments: Any, **keywords: Any) -> Any:
        action(*arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, preceded)


def run_rank(rank: int, environment: dict[str, Any], output: int, job: dict[str, Any]) -> None:
    def log_rows(learner: Learner, inputs: StepInputs) -> None:
        rows, real = inputs.rows, inputs.rows.weights > 0
        if real.any():
            pairs = (rows.users[real] << 32 | rows.items[real]).tolist()
            line = json.dumps([len(learner.model.history.splits), int(rows.epoch), rows.key, pairs])
            with open(f"{job['log']}.{rank}", "a") as log:
                print(line, file=log)

    def light_fuse(*arguments: Any) -> None:
        if next(calls) == job["call"]:
            fuse = threading.Timer(job["delay"], os.kill, (os.getpid(), signal.SIGKILL))
            fuse.daemon = True
            fuse.start()

    os.environ.update({key: str(value) for key, value in (environment | {"RANK": rank}).items()})
    sys.stdout = sys.stderr = os.fdopen(output, "w", buffering=1)
    calls = itertools.count(1)
    before_each_call(Learner, "step", log_rows)
    if job.get("victim") == rank:
        before_each_call(*MARKS[job["mark"]][:2], light_fuse)
    cli.main(job["command"])


def attempt(num_ranks: int, job: dict[str, Any]) -> tuple[int, str]:
    """Whether it was killed, and what it said."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": num_ranks, "LOCAL_WORLD_SIZE": num_ranks}
    with tempfile.TemporaryFile("w+") as output:
        ranks = [FORK.Process(target=run_rank, args=(rank, shared, output.fileno(), job)) for rank in range(num_ranks)]
        for rank in ranks:
            rank.start()
        while None in (codes := [rank.exitcode for rank in ranks]) and not any(codes):
            time.sleep(0.01)
        for rank in ranks:
            rank.kill()
            rank.join()
        output.seek(0)
        said = output.read()
    killed = "victim" in job and codes[job["victim"]] == -signal.SIGKILL
    if (any(codes) and not killed) or "Traceback" in said or "cannot be used" in said:
        sys.exit(f"An attempt failed by itself:\n{said}")
    return killed, said


def rows_by_epoch(logs: list[Path]) -> dict[tuple[int, int], Counter]:
    """The rows behind the final model: each step's, from the last attempt that made the step."""
    steps: dict[tuple[int, int, int], list[int]] = {}
    for log in logs:
        made: dict[Any, list[int]] = defaultdict(list)
        for part in log.parent.glob(f"{log.name}.*"):
            for line in part.read_text().split("\n")[:-1]:
                *step, pairs = json.loads(line)
                made[tuple(step)] += pairs
        steps |= made
    epochs: dict[tuple[int, int], Counter] = defaultdict(Counter)
    for (stage, epoch, _), pairs in steps.items():
        epochs[stage, epoch].update(pairs)
    return epochs


def largest_difference(left: Run, right: Run) -> float:
    world, largest = World(torch.device("cpu")), 0.0
    for role in ("held_out", "served"):
        ours, theirs = (StoredWeights(run.weights_path(role), world) for run in (left, right))
        for table, (num_rows, _) in ours.shapes.items():
            rows = np.arange(num_rows)
            largest = max(largest, (ours.read(table, rows) - theirs.read(table, rows)).abs().max().item())
    return largest


def soak(folder: Path, kills: int, rank_counts: list[int], against: int, seed: int, options: list[str]) -> bool:
    draw, marks = random.Random(seed), Counter[str]()
    logs: list[Path] = []

    def job(name: str) -> dict[str, Any]:
        logs.append(folder / f"rows{len(logs)}")
        return {"command": ["train", f"out={folder / name}", *JOB, *options], "log": str(logs[-1])}

    attempt(against, job("undisturbed"))
    while marks.total() < kills:
        num_ranks, mark = draw.choice(rank_counts), draw.choice(list(MARKS))
        *_, calls, delay = MARKS[mark]
        fuse = {"victim": draw.randrange(num_ranks), "call": draw.randint(1, calls), "delay": draw.uniform(0, delay)}
        killed, said = attempt(num_ranks, job("killed") | fuse | {"mark": mark})
        if not killed:
            sys.exit(f"The job finished after {marks.total()} kills; give it more train.epochs.")
        marks[mark] += 1
        resumed = [line for line in said.splitlines() if line.startswith("Resuming")]
        print(f"Kill {marks.total()}: {num_ranks} ranks, {mark}. {''.join(resumed[-1:])}", flush=True)
    attempt(draw.choice(rank_counts), job("killed"))

    expected, run = Run(folder / "undisturbed"), Run(folder / "killed")
    epochs, difference = rows_by_epoch(logs[1:]), largest_difference(run, expected)
    first_epoch = epochs[1, 0].total() == History(run.dataset, ["train"]).num_rows
    same_rows = first_epoch and epochs == rows_by_epoch(logs[:1])
    print(", ".join([f"{kills} kills", *(f"{count} at {mark}" for mark, count in marks.items())]) + ".")
    print("The last attempt had parallel={parallel} and {ranks} ranks.".format(**run.metrics["train"]))
    print(f"{len(epochs)} epochs, each with the undisturbed job's rows: {same_rows}.")
    print(f"Largest difference in a weight: {difference:.2g}.")
    figures = {"kills": dict(marks), "epochs": len(epochs), "same_rows": same_rows, "largest_difference": difference}
    records.save(f"soak_{'_'.join(map(str, rank_counts))}", figures)
    return same_rows and difference <= (0 if set(rank_counts) == {against} else 1e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--against", type=int, help="the undisturbed job's ranks; by default the fewest of --ranks")
    parser.add_argument("--seed", type=int, default=0)
    arguments, options = parser.parse_known_args()
    torch.set_num_threads(1)
    for module in ["distrib.jobs.train", "torch.utils.tensorboard", *["distrib.parallel.sharded"] * has_torchrec()]:
        importlib.import_module(module)
    gc.freeze()
    against = arguments.against or min(arguments.ranks)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not soak(Path(folder), arguments.kills, arguments.ranks, against, arguments.seed, options))


if __name__ == "__main__":
    main()
