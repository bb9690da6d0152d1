"""Runs of format 2's `robust`, with a catalogue and repeats. That release wrote them and their lists."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from support import popshift, train

from distrib.runs.run import Run


@pytest.fixture
def old(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / "robust" / "format_2", tmp_path / "old")
    for name in ("finished", "interrupted"):
        shutil.copytree(folder / "dataset", folder / name / "dataset")
    monkeypatch.chdir(folder)
    return folder


def assert_same_lists(run):
    for name, asked in {"lists.csv": ["users=users.txt", "k=5"], "visits.csv": ["history=history.csv", "k=34"]}.items():
        popshift("recommend", f"run={run}", "out=today.csv", "overwrite=true", "device=cpu", *asked)
        pd.testing.assert_frame_equal(pd.read_csv("today.csv"), pd.read_csv(name), atol=1e-4)


def test_it_serves_the_same_lists_and_scores(old):
    assert_same_lists("finished")
    popshift("evaluate", "run=finished", "out=today.json", "device=cpu")
    today, then = json.loads(Path("today.json").read_text()), Run(old / "finished").metrics
    for split in ("valid", "test"):
        assert today[split]["ndcg@20"] == pytest.approx(then[split]["ndcg@20"], abs=1e-6)


def test_it_updates(old):
    later = Run(old / "finished").dataset.time_spans["test"][1] // 10**9 + 60
    rows = pd.DataFrame({"user_id": "newcomer", "item_id": ["i1", "i6", "i11"], "rating": 5.0, "timestamp": later})
    rows[:0].to_parquet("empty.parquet")
    rows.to_parquet("day.parquet")
    popshift("update", "run=finished", "input=empty.parquet", "out=same", "device=cpu")
    assert_same_lists("same")
    popshift("update", "run=same", "input=day.parquet", "out=new", "device=cpu", "accept=true")
    popshift("recommend", "run=new", "out=new.csv", "k=3", "device=cpu")
    assert pd.read_csv("new.csv").query("user_id == 'newcomer'").fallback.tolist() == [False] * 3


def test_its_checkpoint_resumes(old, capsys):
    options = ["method.dim=4", "method.neighbours=8", "train.batch_size=256", "train.epochs=2", "checkpoint.keep=1"]
    resumed = train("dataset", "interrupted", *options)
    assert "Resuming the fit from step" in capsys.readouterr().out
    assert resumed.metrics["test"]["ndcg@20"] == pytest.approx(
        Run(old / "finished").metrics["test"]["ndcg@20"], rel=0.1
    )
