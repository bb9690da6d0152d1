"""One user's top 20 from a loaded run, against implicit's `recommend` on the same pairs and vector length.

    python -m benchmarks.latency LOG_OR_RUN [--users N] [--rounds N]

A log is first trained on for one epoch with the default method. Both sides leave out the user's own items. popshift's
time includes going from and to the log's own ids; implicit works on codes.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np

import distrib
from benchmarks import peers
from distrib import console, files
from distrib.runs.run import Run

K = 20


def median_seconds(model: distrib.Recommender, ids: list[str | int]) -> float:
    seconds = []
    for user in ids:
        start = time.perf_counter()
        model.recommend(user, K)
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--users", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = files.path_of(given.data)
        if files.kind_of(path) != "run":
            with contextlib.redirect_stdout(io.StringIO()):
                path = distrib.train(path, Path(scratch) / "run", epochs=1, options={"split": "none"}).path
        model, history = distrib.load(path), Run(path).model("served").history
        codes = np.random.default_rng(0).integers(history.num_users, size=given.users)
        ids = history.dataset.ids("user").take(codes).to_pylist()
        rounds = [
            (median_seconds(model, ids), peers.run("implicit", "latency", history, k=K, users=codes.tolist()))
            for _ in range(given.rounds)
        ]
    print(f"{model.method}: {history.num_users:,} users, {history.num_items:,} items; median of {given.users:,} calls")
    rows = [
        [str(number), f"{ours * 1e6:,.0f}", f"{theirs * 1e6:,.0f}", f"{theirs / ours:.2f}"]
        for number, (ours, theirs) in enumerate(rounds, 1)
    ]
    print(console.table(["Round", "popshift, µs", "implicit, µs", "Times as fast"], rows))


if __name__ == "__main__":
    main()
