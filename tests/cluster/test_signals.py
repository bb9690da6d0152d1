"""Signals and kills at chosen moments, and ranks that die, stick or fail alone."""

import functools
import os
import time
from signal import SIGINT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR1

import psutil
import pytest
from cluster_support import STEP, Fault, Ranks, assert_same_run, command, finish, progress_of, wait_until

from distrib.errors import UserError
from distrib.jobs import source
from distrib.training.checkpoints import Checkpoints

SCORING = "distrib.evaluation.results:score_model"
WRITING = "distrib.jobs.source:TrainingData.write"


@pytest.mark.parametrize("number", [SIGTERM, SIGUSR1, SIGINT])
def test_a_signal_to_one_rank_stops_all_at_one_step(dataset, undisturbed, tmp_path, number):
    ranks = Ranks(2, command(dataset, tmp_path / "run"), Fault(STEP, 27, number, rank=1))
    assert ranks.wait() == [128 + number] * 2, ranks.output
    assert f"{number.name}: saved step 30 of the fit" in ranks.output and "Traceback" not in ranks.output
    assert progress_of(tmp_path / "run")["step"] == 30
    assert_same_run(finish(dataset, tmp_path / "run"), undisturbed, exactly=False)


def test_a_signal_at_any_other_time_loses_no_step(log, undisturbed, tmp_path):
    # Each attempt gets further than the last, and has this many steps saved in the fit and in the walk's last stage.
    moments = [
        (Fault("distrib.data.preparation.prepare:log_entries", 1, SIGTERM), 0, 0),
        (Fault("distrib.evaluation.baselines:Baselines.validated", 1, SIGUSR1), 0, 0),
        (Fault("distrib.training.learner:Learner.warm_up", 1, SIGTERM), 10, 0),
        (Fault("distrib.evaluation.selection:Validation.judge", 1, SIGUSR1), 30, 0),
        (Fault("distrib.training.loop:Loop._choose", 1, SIGTERM), 63, 0),
        (Fault(SCORING, 1, SIGUSR1), 63, 0),
        (Fault(SCORING, 1, SIGINT), 63, 0),
        (Fault(STEP, 5, SIGTERM), 63, 0),
        (Fault("distrib.files:copy_output", 1, SIGTERM), 63, int(undisturbed.manifest.models["served"].name[-9:])),
    ]
    out = tmp_path / "run"
    for fault, *steps in moments:
        ranks = Ranks(1, command(log, out), fault)
        assert ranks.wait() == [128 + fault.effect], (fault, ranks.output)
        assert "Traceback" not in ranks.output
        saved = [[int(path.name[-9:]) for path in out.glob(f"checkpoints/{phase}-*")] for phase in ("fit", "test_*")]
        assert [max(each, default=0) for each in saved] == steps, fault
        assert fault.function != STEP or "saved step 10 of the valid_" in ranks.output, ranks.output
        assert not [*tmp_path.rglob("*.partial"), *tmp_path.rglob("*.lock")]
    assert_same_run(finish(log, out), undisturbed)


def test_a_kill_inside_a_save_leaves_the_last_whole_checkpoint(dataset, undisturbed, tmp_path):
    moments = [
        (Fault(WRITING, 1, SIGKILL), None),
        (Fault("distrib.runs.weights:trust", 3, SIGKILL), None),
        (Fault("distrib.runs.weights:write_manifest", 2, SIGKILL), 10),
        (Fault("distrib.training.checkpoints:_remove", 3, SIGKILL), 15),
        (Fault("distrib.runs.run:Run.update_manifest", 2, SIGKILL), 20),
    ]
    options = ["checkpoint.every_steps=5", "checkpoint.keep=1"]
    for fault, resumed in moments:
        ranks = Ranks(1, command(dataset, tmp_path / "run", *options), fault)
        assert ranks.wait() == [-SIGKILL], (fault, ranks.output)
        assert f"Resuming the fit from step {resumed}." in ranks.output if resumed else "Resuming" not in ranks.output
        assert "cannot be used" not in ranks.output
    assert_same_run(finish(dataset, tmp_path / "run", *options), undisturbed)


@pytest.mark.parametrize(
    "fault",
    [Fault(STEP, 25, SIGKILL, 1), Fault(STEP, 25, SIGSTOP, 1), Fault(WRITING, 1, SIGSTOP, 0)],
    ids=["dead", "stuck", "stuck while preparing"],
)
def test_a_dead_or_stuck_rank_ends_the_job(dataset, tmp_path, fault):
    ranks = Ranks(2, command(dataset, tmp_path / "run", "train.timeout=4"), fault)
    assert ranks.wait(1 - fault.rank) == [1]
    assert "another rank has died, is stuck" in ranks.output and "Traceback" not in ranks.output


def test_a_job_asks_for_the_warning_that_its_saves_need(dataset, tmp_path, monkeypatch, capsys):
    # As if every save took a quarter of an hour.
    monkeypatch.setattr(Checkpoints, "longest_save", property(lambda self: 900, lambda self, seconds: None), False)
    finish(dataset, tmp_path / "run", "train.max_steps=20")
    assert "Stopping needs a warning of 2760 s, as a save takes 900 s." in capsys.readouterr().out


def _prepare_slowly(rank):
    write = source.TrainingData.write
    source.TrainingData.write = lambda *arguments: time.sleep(7) or write(*arguments)


def test_preparing_may_outlast_the_timeout(dataset, tmp_path):
    job = command(dataset, tmp_path / "run", "train.max_steps=1", "train.timeout=5")
    ranks = Ranks(2, job, before=_prepare_slowly)
    assert ranks.wait() == [0, 0], ranks.output


def test_a_later_ranks_own_error_is_said_before_any_rank_exits(dataset, tmp_path):
    fault = Fault(STEP, 5, UserError("only this node's disk has failed"), rank=1)
    ranks = Ranks(2, command(dataset, tmp_path / "run"), fault)
    # As torchrun does, stop the others when one fails.
    assert ranks.wait(0) == [1]
    assert "popshift (rank 1): only this node's disk has failed" in ranks.output


def test_two_jobs_do_not_write_to_one_out(dataset, undisturbed, tmp_path):
    first = Ranks(1, command(dataset, tmp_path / "run"), Fault(STEP, 35, SIGSTOP))
    wait_until(lambda: psutil.Process(first.processes[0].pid).status() == psutil.STATUS_STOPPED)
    for extra in ([], ["overwrite=true", "seed=1"]):
        with pytest.raises(UserError, match="another job is writing"):
            finish(dataset, tmp_path / "run", *extra)
    first.processes[0].kill()
    assert first.wait() == [-SIGKILL]
    assert_same_run(finish(dataset, tmp_path / "run"), undisturbed)


def _start_late(folder, rank):
    os.chdir(folder)
    time.sleep(2 * rank)


def test_ranks_that_start_two_seconds_apart_make_one_run(dataset, tmp_path):
    job = ["train", f"data={dataset.path}", "device=cpu", "method=bpr", "train.max_steps=2"]
    ranks = Ranks(2, job, before=functools.partial(_start_late, tmp_path))
    assert ranks.wait() == [0, 0], ranks.output
    assert [path.parent.name for path in [*tmp_path.iterdir(), *tmp_path.glob("*/*")]] == [tmp_path.name, "runs"]
