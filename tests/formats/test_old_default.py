"""Runs of format 1's `robust`. That release trained each on 1/dataset, and wrote its lists with `recommend k=3`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import on_ranks, popshift, stored

from distrib.runs.run import Run

HERE = Path(__file__).parent


@pytest.fixture(params=["mf", "lightgcn"])
def old(request, tmp_path):
    run = shutil.copytree(HERE / "robust" / request.param, tmp_path / "old")
    shutil.copytree(HERE / "1" / "dataset", run / "dataset")
    return run


def lists_of(run):
    out = run.with_suffix(".csv")
    popshift("recommend", f"run={run}", f"out={out}", "k=3", "device=cpu")
    return pd.read_csv(out)


def test_it_serves_the_same_lists(old):
    pd.testing.assert_frame_equal(lists_of(old), pd.read_csv(old / "lists.csv"), atol=1e-4)


def test_it_updates(old, tmp_path):
    later = Run(old).dataset.time_spans["test"][1] // 10**9 + 60
    rows = pd.DataFrame({"user_id": "newcomer", "item_id": ["i1", "i6", "i11"], "rating": 5.0, "timestamp": later})
    rows[:0].to_parquet(tmp_path / "empty.parquet")
    rows.to_parquet(tmp_path / "day.parquet")
    same, new = tmp_path / "same", tmp_path / "new"
    popshift("update", f"run={old}", f"input={tmp_path / 'empty.parquet'}", f"out={same}", "device=cpu")
    columns = ["user_id", "item_id", "rank"]
    pd.testing.assert_frame_equal(lists_of(same)[columns], pd.read_csv(old / "lists.csv")[columns])
    popshift("update", f"run={old}", f"input={tmp_path / 'day.parquet'}", f"out={new}", "device=cpu")
    assert not lists_of(new).query("user_id == 'newcomer'").fallback.any()
    before, after = (stored(Run(run).weights_path("served"))["item.weights"] for run in (same, new))
    assert 0 < np.abs(after - before).mean() < 0.2 * np.abs(before).mean()


def test_two_ranks_score_a_further_log_as_one_does(old, tmp_path):
    later = Run(old).dataset.time_spans["test"][1] // 10**9 + 60
    lists = pd.read_csv(old / "lists.csv")[["user_id", "item_id"]]
    lists.assign(rating=5.0, timestamp=later).to_parquet(tmp_path / "day.parquet")
    command = ["evaluate", f"run={old}", f"data={tmp_path / 'day.parquet'}", "device=cpu"]
    assert on_ranks(2, [[*command, f"out={tmp_path}/two.json"]]) == [None]
    popshift(*command, f"out={tmp_path}/one.json")
    one, two = (json.loads((tmp_path / f"{name}.json").read_text())["before"]["softmax"] for name in ("one", "two"))
    assert two["ndcg@20"] == pytest.approx(one["ndcg@20"]) and one["ndcg@20"] > 0
