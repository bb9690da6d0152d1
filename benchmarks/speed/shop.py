"""What rules and explanations add to `recommend`, and what a request to the ONNX graph costs.

    python -m benchmarks.speed.shop name=NAME run=RUN [rules=[only=new,diversity=0.3]] [python=PYTHON]

Times are CPU times, so set OMP_NUM_THREADS=1. `python` serves the graph, and needs only onnxruntime.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import distrib
from benchmarks import records
from distrib import options
from distrib.data.history import History
from distrib.runs.run import Run

_VISITORS, _LONGEST_HISTORY = 300, 20
_SERVER = """
import json, sys, time, numpy as np, onnxruntime
settings = onnxruntime.SessionOptions()
settings.intra_op_num_threads = 1
session, (count, histories) = onnxruntime.InferenceSession(sys.argv[1], settings), json.load(sys.stdin)
given, lists, times = {"allowed": np.ones(count, bool), "k": np.array([20])}, [], []
for history in histories * 3:
    start = time.thread_time()
    lists.append(session.run(["items"], given | {"history": np.array(history, np.int64)})[0].tolist())
    times.append(time.thread_time() - start)
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([lists[: len(histories)], *(1000 * np.quantile(times, [0.5, 0.99])), peak / 1024]))
"""


@dataclass(kw_only=True)
class Options:
    name: str = options.option("What the record calls the run.")
    run: str = options.option("The run's folder.")
    rules: list[str] = options.option("Options of `recommend`.", ["only=new", "diversity=0.3"])
    python: str = options.option("The interpreter that serves the graph.", sys.executable)


def recommend_seconds(run: str, out: Path, rules: list[str]) -> float:
    command = [sys.executable, "-m", "distrib", "recommend", f"run={run}", f"out={out}", "overwrite=true", *rules]
    before = sum(os.times()[2:4])
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return sum(os.times()[2:4]) - before


def warm_seconds(run: str, ways: dict[str, list[str]]) -> dict[str, float]:
    """Without start-up: the best of three turns in a loaded model."""
    model, seconds = distrib.load(run), dict.fromkeys(ways, np.inf)
    for way in [*ways] * 3:
        given, start = options.split_arguments(ways[way]), time.process_time()
        model.recommend_many(explain=bool(given.pop("explain", False)), **given)
        seconds[way] = min(seconds[way], time.process_time() - start)
    return seconds


def graph_figures(run: str, folder: Path, python: str) -> dict[str, float]:
    distrib.export(run, folder, format="onnx")
    model, dataset = distrib.load(run), Run(Path(run)).dataset
    ids, history = pq.read_table(folder / "items.parquet")["item_id"].to_pylist(), History(dataset, ["train"])
    own = history.of_users(np.random.default_rng(0).choice(history.num_users, _VISITORS)).latest(_LONGEST_HISTORY)
    histories = [each.tolist() for each in np.split(np.asarray(dataset.ids("item"))[own.items], own.offsets[1:-1])]
    numbers = {id: number for number, id in enumerate(ids)}
    asked = json.dumps([len(ids), [[numbers[id] for id in each] for each in histories]])
    answer = subprocess.check_output([python, "-c", _SERVER, folder / "model.onnx"], input=asked, text=True)
    lists, median, slow, megabytes = json.loads(answer)
    same = [
        np.isin(model.recommend(history=each).items, [ids[number] for number in found]).mean()
        for each, found in zip(histories, lists, strict=True)
    ]
    costs = {"milliseconds": median, "milliseconds_p99": slow, "megabytes": megabytes}
    return {"items": len(ids), "same": float(np.mean(same))} | costs


def main(given: Options) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # The first compiles what the others need.
        ways = {"first": [*given.rules, "explain=true"], "plain": [], "rules": given.rules}
        ways["explained"] = ways["first"]
        seconds = {
            way: recommend_seconds(given.run, Path(folder) / "top.parquet", rules) for way, rules in ways.items()
        }
        del seconds["first"], ways["first"]
        warm, graph = warm_seconds(given.run, ways), graph_figures(given.run, Path(folder) / "graph", given.python)
    figures = {"rules": given.rules, "recommend_seconds": seconds, "warm_seconds": warm, "onnx": graph}
    print(figures)
    records.save("shop_speed", records.load("shop_speed") | {given.name: figures})


if __name__ == "__main__":
    main(options.build(Options, options.split_arguments(sys.argv[1:])))
