"""`popshift train` as users meet it."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_same_weights, last_checkpoint, on_ranks, popshift, small_log, stored, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distrib import cli


def test_a_log_is_prepared_fitted_and_walked_to_its_end(log, tmp_path, capsys):
    run = train(log, tmp_path / "run", "method=softmax", "train.patience=2")
    metrics, shown = run.metrics, capsys.readouterr().out
    assert metrics["test"]["ndcg@20"] > 1.5 * metrics["popular"]["test"]["ndcg@20"]
    assert "parallel=ddp" in shown and "test: popular" in shown and "popular wins" not in shown
    scores = [point["valid"] for point in metrics["train"]["curve"]]
    assert metrics["train"]["chosen_epoch"] == np.argmax(scores) + 1 == len(scores) - 2
    assert metrics["valid"]["warm"]["ndcg@20"] == pytest.approx(max(scores))
    learnt = [run.trained(role).splits for role in ("held_out", "before", "served")]
    assert learnt == [("train",), ("train", "valid"), ("train", "valid", "test")]
    last = json.loads((run.weights_path("served") / "manifest.json").read_text())["progress"]
    assert len(last["curve"]) == math.ceil(metrics["train"]["chosen_epoch"] / 2)
    events = EventAccumulator(str(run.path / "tensorboard" / "fit")).Reload()
    assert [event.value for event in events.Scalars("valid")] == pytest.approx(scores)


def test_it_says_when_popular_wins(log, tmp_path, capsys):
    train(log, tmp_path / "run", "method=bpr", "train.max_steps=1", "method.rate=1e-6", "refit=false")
    assert "popular wins on test" in capsys.readouterr().out


def test_few_validation_users_mean_the_default_length(tmp_path, capsys):
    run = train(small_log(tmp_path / "log.parquet", users=50, rows=900), tmp_path / "run", "method=bpr")
    assert run.metrics["train"]["chosen_epoch"] == run.options.train.default_epochs
    assert "too few to stop early" in capsys.readouterr().out
    longer = train(tmp_path / "log.parquet", tmp_path / "run", "method=bpr", "train.max_steps=50")
    assert longer.metrics["train"]["steps"] == 50


def test_with_no_options_it_uses_the_synthetic_log_and_the_same_folder_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        popshift("train", "train.max_steps=2")
    shown = capsys.readouterr().out
    assert "built-in synthetic log" in shown and shown.count("already finished") == 1
    assert len(list(Path("runs").iterdir())) == 1


@pytest.mark.parametrize("method", ["invcf", "tide"])
def test_a_user_who_has_every_item_does_not_stop_training(tmp_path, method):
    pq.write_table(pa.table({"user": [1] * 10, "item": range(10), "time": range(10)}), tmp_path / "log.parquet")
    run = train(tmp_path / "log.parquet", tmp_path / "run", f"method={method}", "split=none", "train.epochs=3")
    assert all(np.isfinite(values).all() for values in stored(last_checkpoint(run)).values())


def test_paths_are_taken_as_typed(log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, out in [("ratings (1).parquet", "2026_12_31"), ("dt=2026-01-01/données, ${x}.parquet", "2026.10")]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(log.read_bytes())
        assert train(name, out, "method=popular").options.data == name
        assert (tmp_path / out / "metrics.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["+imput=x"], "unknown option imput"),
        (["train.epoch=3"], "did you mean train.epochs"),
        (["train.epochs=many"], "not a whole number"),
        (["train.batch_size=0"], "at least 1"),
        (["method=bpr", "method.temperature=1"], "unknown option method.temperature"),
        (["method=best"], "method=best is not one of"),
        (["experiment=ciao_tide_mf", "method=bpr"], "is for method=tide"),
        (["data=nowhere.csv"], "nowhere.csv"),
        (["columns.item=product"], "product"),
        (["method=tide", "columns.time=none"], "method=tide needs times"),
        (["train.order=time", "columns.time=none"], "train.order=time needs times"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(log, tmp_path, arguments, message):
    with pytest.raises(SystemExit) as stop:
        cli.main(["train", f"data={log}", f"out={tmp_path / 'run'}", *arguments])
    assert message in stop.value.code and "\n" not in stop.value.code
    assert not list(tmp_path.iterdir())


def test_every_rank_stops_on_a_mistake_and_nothing_is_overwritten(dataset, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    command = ["train", f"data={dataset.path}", "device=cpu", "parallel=ddp"]
    foreign, missing, diverged = on_ranks(
        2,
        [
            [*command, f"out={tmp_path / 'mine'}", "overwrite=true"],
            [*command, f"out={tmp_path / 'a'}", "data=nowhere.csv"],
            [*command, f"out={tmp_path / 'b'}", "method=bpr", "method.rate=1e30"],
        ],
    )
    assert "not a popshift run" in foreign and "nowhere.csv" in missing and "finite" in diverged
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["notes.txt"]
    assert not list((tmp_path / "b").glob("checkpoints/*"))


def test_loader_threads_and_profiling_change_nothing(dataset, tmp_path):
    case = ["method=tide", "train.max_steps=30", "refit=false"]
    inline = train(dataset, tmp_path / "inline", *case, "train.workers=0")
    threaded = train(dataset, tmp_path / "threaded", *case, "train.workers=3", "train.profile=true")
    assert_same_weights(last_checkpoint(inline), last_checkpoint(threaded), exactly=True)
    trace = json.loads((threaded.path / "profile" / "fit-rank-00000.json").read_text())
    assert {"load", "lookup", "loss", "apply_gradients"} <= {event.get("name") for event in trace["traceEvents"]}


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_has_an_example(command, capsys):
    popshift(command, "--help")
    assert f"popshift {command} " in capsys.readouterr().out


def test_the_module_runs_as_a_program():
    finished = subprocess.run([sys.executable, "-m", "distrib", "fly"], capture_output=True, text=True)
    assert finished.returncode == 1 and finished.stderr.startswith("popshift: unknown command 'fly'")
