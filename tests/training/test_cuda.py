"""Run these on your own GPUs with `pytest -m gpu`."""

import numpy as np
import pytest
import torch
from support import assert_same_weights, last_checkpoint, on_ranks, popshift, train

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
def test_a_gpu_trains_and_ranks_as_the_cpu_does(dataset, tmp_path, case):
    expected, run = train(dataset, tmp_path / "cpu", *case, *STEPS), on_gpu(dataset, tmp_path / "gpu", *case, *STEPS)
    assert run.metrics["train"]["device"] == "cuda"
    assert_same_weights(last_checkpoint(expected), last_checkpoint(run))
    users = np.arange(dataset.num_users)
    for mode in run.model("served").method.modes:
        cpu, gpu = (
            Ranker(run.scorer("served", World(torch.device(device))), mode).dialed(0.5).top(users, 20, ["train"])
            for device in ("cpu", "cuda")
        )
        np.testing.assert_allclose(gpu.scores, cpu.scores, rtol=1e-4, atol=1e-5)
        assert (gpu.items == cpu.items).mean() > 0.99


def test_a_gpu_resumes(dataset, tmp_path):
    whole = on_gpu(dataset, tmp_path / "whole", "method=tide", "train.max_steps=20")
    on_gpu(dataset, tmp_path / "parts", "method=tide", "train.max_steps=7")
    parts = on_gpu(dataset, tmp_path / "parts", "method=tide", "train.max_steps=20")
    assert_same_weights(last_checkpoint(whole), last_checkpoint(parts))


@pytest.mark.parametrize("parallel", ["ddp", pytest.param("sharded", marks=pytest.mark.sharded)])
@pytest.mark.parametrize("method", ["invcf", "tide"])
def test_all_gpus_agree_with_the_cpu(dataset, tmp_path, method, parallel):
    case = [f"method={method}", *STEPS]
    command = ["train", f"data={dataset.path}", f"out={tmp_path / 'gpu'}", "device=cuda", f"parallel={parallel}", *case]
    assert on_ranks(torch.cuda.device_count(), [command], backend="nccl") == [None]
    assert_same_weights(last_checkpoint(train(dataset, tmp_path / "cpu", *case)), last_checkpoint(tmp_path / "gpu"))
