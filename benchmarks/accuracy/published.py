"""The default method, untuned, on published benchmarks under their own protocols.

Usage: python -m benchmarks.accuracy.published DATA_FOLDER [--seeds 3] [--only beauty toys] [OPTION=VALUE…]

Options go to `popshift train`. Results are added to benchmarks/results/published.json. `ml-1m-longtail` takes InvCF's
score from benchmarks/results/long_tail.json, and trains InvCF only if it is not there.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks import records
from benchmarks.accuracy import long_tail, protocols
from benchmarks.future.cut import Cut, moved_up
from benchmarks.future.running import arguments_of, fit, lists_of

RECORD = "published"
LONG_TAIL = "ml-1m-longtail"


class Protocol(NamedTuple):
    cut: Callable[[Path], Cut]
    k: int
    metrics: dict[str, Callable[[Cut, pd.DataFrame, int], pd.Series]]
    options: tuple[str, ...] = ()


NEXT_ITEM = Protocol(protocols.next_item, 10, {"hit_rate": Cut.recall, "ndcg": Cut.ndcg}, ("split=last",))
SESSIONS = Protocol(protocols.sessions, 20, {"hit_rate": Cut.recall, "mrr": Cut.mrr}, ("repeats=true",))
LISTED = Protocol(protocols.listed_split, 20, {"recall": Cut.recall, "ndcg": Cut.ndcg})
# A leaderboard's test is drawn as its training rows are, so there is no shift to prepare for.
LEADERBOARD = LISTED._replace(options=("select.shift=none",))
BENCHMARKS = {
    "beauty": (NEXT_ITEM, "logs/amazon-beauty.parquet"),
    "toys": (NEXT_ITEM, "published/amazon-toys.parquet"),
    "ml-1m": (NEXT_ITEM, "logs/ml-1m.parquet"),
    "diginetica": (SESSIONS, "published/diginetica.parquet"),
    "microvideo": (LISTED._replace(cut=protocols.labelled_split), "published/microvideo.parquet"),
    "flat-cd": (LISTED, "published/flat-cd"),
    "flat-gowalla": (LISTED, "published/flat-gowalla"),
    "gowalla": (LEADERBOARD, "gowalla"),
    "yelp2018": (LEADERBOARD, "yelp2018"),
}


def figures_of(protocol: Protocol, task: Cut, lists: pd.DataFrame) -> dict[str, float]:
    lists = lists if task.hidden is None else moved_up(lists, task.hidden)
    return {f"{name}@{protocol.k}": of(task, lists, protocol.k).mean() for name, of in protocol.metrics.items()}


def measure(folder: Path, name: str, seeds: int, options: list[str]) -> dict[str, Any]:
    """Each figure for each seed."""
    protocol, source = BENCHMARKS[name]
    task, runs = protocol.cut(folder / source), []
    spare = 0 if task.hidden is None else int(task.hidden.user_id.value_counts().max())
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as work:
            started = time.process_time()
            run = fit(task.past, [*protocol.options, *options, f"seed={seed}"], Path(work))
            lists = lists_of(run, task, protocol.k + spare)
            runs.append({"cpu_seconds": time.process_time() - started} | figures_of(protocol, task, lists))
    return {key: [run[key] for run in runs] for key in runs[0]}


def against_invcf(log: Path, seeds: int) -> dict[str, Any]:
    """NDCG@20, as the mean over the long-tail test sets."""
    with tempfile.TemporaryDirectory() as work:
        known = records.load(long_tail.RECORD).get(f"{log.stem} invcf")
        theirs = (known or long_tail.recorded(Path(work), log, "invcf", seeds=1))["mean"]
        ours = long_tail.recorded(Path(work), log, "robust", seeds)["mean"]
    return {"ndcg@20": ours, "invcf": theirs, "of_invcf": ours / theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[*BENCHMARKS, LONG_TAIL], choices=[*BENCHMARKS, LONG_TAIL])
    given, options = arguments_of(parser)
    if options and LONG_TAIL in given.only:
        parser.error(f"{LONG_TAIL} takes no options; name the others with --only")
    for name in given.only:
        if name == LONG_TAIL:
            found = against_invcf(given.folder / BENCHMARKS["ml-1m"][1], given.seeds)
        else:
            found = measure(given.folder, name, given.seeds, options)
        records.save(RECORD, records.load(RECORD) | {" ".join([name, *options]): found})
        print(name, *(f"{key} {np.mean(values):.4f}" for key, values in found.items()), sep="  ", flush=True)


if __name__ == "__main__":
    main()
