"""RecTools' SASRec on a next-item benchmark. `peers.call` starts it in RecTools' environment.

Rows come in order, each with its part: 0 to learn, and 1 for the validation item, which the test's lists continue.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pytorch_lightning import Trainer, seed_everything
from rectools.dataset import Dataset
from rectools.models import SASRecModel


def _trainer() -> Trainer:
    return Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)


def sasrec(rows: pd.DataFrame, k: int, seed: int, patience: int, most_epochs: int, model: dict[str, Any]) -> Any:
    """The lists of the epoch with the best validation NDCG. Only its training so far and those lists are timed."""
    seed_everything(seed)
    started, valid = time.perf_counter(), rows[rows.part == 1]
    learnt, net = Dataset.construct(rows[rows.part == 0]), SASRecModel(**model, get_trainer_func=_trainer)
    seconds, curve = time.perf_counter() - started, list[dict[str, Any]]()
    best: dict[str, Any] = {"valid": -1.0, "epoch": 0}
    while len(curve) < min(most_epochs, best["epoch"] + patience):
        started = time.perf_counter()
        net.fit_partial(learnt, 1, 1)
        seconds += time.perf_counter() - started
        hits = _lists(net, learnt, valid, k).merge(valid, on=["user_id", "item_id"])
        curve.append({"seconds": seconds, "valid": float((1 / np.log2(hits["rank"] + 1)).sum() / len(valid))})
        if curve[-1]["valid"] > best["valid"]:
            started = time.perf_counter()
            lists = _lists(net, Dataset.construct(rows), valid, k)
            whole = seconds + time.perf_counter() - started
            best = curve[-1] | {"epoch": len(curve), "seconds": whole, "lists": lists.to_dict("list")}
    return best | {"curve": curve}


def _lists(net: SASRecModel, shown: Dataset, asked: pd.DataFrame, k: int) -> pd.DataFrame:
    lists = net.recommend(asked.user_id, shown, k, filter_viewed=True, on_unsupported_targets="ignore")
    return lists[["user_id", "item_id", "rank"]]


if __name__ == "__main__":
    log = pd.DataFrame(dict(np.load("pairs.npz")))
    log = log.assign(weight=1.0, datetime=pd.to_datetime(np.arange(len(log)), unit="s"))
    Path("result.json").write_text(json.dumps(sasrec(log, **json.loads(sys.argv[2]))))
