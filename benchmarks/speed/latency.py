"""One top 20 from a loaded run, for a known user and for a visitor with ten items, against implicit's `recommend`.

    python -m benchmarks.speed.latency LOG_OR_RUN [--method NAME] [--factors N] [--users N] [--rounds N]

A log is first trained on for one epoch. implicit has the same pairs and vector length, and takes a visitor with
`recalculate_user`. Both sides leave out the user's own items. popshift's time includes going from and to the log's own
ids; implicit works on codes.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import distrib
from benchmarks import peers, records
from distrib import console, files
from distrib.commands.train_options import train_options
from distrib.jobs.train import train
from distrib.runs.run import Run

K, VISITED = 20, 10


@contextmanager
def run_of(data: str, method: str) -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as scratch:
        path = files.path_of(data)
        given = {"data": path, "out": Path(scratch) / "run", "method": method, "train.epochs": 1, "split": "none"}
        yield Run(path) if files.kind_of(path) == "run" else train(train_options(given))


def median_seconds(call: Callable[[Any], object], requests: list[Any]) -> float:
    seconds = []
    for request in requests:
        start = time.perf_counter()
        call(request)
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--method", default="robust")
    parser.add_argument("--factors", type=int, help="implicit's; by default, our vector length")
    parser.add_argument("--users", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    given, random = parser.parse_args(), np.random.default_rng(0)
    with run_of(given.data, given.method) as run:
        model, history, dim = distrib.load(run.path), run.model("served").history, run.options.method.dim  # type: ignore[attr-defined,arg-type]
        users = random.integers(history.num_users, size=given.users)
        visitors = random.choice(np.flatnonzero(history.user_counts >= VISITED), given.users)
        visited = history.of_users(visitors).latest(VISITED).items
        asked = {"users": users.tolist(), "histories": visited.reshape(-1, VISITED).tolist()}
        user_ids = history.dataset.ids("user").take(users).to_pylist()
        item_ids = np.array(history.dataset.ids("item").take(visited)).reshape(-1, VISITED).tolist()
        rounds = [
            {
                "popshift": {
                    "user": median_seconds(lambda user: model.recommend(user, K), user_ids),
                    "visitor": median_seconds(lambda items: model.recommend(k=K, history=items), item_ids),
                },
                "implicit": peers.run("implicit", "latency", history, k=K, dim=given.factors or dim, **asked),
            }
            for _ in range(given.rounds)
        ]
    sizes = {"users": history.num_users, "items": history.num_items, "dim": dim, "factors": given.factors or dim}
    records.save(f"latency-{model.method}-{sizes['factors']}", sizes | {"median_seconds": rounds})
    print(f"{model.method}: {history.num_items:,} items of length {dim}; median of {given.users:,} calls")
    rows = [
        [
            who,
            *(f"{each[side][who] * 1e6:,.0f}" for side in each),
            f"{each['implicit'][who] / each['popshift'][who]:.2f}",
        ]
        for who in ("user", "visitor")
        for each in rounds
    ]
    print(console.table(["Request", "popshift, µs", "implicit, µs", "Times as fast"], rows))


if __name__ == "__main__":
    main()
