"""From Gowalla's training file to everyone's lists: popshift's two commands against implicit's ALS, start-up included.

Usage: python -m benchmarks.speed.gowalla FOLDER [--repeats 3] [OPTION=VALUE…]

FOLDER has the leaderboards' train.txt and test.txt. Options go to `popshift train`; each repeat takes the next seed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import peers, records
from benchmarks.accuracy.protocols import listed_split

# 256 factors, a penalty of 100 and α 50.
_ALS = """
import sys, numpy as np, threadpoolctl
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
lines = [np.array(line.split(), int) for line in open(sys.argv[1])]
users = np.concatenate([[line[0]] * (len(line) - 1) for line in lines])
items = np.concatenate([line[1:] for line in lines])
pairs = csr_matrix((np.ones(len(items), np.float32), (users, items)))
with threadpoolctl.threadpool_limits(1, "blas"):
    model = AlternatingLeastSquares(256, 100, 50, iterations=15, random_state=int(sys.argv[2]))
    model.fit(pairs, show_progress=False)
np.save("lists.npy", model.recommend(np.arange(pairs.shape[0]), pairs, N=20)[0])
"""


def popshift(train: Path, seed: int, options: list[str], work: Path) -> pd.DataFrame:
    for command in (
        ["train", f"data={train}", "out=run", "select.shift=none", f"seed={seed}", *options],
        ["recommend", "run=run", "out=top.parquet"],
    ):
        subprocess.run(
            [Path(sys.executable).with_name("popshift"), *command], cwd=work, check=True, capture_output=True
        )
    return pd.read_parquet(work / "top.parquet")


def als(train: Path, seed: int, options: list[str], work: Path) -> pd.DataFrame:
    subprocess.run(
        [peers.python_of("implicit"), "-c", _ALS, train, str(seed)], cwd=work, check=True, capture_output=True
    )
    lists = pd.DataFrame(np.load(work / "lists.npy")).rename_axis(index="user_id", columns="rank")
    return lists.rename(columns=lambda place: place + 1).stack().rename("item_id").reset_index()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    given, options = parser.parse_known_args()
    task = listed_split(given.folder)
    peers.python_of("implicit")
    runs: list[dict[str, Any]] = []
    for seed in range(given.repeats):
        for tool in (popshift,) if options else (popshift, als):
            with tempfile.TemporaryDirectory() as work:
                started = time.perf_counter()
                lists = tool(given.folder.resolve() / "train.txt", seed, options, Path(work))
                runs.append({"tool": tool.__name__, "seconds": time.perf_counter() - started})
            runs[-1] |= {"recall": task.recall(lists).mean(), "ndcg": task.ndcg(lists).mean()}
            print(runs[-1], flush=True)
    records.save("gowalla_race", records.load("gowalla_race") | {" ".join(options) or "default": runs})


if __name__ == "__main__":
    main()
