"""From Amazon Beauty's rows to each user's next item: popshift's two commands against RecTools' SASRec.

Usage: python -m benchmarks.speed.next_item LOG [--repeats 1] [--tools popshift sasrec] [OPTION=VALUE…]

SASRec trains until its validation score has not risen for three epochs. Its time is that of the epochs up to its best
one, and of its lists: start-up, validation and the later epochs are free. popshift's time is the whole of `train` and
`recommend`, start-up included. Options go to `popshift train`. Results are added to
benchmarks/results/next_item_race.json.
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
from benchmarks.accuracy.published import NEXT_ITEM, figures_of
from benchmarks.future.cut import PAIR, Cut
from benchmarks.future.running import arguments_of

RECORD = "next_item_race"
# The full softmax over all items. Most of Beauty's histories are far shorter than 20, and a longer window only pads.
SASREC = {"n_blocks": 2, "n_heads": 2, "n_factors": 64, "session_max_len": 20, "dropout_rate": 0.3, "lr": 0.003}
_PATIENCE, _MOST_EPOCHS = 3, 100


def popshift(task: Cut, seed: int, options: list[str]) -> dict[str, Any]:
    assert task.history is not None
    with tempfile.TemporaryDirectory() as work:
        task.past.to_parquet(Path(work, "past.parquet"), index=False)
        task.history.to_parquet(Path(work, "history.parquet"), index=False)
        started, program = time.perf_counter(), Path(sys.executable).with_name("popshift")
        for command in (
            ["train", "data=past.parquet", "out=run", *NEXT_ITEM.options, f"seed={seed}", *options],
            ["recommend", "run=run", "history=history.parquet", f"k={NEXT_ITEM.k}", "out=top.parquet"],
        ):
            subprocess.run([program, *command], cwd=work, check=True, capture_output=True)
        seconds = time.perf_counter() - started
        return {"seconds": seconds} | figures_of(NEXT_ITEM, task, pd.read_parquet(Path(work, "top.parquet")))


def sasrec(task: Cut, seed: int) -> dict[str, Any]:
    assert task.history is not None
    rows = pd.concat([task.past.assign(part=0), task.history.assign(part=1)])
    coded = {side: pd.factorize(rows[side]) for side in PAIR}
    arrays = {side: codes for side, (codes, _) in coded.items()} | {"part": rows.part.to_numpy()}
    given = {"k": NEXT_ITEM.k, "seed": seed, "patience": _PATIENCE, "most_epochs": _MOST_EPOCHS, "model": SASREC}
    found = peers.call("rectools", "next_item_tasks", "sasrec", arrays, given)
    lists = pd.DataFrame(found.pop("lists"))
    lists = lists.assign(**{side: ids[lists[side].to_numpy()] for side, (_, ids) in coded.items()})
    return figures_of(NEXT_ITEM, task, lists) | {"settings": SASREC} | found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--tools", nargs="+", default=["popshift", "sasrec"], choices=["popshift", "sasrec"])
    given, options = arguments_of(parser)
    task, names = NEXT_ITEM.cut(given.log), {"popshift": " ".join(["popshift", *options]), "sasrec": "sasrec"}
    for tool in given.tools:
        runs = [
            sasrec(task, seed) if tool == "sasrec" else popshift(task, seed, options) for seed in range(given.repeats)
        ]
        records.save(RECORD, records.load(RECORD) | {f"{given.log.stem} {names[tool]}": runs})
    for name in names.values():
        if runs := records.load(RECORD).get(f"{given.log.stem} {name}", []):
            seconds, ndcg = (np.mean([run[key] for run in runs]) for key in ("seconds", f"ndcg@{NEXT_ITEM.k}"))
            print(f"{name}: NDCG@{NEXT_ITEM.k} {ndcg:.4f} in {seconds:,.1f} s")


if __name__ == "__main__":
    main()
