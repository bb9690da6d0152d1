"""Peers on the future test, each tuned on the period before and then fitted to the whole past.

Usage: python -m benchmarks.future.tuned_peers LOGS_FOLDER [--peers als ease] [--logs ciao] [--tasks returning]

Results are added to benchmarks/results/future_peers.json. The seconds include start-up and tuning.
"""

import argparse
import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import peers, records
from benchmarks.future.cut import LOGS, TASKS, Cut, K, cut

RECORD = "future_peers"
_MOST_TUNING_USERS = 3000
_HALF_LIVES = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 10.0]
_ENVIRONMENTS = {"ease": "rectools", "sasrec": "rectools"}
_PEERS = {
    "returning": ("popular", "als", "ease", "sasrec"),
    "repeats": ("popular", "own_counts"),
    "visitors": ("popular", "ease"),
}


def grid(peer: str, log: str) -> list[dict[str, Any]]:
    """A half-life is a share of the log's span; `memory` is one in a user's own rows."""
    half_lives = [0.003, 0.03] if log == "globo-news" else [0.03, 0.2]
    axes: dict[str, dict[str, list[Any]]] = {
        "popular": {"half_life": _HALF_LIVES},
        "own_counts": {"half_life": _HALF_LIVES},
        "als": {"half_life": half_lives, "factors": [64, 128], "penalty": [10, 100]},
        "ease": {"half_life": half_lives, "penalty": [30, 300], "memory": [3, 20, 1000]},
        "sasrec": {"epochs": [3, 6, 12]},
    }
    return [dict(zip(axes[peer], values, strict=True)) for values in itertools.product(*axes[peer].values())]


def score(peer: str, period: Cut, task: str, settings: list[dict[str, Any]]) -> list[pd.Series]:
    """Each user's NDCG under each of the settings."""
    known = period.past if period.history is None else period.history[period.history.item_id.isin(period.past.item_id)]
    asked, item_ids = pd.Index(period.users), pd.Index(period.past.item_id.unique())
    known = known[known.user_id.isin(asked)]
    users, user_ids = pd.factorize(period.past.user_id)
    arrays = {
        "users": users,
        "items": item_ids.get_indexer(period.past.item_id),
        "times": period.past.timestamp.to_numpy(),
        "asked": user_ids.get_indexer(asked),
        "own_users": asked.get_indexer(known.user_id),
        "own_items": item_ids.get_indexer(known.item_id),
    }
    given = {"grid": settings, "k": K, "masked": task != "repeats"}
    found = peers.call(_ENVIRONMENTS.get(peer, "implicit"), "future_tasks", peer, arrays, given)
    columns = {"user_id": asked.repeat(K), "rank": np.tile(np.arange(K) + 1, len(asked))}
    return [period.ndcg(pd.DataFrame(columns | {"item_id": item_ids[np.ravel(lists)]})) for lists in found]


def tuned(folder: Path, peer: str, log: str, task: str) -> dict[str, Any]:
    before, final = cut(folder, log, task, earlier=1), cut(folder, log, task)
    sampled = np.random.default_rng(0).permutation(before.users)[:_MOST_TUNING_USERS]
    before = before._replace(truth=before.truth[before.truth.user_id.isin(sampled)])
    peers.python_of(_ENVIRONMENTS.get(peer, "implicit"))
    started, settings = time.perf_counter(), grid(peer, log)
    best = settings[int(np.argmax([each.mean() for each in score(peer, before, task, settings)]))]
    (scores,) = score(peer, final, task, [best])
    return {
        "ndcg": scores.mean(),
        "standard_error": scores.sem(),
        "users": len(scores),
        "settings": best,
        "seconds": time.perf_counter() - started,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peers", nargs="+")
    parser.add_argument("--logs", nargs="+", default=LOGS)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS))
    given = parser.parse_args()
    for task in given.tasks:
        for log, peer in itertools.product(TASKS[task], _PEERS[task]):
            if log in given.logs and peer in (given.peers or [peer]):
                result = tuned(given.folder, peer, log, task)
                records.save(RECORD, records.load(RECORD) | {f"{task} {log} {peer}": result})
                print(task, log, peer, result, flush=True)


if __name__ == "__main__":
    main()
