"""The same command again ends with the model that an undisturbed job makes."""

import shutil
import signal
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
from cluster_support import STEP, Fault, Ranks, assert_same_run, command, finish, progress_of
from support import assert_same_weights, last_checkpoint, small_log, stored

from distrib.errors import UserError
from distrib.training.learner import Learner


@pytest.mark.parametrize("method", ["invcf", "tide", "sdro", "macr"])
def test_seven_steps_and_then_thirteen_are_twenty(dataset, tmp_path, method):
    # Six steps an epoch, so that early stopping has a state. sdro and macr have state outside their tables.
    options = [f"method={method}", "train.batch_size=1024", "train.epochs=9"]
    expected = finish(dataset, tmp_path / "whole", *options, "train.max_steps=20")
    finish(dataset, tmp_path / "cut", *options, "train.max_steps=7")
    assert_same_run(finish(dataset, tmp_path / "cut", *options, "train.max_steps=20"), expected)
    assert progress_of(expected)["step"] == 20 and progress_of(expected)["best_step"]


def test_patience_is_remembered(dataset, tmp_path):
    options = ["method.rate=1", "train.batch_size=1024", "train.patience=3", "train.epochs=100"]
    expected = finish(dataset, tmp_path / "whole", *options, "checkpoint.keep=1")
    last = progress_of(expected)
    assert last["stale_epochs"] == 3
    finish(dataset, tmp_path / "cut", *options, "checkpoint.keep=1", f"train.max_steps={last['step'] - 8}")
    assert_same_run(finish(dataset, tmp_path / "cut", *options), expected)
    kept = [int(path.name[4:]) for path in sorted(expected.path.glob("checkpoints/fit-*"))]
    assert kept == [last["best_step"], last["step"]]


@pytest.mark.parametrize("order", ["shuffle", "time"])
def test_no_row_is_repeated_or_skipped(log, tmp_path, monkeypatch, order):
    trained, step = Counter(), Learner.step

    def logging_step(learner, staged):
        rows = staged.rows
        trained.update(zip(rows.users[rows.weights > 0].tolist(), rows.items[rows.weights > 0].tolist(), strict=True))
        return step(learner, staged)

    monkeypatch.setattr(Learner, "step", logging_step)
    options = [f"train.order={order}", "train.epochs=1", "train.workers=2", "split=none"]
    for limit in (4, 13, 1000):
        run = finish(log, tmp_path / "run", *options, f"train.max_steps={limit}")
    rows = next(run.dataset.rows(["train"], ["user", "item", "liked"]))
    assert trained == Counter(zip(*(rows[side][rows["liked"]].tolist() for side in ("user", "item")), strict=True))


@pytest.mark.sharded
def test_saved_on_two_ranks_and_resumed_on_one_and_three(dataset, tmp_path):
    options = ["method=tide", "method.dim=6"]
    expected = finish(dataset, tmp_path / "whole", *options)
    first = Ranks(2, command(dataset, tmp_path / "two", *options, "parallel=sharded"), Fault(STEP, 25, signal.SIGTERM))
    assert first.wait() == [143, 143], first.output
    saved = stored(last_checkpoint(tmp_path / "two"))
    assert (len(saved["user.weights"]), len(saved["item.weights"])) == (401, 199)  # primes
    for count, parallel in [(1, "ddp"), (3, "sharded")]:
        out = shutil.copytree(tmp_path / "two", tmp_path / f"{parallel}{count}")
        ranks = Ranks(count, command(dataset, out, *options, f"parallel={parallel}"))
        assert ranks.wait() == [0] * count, ranks.output
        assert "Resuming the fit from step 30." in ranks.output
        assert_same_run(out, expected, exactly=False)


@pytest.mark.sharded
def test_sharded_ranks_resume_bit_for_bit(dataset, tmp_path):
    def job(name, *faults):
        options = ["method=tide", "method.dim=6", "parallel=sharded", "train.epochs=1", "refit=false"]
        return Ranks(2, command(dataset, tmp_path / name, *options), *faults).wait()

    assert (job("whole"), job("cut", Fault(STEP, 5, signal.SIGTERM)), job("cut")) == ([0, 0], [143, 143], [0, 0])
    assert_same_weights(last_checkpoint(tmp_path / "cut"), last_checkpoint(tmp_path / "whole"), exactly=True)


def test_a_finished_run_says_so_and_changes_nothing(dataset, undisturbed, capsys):
    def contents():
        return {path: path.stat().st_mtime_ns for path in undisturbed.path.rglob("*") if path.is_file()}

    before = contents()
    finish(dataset, undisturbed.path)
    assert "has already finished" in capsys.readouterr().out
    assert contents() == before


def test_more_epochs_are_allowed(dataset, undisturbed, tmp_path):
    finish(dataset, tmp_path / "run", "train.epochs=1")
    free = ["checkpoint.every_steps=9", "checkpoint.keep=1", "train.workers=1", "train.log_every=7", "parallel=ddp"]
    assert_same_run(finish(dataset, tmp_path / "run", *free), undisturbed)


@pytest.mark.parametrize(
    "change",
    ["method=invcf", "seed=1", "method.dim=4", "method.rate=0.5", "train.batch_size=512", "train.group_size=32"]
    + ["train.order=time", "train.patience=1", "backbone=lightgcn", "refit=false"]
    + ["train.epochs=2", "train.max_steps=5"],
)
def test_an_option_that_changes_the_result_is_refused_by_name(dataset, undisturbed, change):
    with pytest.raises(UserError, match=f"was trained with {change.partition('=')[0]}="):
        finish(dataset, undisturbed.path, change)
    assert_same_run(undisturbed.path, undisturbed)


def test_a_log_is_compared_by_its_rows(tmp_path, dataset, capsys):
    log = small_log(tmp_path / "log.parquet", rows=3000)
    run = finish(log, tmp_path / "run")
    pq.write_table(pq.read_table(log), log, compression="none")
    finish(log, run.path)
    assert "has already finished" in capsys.readouterr().out
    pq.write_table(pq.read_table(log)[1:], log)
    for other in (log, dataset.path):
        with pytest.raises(UserError, match=f"other data: {other} has changed"):
            finish(other, run.path)
    with pytest.raises(UserError, match="split="):
        finish(log, run.path, "split=random")


def test_overwrite_replaces_a_run_but_not_a_restarted_jobs_own(dataset, undisturbed, tmp_path, monkeypatch, capsys):
    job = command(dataset, tmp_path / "run", "overwrite=true")
    other = finish(dataset, tmp_path / "run", "seed=1", "train.epochs=1")
    weights = np.array(stored(last_checkpoint(other))["user.weights"])
    assert Ranks(1, job, Fault(STEP, 15, signal.SIGTERM)).wait() == [143]
    assert np.array_equal(stored(last_checkpoint(other))["user.weights"], weights)
    for restarts, said in [("0", "Resuming the fit from step 20"), ("1", "has already finished"), ("0", "Training")]:
        capsys.readouterr()
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        assert_same_run(finish(dataset, other.path, "overwrite=true"), undisturbed)
        assert said in capsys.readouterr().out
