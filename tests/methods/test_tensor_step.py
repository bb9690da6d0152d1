"""What a GPU needs of the step, checked without one. test_method_contract.py has its parity on one and two ranks."""

from functools import partial

import pytest
import replayed_graph
import torch
from method_cases import BACKBONE_CASES, PLACEMENTS, TRAINED, open_model, rows_at

from distrib.errors import UserError
from distrib.kernels import adagrad, gather, index
from distrib.models.methods.bpr import BPR
from distrib.parallel.world import World, join
from distrib.training.learner import Learner
from distrib.training.packing import tensors_of
from distrib.training.tensor_step import TensorStep

SMALL = ["method.dim=8", "train.batch_size=1500", "train.group_size=32"]
CASES = {method: [f"method={method}"] for method in TRAINED} | {
    f"invcf-{name}": ["method=invcf", "method.augmentation=other", *case]
    for name, case in BACKBONE_CASES.items()
    if name != "mf"
}


def trained(dataset, *arguments, kernels="tensor", placement="ddp", **settings):
    """The state and the losses after some steps that cross the end of an epoch."""
    _, model, stream = open_model(dataset, *SMALL, *arguments)
    start = stream.steps_per_epoch - 2
    with join("cpu", kernels=kernels) as world:
        learner = Learner(model, placement, world)
        learner.tables.initialise(0)
        with learner.batches(stream, start, start + 4, **settings) as batches:
            losses = [learner.step(batch).clone() for batch in batches]
        tables = {name: shard.weights.clone() for name, shard in learner.tables.shards.items()}
    return tables | learner.dense.state() | {"losses": torch.stack(losses)}


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_step_reads_nothing_back_and_has_fixed_shapes_and_no_graph_break(dataset, name):
    """Meta tensors have no values, so a read or a shape that depends on one raises."""
    _, model, stream = open_model(dataset, *SMALL, *CASES[name])
    learner = Learner(model, "ddp", World(torch.device("meta")))
    step = TensorStep(learner.plain_step, rows_at(stream, 0))
    with replayed_graph.Recorder() as recorded:
        step(step.idle)
    assert {tensor.device.type for call in recorded.calls for tensor in tensors_of(call[1:])} == {"meta"}

    graphs = []
    torch.compiler.reset()
    step.compile_with(
        partial(torch.compile, fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    step(step.idle)
    step(step.idle.clone())
    assert len(graphs) == 3, "the draw, the loss and the update are each compiled once"


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("method", ["robust", "invcf", "sdro", "macr", "dice"])
def test_a_captured_step_trains_as_the_default_does(dataset, monkeypatch, capsys, method, placement):
    """These have random numbers, buffers, dense parameters, and a loss that follows the epoch."""
    expected = trained(dataset, f"method={method}", kernels="auto")
    replayed_graph.install(monkeypatch)
    assert_same(trained(dataset, f"method={method}", placement=placement, compiles=False, workers=1), expected)
    assert replayed_graph.Graph.replays == 4 and "could not" not in capsys.readouterr().out


def test_a_step_that_waits_for_the_device_runs_uncaptured_and_says_so(dataset, monkeypatch, capsys):
    loss = BPR.loss
    monkeypatch.setattr(BPR, "loss", lambda self, batch: loss(self, batch) * (2 if batch.epoch else 1))
    expected = trained(dataset, "method=bpr", kernels="auto")
    replayed_graph.install(monkeypatch)
    assert_same(trained(dataset, "method=bpr"), expected)
    assert "The step could not be captured (called a synchronizing CUDA operation)" in capsys.readouterr().out


@pytest.mark.parametrize(("seconds", "compiles"), [(1e9, False), (0, True)])
def test_only_a_long_job_compiles_and_a_machine_without_a_compiler_still_trains(
    dataset, monkeypatch, capsys, seconds, compiles
):
    def no_compiler(*arguments):
        raise RuntimeError("backend='inductor' raised:") from OSError("Failed to find C compiler\nand more")

    expected = trained(dataset, "method=bpr", kernels="auto")
    replayed_graph.install(monkeypatch)
    monkeypatch.setattr("distrib.training.tensor_step._SECONDS_THAT_REPAY_COMPILING", seconds)
    monkeypatch.setattr(torch, "compile", lambda function, **options: no_compiler)
    assert_same(trained(dataset, "method=bpr"), expected)
    assert ("could not be compiled (Failed to find C compiler)" in capsys.readouterr().out) == compiles
    assert replayed_graph.Graph.replays > 4


@pytest.mark.parametrize(("name", "workers"), [("tide", 0), ("invcf-lightgcn_scalable", 2)])
def test_an_index_too_large_for_the_device_is_read_on_the_host(dataset, monkeypatch, capsys, name, workers):
    expected = trained(dataset, *CASES[name], kernels="auto")
    replayed_graph.install(monkeypatch)
    monkeypatch.setattr(index, "free_bytes", lambda device: 10_000)
    assert_same(trained(dataset, *CASES[name], compiles=False, workers=workers), expected)
    assert "Drawing on the host" in capsys.readouterr().out and replayed_graph.Graph.replays == 4


@pytest.mark.usefixtures("several_cores")
def test_threads_read_a_large_logs_groups_side_by_side(dataset, monkeypatch):
    expected = trained(dataset, "method=tide", kernels="auto")
    monkeypatch.setattr("distrib.training.tensor_step._MOST_ROWS_READ_WHOLE", 0)
    assert_same(trained(dataset, "method=tide", workers=3), expected)


def test_running_out_of_device_memory_says_what_to_lower(dataset, monkeypatch):
    def allocate(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation")

    monkeypatch.setattr(adagrad, "new_rows", allocate)
    with pytest.raises(UserError, match="^the GPU ran out of memory; lower train.batch_size or method.dim[^\n]*$"):
        trained(dataset, "method=bpr")


def test_a_compiled_shuffle_gives_the_same_order_without_a_sort():
    keys, values, graphs = torch.rand(3, 128, generator=torch.manual_seed(0)), torch.arange(384).view(3, 128), []
    compiled = torch.compile(gather.in_order_of, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(keys, values).equal(gather.in_order_of(keys, values)) and "sort" not in graphs[0].code
