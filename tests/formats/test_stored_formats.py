"""What earlier releases stored still opens, serves and resumes. `make.py` adds a format."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from support import assert_same_weights, popshift, train

from distrib.commands import train as training
from distrib.commands.printing import printing_events
from distrib.data import dataset
from distrib.runs import manifest, run, weights
from distrib.runs.options import TrainOptions

STORED = sorted(Path(__file__).parent.glob("[0-9]*"), key=lambda path: int(path.name))


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    folder = shutil.copytree(request.param, tmp_path / "stored")
    for name in ("finished", "interrupted"):
        shutil.copytree(folder / "dataset", folder / name / "dataset")
    monkeypatch.chdir(folder)
    return folder


def test_todays_formats_are_stored():
    manifests = [json.loads(path.read_bytes()) for path in STORED[-1].rglob("manifest.json")]
    today = {("dataset", dataset.FORMAT), ("run", manifest.FORMAT), ("checkpoint", weights.FORMAT)}
    assert {(each["popshift"], each["format"]) for each in manifests} == today


def test_the_dataset_trains(stored):
    assert train("dataset", "new", "method=tide", "train.epochs=1").metrics["test"]["users"]


def test_the_run_serves_the_same_lists_and_scores(stored):
    popshift("recommend", "run=finished", "out=today.csv", "k=3", "device=cpu")
    today, then = (list(csv.DictReader(Path(name).read_text().splitlines())) for name in ("today.csv", "lists.csv"))
    assert [float(row.pop("score")) for row in today] == pytest.approx(
        [float(row.pop("score")) for row in then], abs=1e-5
    )
    assert today == then
    popshift("evaluate", "run=finished", "out=today.json", "device=cpu")
    scored = run.Run(stored / "finished").metrics["test"]["ndcg@20"]
    assert json.loads(Path("today.json").read_text())["test"]["ndcg@20"] == pytest.approx(scored)


def test_the_checkpoint_resumes_to_the_finished_runs_model(stored, capsys):
    with printing_events():
        resumed = training.train(TrainOptions.from_flat(run.Run(stored / "interrupted").manifest.options))
    assert "Resuming the fit from step 10." in capsys.readouterr().out
    finished = run.Run(stored / "finished")
    # Format 1 served a second fit from nothing, where the walk now goes on from the first.
    for role in ["held_out"] if finished.manifest.format == 1 else finished.manifest.models:
        assert_same_weights(resumed.weights_path(role), finished.weights_path(role))
