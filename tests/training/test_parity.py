"""The number of ranks and the placement do not change the model."""

import pytest
from support import assert_same_weights, last_checkpoint, on_ranks, stored, train

from distrib.runs.run import Run

METHODS = ["invcf", "tide", "softmax", "bpr"]
# Five groups, the last one short, so that the ranks' shares are unequal.
FIFTY_STEPS = ["train.max_steps=50", "train.batch_size=600", "train.patience=0", "refit=false"]
CASES = {method: [f"method={method}", *FIFTY_STEPS] for method in METHODS} | {
    "one_step": ["method=tide", "train.max_steps=1", "method.l2=0.1", "refit=false"],
    "idle_rank_in_time_order": ["method=invcf", "train.max_steps=25", "train.batch_size=256", "train.order=time"],
    "in_tensors": ["method=invcf", "train.max_steps=25", "train.batch_size=256", "kernels=tensor", "refit=false"],
    "padded_width": ["method=bpr", "method.dim=6", "train.epochs=1"],
}


@pytest.fixture(scope="module")
def reference(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    return {name: train(dataset, folder / name, "parallel=ddp", *case) for name, case in CASES.items()}


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [(2, "ddp"), (3, "ddp"), *(pytest.param(ranks, "sharded", marks=pytest.mark.sharded) for ranks in (1, 2, 3))],
)
def test_ranks_and_placements_agree(dataset, reference, tmp_path, ranks, parallel):
    shared = ["train", f"data={dataset.path}", f"parallel={parallel}", "device=cpu"]
    names = list(CASES) if ranks == 3 else [*METHODS, "one_step"]
    assert not any(on_ranks(ranks, [[*shared, f"out={tmp_path / name}", *CASES[name]] for name in names]))
    for name in names:
        expected = reference[name]
        run = Run(tmp_path / name)
        assert_same_weights(last_checkpoint(expected), last_checkpoint(run))
        assert_same_weights(expected.weights_path("served"), run.weights_path("served"))
        metrics = run.metrics
        assert (metrics["train"]["parallel"], metrics["train"]["ranks"]) == (parallel, ranks)
        assert metrics["test"]["users"] == expected.metrics["test"]["users"]
        assert metrics["test"]["ndcg@20"] == pytest.approx(expected.metrics["test"]["ndcg@20"], abs=1e-3)
        losses = [[point["loss"] for point in each["train"]["curve"]] for each in (metrics, expected.metrics)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_every_table_trains(reference):
    for method in METHODS:
        for name, values in stored(last_checkpoint(reference[method])).items():
            if name.endswith(".accumulators"):
                assert (values > 0).mean() > 0.95, (method, name)
