"""What every method promises on every backbone and placement. Its textbook loss is in test_textbook_losses.py."""

import math
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from method_cases import BACKBONE_CASES, PLACEMENTS, TRAINED
from support import TASTES, assert_same_weights, last_checkpoint, on_ranks, popshift, small_log, stored

from distrib import options
from distrib.commands.train_options import train_options
from distrib.data.preparation.prepare import PrepareOptions, prepare
from distrib.jobs.train import fit_only
from distrib.models.method import CosineMethod
from distrib.models.registry import method_class, method_names
from distrib.parallel.world import World, join
from distrib.runs.run import Run
from distrib.runs.weights import StoredWeights

STOP, STEPS = 14, 20
# Three groups, the last one short, so that two ranks have unequal shares. An epoch is four steps, and its last leaves
# the second rank only padding.
COMMON = ["train.batch_size=370", f"train.max_steps={STEPS}", "train.patience=0", "train.workers=0", "refit=false"]
# The resumed steps then cross BC's freeze, and DICE's negatives follow popularity though the catalogue is small.
OWN = {"bc": ["method.popularity_epochs=4"], "dice": ["method.pool=10", "method.margin=5"]}


def arguments(method, backbone):
    chosen = [f"method={method}", *BACKBONE_CASES[backbone], *COMMON]
    if method not in TRAINED:
        return chosen
    # A cosine's steps are relative to the vectors' length, which starts small.
    rate = 0.02 if issubclass(method_class(method), CosineMethod) else 0.15
    return [*chosen, "method.dim=16", f"method.rate={rate}", *OWN.get(method, [])]


# These start on the two ranks, one of which gets no rows: they have dense weights or statistics of the whole batch.
FRESH = {
    f"{method}-idle_rank": [*arguments(method, "mf"), "train.batch_size=128"]
    for method in ("cd2an", "dice", "macr", "sam_reg", "sdro")
} | {method: arguments(method, "mf") for method in method_names() if method not in TRAINED}
CASES = {
    f"{method}-{backbone}": arguments(method, backbone)
    for method in TRAINED
    for backbone in BACKBONE_CASES
    # The default has no encoder for a backbone to change.
    if method != "robust" or backbone == "mf"
} | FRESH


def serving(run):
    return ["recommend", f"run={run}", f"out={run}.parquet", "exclude=[train,valid]", "device=cpu"]


def lists_of(run):
    lists = {}
    for row in pq.read_table(f"{run.path}.parquet").sort_by("rank").to_pylist():
        lists.setdefault(row["user_id"], []).append(row["item_id"])
    return lists


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    log = small_log(folder / "log.parquet", users=151, items=101, rows=2500)
    return prepare(PrepareOptions(input=str(log), out=str(folder / "dataset")))


@pytest.fixture(scope="module")
def truth(planted):
    """Each test user's liked items that they did not have before, by the log's own ids."""
    users, items = planted.ids("user").to_pylist(), planted.ids("item").to_pylist()
    rows = pq.read_table(planted.path / "rows.parquet").to_pylist()
    before = {(row["user"], row["item"]) for row in rows if planted.splits[row["split"]] != "test"}
    found = {}
    for row in rows:
        if row["liked"] and (row["user"], row["item"]) not in before:
            found.setdefault(users[row["user"]], set()).add(items[row["item"]])
    return found


def fit(dataset, out, arguments):
    """On one rank, and not scored."""
    chosen = train_options(options.split_arguments([f"data={dataset.path}", f"out={out}", "parallel=ddp", *arguments]))
    with join("cpu", kernels=chosen.kernels) as world:
        return fit_only(chosen, world)


def on_two_ranks(dataset, placement, arguments_by_out):
    shared = ["train", f"data={dataset.path}", f"parallel={placement}", "device=cpu"]
    errors = on_ranks(2, [[*shared, f"out={out}", *own] for out, own in arguments_by_out.items()], timeout=3600)
    assert not any(errors), errors


def kernels(name, placement):
    """Every method and backbone runs in tensors under `ddp`. Both placements get some cases in each form."""
    in_tensors = (name not in FRESH or "sdro" in name) if placement == "ddp" else name.startswith(("invcf", "sdro"))
    return "kernels=tensor" if in_tensors else "kernels=auto"


@pytest.fixture(scope="module")
def on_one_rank(planted, tmp_path_factory):
    """By name: the fit that was never stopped, and the folder of one in tensors that stopped in mid-epoch."""
    folder, found = tmp_path_factory.mktemp("one_rank"), {}
    for name, own in CASES.items():
        stopped = folder / f"{name}-stopped"
        if name not in FRESH:
            fit(planted, stopped, [*own, f"train.max_steps={STOP}", "kernels=tensor"])
        found[name] = fit(planted, folder / name, own), stopped
    return found


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_two_ranks_resume_match_one_rank_learn_and_serve_what_they_scored(
    planted, on_one_rank, truth, tmp_path, subtests, placement
):
    for name in CASES.keys() - FRESH.keys():
        shutil.copytree(on_one_rank[name][1], tmp_path / name)
    on_two_ranks(planted, placement, {tmp_path / name: [*own, kernels(name, placement)] for name, own in CASES.items()})
    for name, (expected, stopped) in on_one_rank.items():
        with subtests.test(name):
            run = Run(tmp_path / name)
            assert (run.metrics["train"]["parallel"], run.metrics["train"]["ranks"]) == (placement, 2)
            popshift(*serving(run.path))
            assert_serves_what_it_scored(run, truth)
            if run.options.method.name not in TRAINED:
                continue
            assert_same_training(run, expected)
            if name not in FRESH:
                assert_resumed(run, stopped)
                assert_learned_the_tastes(run)


def assert_same_training(run, expected):
    assert run.metrics["train"]["steps"] == STEPS
    assert_same_weights(last_checkpoint(run), expected.checkpoint)
    losses = [[point["loss"] for point in curve] for curve in (run.metrics["train"]["curve"], expected.progress.curve)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    frozen = [spec.name for spec in run.model("held_out").specs if spec.frozen]
    for name, values in stored(last_checkpoint(run)).items():
        if name.endswith("accumulators") and values.size and name.partition(".")[0] not in frozen:
            assert (values > 0).mean() > 0.9, f"{name} did not train"


def assert_resumed(run, stopped):
    """A run that began again would have timed its first epoch afresh."""
    before = StoredWeights(last_checkpoint(stopped), World(torch.device("cpu"))).progress["curve"]
    assert before and run.metrics["train"]["curve"][: len(before)] == before


def assert_learned_the_tastes(run):
    firsts = [(user, item) for user, items in lists_of(run).items() for item in items[:3]]
    to_taste = np.mean([(int(user[1:]) - int(item[1:])) % TASTES == 0 for user, item in firsts])
    assert to_taste > 3 / TASTES, f"{to_taste:.2f} of the top items are to the user's taste; chance is {1 / TASTES}"


def assert_serves_what_it_scored(run, truth):
    lists, gains = lists_of(run), [1 / math.log2(rank + 2) for rank in range(20)]
    ndcg = [
        sum(gain for gain, item in zip(gains, lists[user], strict=True) if item in liked) / sum(gains[: len(liked)])
        for user, liked in truth.items()
    ]
    assert run.metrics["test"]["users"] == len(ndcg)
    assert run.metrics["test"]["ndcg@20"] == pytest.approx(np.mean(ndcg), abs=1e-9)


@pytest.mark.parametrize("method", TRAINED)
def test_one_rank_resumes_bit_for_bit(planted, on_one_rank, tmp_path, method):
    (expected, _), own = on_one_rank[f"{method}-mf"], CASES[f"{method}-mf"]
    fit(planted, tmp_path / "run", [*own, f"train.max_steps={STOP}"])
    resumed = fit(planted, tmp_path / "run", own)
    assert_same_weights(resumed.checkpoint, expected.checkpoint, exactly=True)
