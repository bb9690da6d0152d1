"""The GPU's form of the step on two ranks, with a stand-in for CUDA graphs."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cluster_support import Ranks, assert_same_run, command, finish

from distrib.training import capture, tensor_step


class _Uncaptured:
    """Runs the function as a capture does, but records nothing."""

    fails, is_watched = False, True

    def __init__(self, function, *examples):
        if self.fails:
            raise RuntimeError("capture failed") from OSError("the planted cause")
        self._function = function
        function(*examples)

    def __call__(self, *arguments):
        results, _Uncaptured.is_watched = self._function(*arguments), False
        return results

    def close(self):
        pass


def _compile(fails, function, **options):
    def failing(*arguments):
        raise RuntimeError("backend='inductor' raised:") from OSError("the planted cause")

    return failing if fails and function.__name__ == "loss" else function


def _plant(what, rank):
    def watching(tensor, *arguments, **keywords):
        _Uncaptured.is_watched |= tensor.numel() == 1
        return all_reduce(tensor, *arguments, **keywords)

    def reading(tensor):
        assert _Uncaptured.is_watched or tensor.dtype != torch.float64, "a stuck graph would never time out"
        return item(tensor)

    all_reduce, item, dist.all_reduce = dist.all_reduce, torch.Tensor.item, watching
    mock.patch.object(torch.Tensor, "item", reading).start()
    capture.is_possible, tensor_step.Captured = lambda device: True, _Uncaptured
    _Uncaptured.fails, torch.compile = what == "captured" and rank, partial(_compile, what == "compiled" and rank)


@pytest.mark.parametrize("what", ["compiled", "captured"])
def test_a_failure_on_one_rank_is_named_and_all_go_on_without(dataset, tmp_path, what):
    # InvCF's ranks look up different numbers of ids.
    short = ["method=invcf", "train.max_steps=12", "refit=false"]
    job = command(dataset, tmp_path / "run", "kernels=tensor", "parallel=ddp", "train.compile=true", *short)
    ranks = Ranks(2, job, before=partial(_plant, what))
    assert ranks.wait() == [0, 0], ranks.output
    assert f"could not be {what} (the planted cause, on rank 1)" in ranks.output
    assert_same_run(tmp_path / "run", finish(dataset, tmp_path / "alone", *short), exactly=False)
