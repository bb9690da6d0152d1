"""Run these on your own GPUs with `pytest -m gpu`."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import PATIENCE, assert_same_weights, last_checkpoint, popshift, start_ranks, train

from distrib.errors import UserError
from distrib.kernels import index
from distrib.models.registry import method_names
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker
from distrib.runs.run import Run

pytestmark = pytest.mark.gpu
STEPS = ["train.max_steps=30", "train.batch_size=600", "train.patience=0", "refit=false"]
CASES = [[f"method={name}"] for name in method_names()] + [
    ["method=invcf", "backbone=lightgcn", f"backbone.form={form}"] for form in ("exact", "scalable")
]


def on_gpu(dataset, out, *arguments):
    popshift("train", f"data={dataset.path}", f"out={out}", "device=cuda", *arguments)
    return Run(out)


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_a_gpu_trains_and_ranks_as_the_cpu_does(dataset, tmp_path, capsys, case):
    expected, run = train(dataset, tmp_path / "cpu", *case, *STEPS), on_gpu(dataset, tmp_path / "gpu", *case, *STEPS)
    assert run.metrics["train"]["device"] == "cuda"
    assert "slow" not in capsys.readouterr().out, "the step fell back"
    assert_same_weights(last_checkpoint(expected), last_checkpoint(run))
    users = np.arange(dataset.num_users)
    for mode in run.model("served").method.modes:
        cpu, gpu = (
            Ranker(run.scorer("served", World(torch.device(device))), mode).dialed(0.5).top(users, 20, ["train"])
            for device in ("cpu", "cuda")
        )
        np.testing.assert_allclose(gpu.scores, cpu.scores, rtol=1e-4, atol=1e-5)
        assert (gpu.items == cpu.items).mean() > 0.99


@pytest.mark.parametrize("method", ["invcf", "tide", "robust"])
def test_the_compiled_step_gives_the_same_model(dataset, tmp_path, capsys, method):
    case = [f"method={method}", *STEPS]
    run = on_gpu(dataset, tmp_path / "gpu", *case, "train.compile=true")
    assert "slow" not in capsys.readouterr().out, "the step fell back"
    assert_same_weights(last_checkpoint(train(dataset, tmp_path / "cpu", *case)), last_checkpoint(run))


def test_draws_on_the_host_give_the_same_model(dataset, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(index, "free_bytes", lambda device: 0)
    run = on_gpu(dataset, tmp_path / "gpu", "method=tide", *STEPS)
    assert "Drawing on the host" in capsys.readouterr().out
    assert_same_weights(last_checkpoint(train(dataset, tmp_path / "cpu", "method=tide", *STEPS)), last_checkpoint(run))


KILLED_AT_STEP_25 = """
import itertools, os, signal, sys, time
from distrib import cli
from distrib.training.learner import Learner
step, count = Learner.step, itertools.count()
def slow_step(*arguments):
    time.sleep(0.02)
    return step(*arguments) if next(count) < 25 else os.kill(os.getpid(), signal.SIGKILL)
Learner.step = slow_step
cli.main(sys.argv[1:])
"""


def test_a_killed_job_resumes_to_the_same_model(dataset, tmp_path, capsys):
    case = ["method=tide", *STEPS, "checkpoint.every_steps=7"]
    command = ["train", f"data={dataset.path}", f"out={tmp_path / 'killed'}", "device=cuda", *case]
    assert subprocess.run([sys.executable, "-c", KILLED_AT_STEP_25, *command]).returncode == -signal.SIGKILL
    resumed = on_gpu(dataset, tmp_path / "killed", *case)
    assert "Resuming" in capsys.readouterr().out
    assert_same_weights(last_checkpoint(on_gpu(dataset, tmp_path / "whole", *case)), last_checkpoint(resumed))


def test_running_out_of_memory_is_one_line(dataset, tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2e8 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(UserError, match="^the GPU ran out of memory; lower train.batch_size"):
            on_gpu(dataset, tmp_path / "run", "method=invcf", *STEPS, "train.batch_size=131072")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("compiles", [False, True])
def test_two_replicas_stay_equal_even_on_one_gpu(dataset, tmp_path, compiles):
    case = ["method=invcf", *STEPS]
    command = ["train", f"data={dataset.path}", f"out={tmp_path / 'gpu'}", "device=cuda", "parallel=ddp", *case]
    ranks = start_ranks(
        2,
        [Path(__file__).with_name("cuda_rank.py"), *command, f"train.compile={compiles}"],
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0] and "slow" not in outputs[0], outputs
    assert_same_weights(last_checkpoint(train(dataset, tmp_path / "cpu", *case)), last_checkpoint(tmp_path / "gpu"))


@pytest.mark.parametrize("parallel", ["ddp", pytest.param("sharded", marks=pytest.mark.sharded)])
@pytest.mark.parametrize("method", ["invcf", "tide"])
def test_all_gpus_agree_with_the_cpu(dataset, tmp_path, method, parallel):
    case = [f"method={method}", *STEPS]
    command = ["train", f"data={dataset.path}", f"out={tmp_path / 'gpu'}", "device=cuda", f"parallel={parallel}", *case]
    ranks = start_ranks(torch.cuda.device_count(), ["-m", "distrib", *command])
    try:
        assert not any(rank.wait(PATIENCE) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert_same_weights(last_checkpoint(train(dataset, tmp_path / "cpu", *case)), last_checkpoint(tmp_path / "gpu"))
