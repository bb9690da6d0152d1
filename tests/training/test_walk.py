"""Which rows each model of `train`'s walk has learnt, and runs that were stored before there was a walk."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, assert_same_weights, train

import distrib
from distrib.runs.run import Run

SHORT = ["method=bpr", "method.dim=8", "train.patience=0"]


@pytest.mark.parametrize(
    ("split", "scored", "served"),
    [("random", ("train",), ("train", "valid", "test")), ("windows", ("train",), ("train",))],
)
def test_only_a_split_by_time_is_scored_by_a_later_model(log, tmp_path, split, scored, served):
    run = train(log, tmp_path / "run", *SHORT, "train.epochs=1", f"split={split}")
    assert (run.trained(run.role_for("test")).splits, run.trained("served").splits) == (scored, served)
    assert not run.is_stale("test") and distrib.evaluate(run.path)["test"] == run.metrics["test"]


def test_a_longer_fit_walks_on_from_its_own_end(dataset, tmp_path):
    train(dataset, tmp_path / "longer", *SHORT, "train.epochs=1")
    longer, direct = (train(dataset, tmp_path / name, *SHORT, "train.epochs=2") for name in ("longer", "direct"))
    assert_same_weights(longer.weights_path("served"), direct.weights_path("served"), exactly=True)
    assert len(list((longer.path / "checkpoints").glob("test_*"))) == 1


def test_only_the_named_events_are_hits_and_mask(tmp_path):
    """Each user views an item and buys it later, so only what was viewed can be a hit."""
    users = np.arange(300)
    visits = [("view", users % 50, 0), ("buy", 50 + users % 7, 300), ("view", 60 + users % 3, 600)]
    visits += [("buy", users % 50, 900), ("buy", 50 + users % 7, 900), ("view", 70 + users % 2, 900)]
    columns = [
        {"user_id": users, "item_id": items, "event": event, "time": start + users} for event, items, start in visits
    ]
    rows = pd.concat(map(pd.DataFrame, columns)).assign(time=lambda rows: pd.to_datetime(rows.time, unit="D"))
    options = {"columns.event": "event", "weights": {"view": 1, "buy": 3}, "hits": ["buy"], "seen": ["buy"]}
    options |= {"cuts": [str(pd.to_datetime(day, unit="D").date()) for day in (600, 900)]}
    metrics = distrib.train(rows, tmp_path / "run", method="popular", options=options).metrics
    own = metrics["buy_again"]["test"]
    assert metrics["valid"]["users"] == 0 and (own["users"], own["dropped_repeats"]) == (300, 300)
    # The later view comes first, and what was bought is not listed.
    assert (own["recall@20"], own["ndcg@20"]) == (1, pytest.approx(1 / np.log2(3)))


def test_a_run_of_format_1_is_marked_stale_and_updates(tmp_path):
    stored = ROOT / "tests" / "formats" / "1"
    old = Run(Path(shutil.copytree(stored / "finished", tmp_path / "old")))
    shutil.copytree(stored / "dataset", old.path / "dataset")
    for metrics in (old.metrics, distrib.evaluate(old.path)):
        assert metrics["test"]["stale"] and metrics["popular"]["test"]["stale"] and "stale" not in metrics["valid"]
    day = {"user_id": [f"u{user}" for user in range(30)], "item_id": ["i28"] * 30, "rating": [5] * 30}
    new = distrib.update(old.path, day | {"timestamp": [1_710_000_000] * 30}, tmp_path / "new")
    assert new.metrics["before"]["invcf"]["users"] > 10 and "stale" not in new.metrics["before"]["invcf"]
