"""`popshift plan`, and train's refusal of what cannot fit."""

import gc
import re
import resource
import sys
import weakref

import psutil
import pytest
from cluster_support import Ranks, command, finish
from support import ROOT, popshift, stored

from distrib import options
from distrib.commands import plan as planning
from distrib.commands.train_options import train_options
from distrib.errors import UserError
from distrib.jobs.train import train
from distrib.models.registry import method_names
from distrib.parallel import placement
from distrib.parallel.placement import try_torchrec


def plan(*arguments):
    return planning.plan(planning.parse(options.split_arguments(arguments)))


@pytest.mark.parametrize("method", ["invcf", "tide", "dice"])
def test_the_tables_are_those_that_train_makes(dataset, tmp_path, method):
    given = {"data": str(dataset.path), "method": method}
    run = train(train_options(given | {"out": tmp_path / "run", "train.max_steps": 1}))
    arrays = stored(run.weights_path("served"))
    size = sum(array.nbytes for name, array in arrays.items() if ":" not in name)
    assert plan(f"data={dataset.path}", f"method={method}").footprint.tables == size


@pytest.mark.parametrize("method", method_names())
def test_every_method_can_be_planned_from_counts(method):
    tables = plan("users=2000000000", "items=2000000000", f"method={method}").footprint.tables
    # At least one table of 64 floats a row, and under a thousand floats for a user and an item.
    assert tables == 0 if method == "popular" else 500e9 < tables < 8000e9


def test_the_default_plans_for_its_counted_tables_and_histories():
    job = ["users=100000", "items=10000", "rows=5000000", "gpus_per_node=1"]
    with_near, without = (plan(*job, *more).footprint for more in ([], ["method.without=[near]"]))
    assert with_near.gpu_indexes - without.gpu_indexes == 2 * (with_near.indexes - without.indexes) == 10000 * 256 * 8
    assert without.gpu_indexes == 5000000 * 12 + 10000 * 160 * 8


@pytest.mark.sharded
def test_sharding_divides_the_tables_and_the_batch_feeds_every_rank(capsys):
    job = ["users=2400000", "items=240000", "rows=100000", "method=bpr", "method.dim=64"]
    alone, spread = plan(*job), plan(*job, "nodes=3", "gpus_per_node=8", "parallel=sharded")
    assert (alone.placement, alone.batch_size, alone.footprint.tables) == ("ddp", 1024, 2_640_000 * 65 * 4)
    assert (spread.batch_size, spread.footprint.tables) == (24 * 128, 110_000 * 65 * 4)
    assert "would leave 16 without rows" in capsys.readouterr().out
    assert plan(*job, "nodes=24", "parallel=ddp").footprint.tables == alone.footprint.tables


@pytest.mark.sharded
@pytest.mark.parametrize(
    ("shape", "placement", "reason"),
    [
        (["users=5000000", "train.batch_size=1024"], "ddp on the first rank", "too small"),
        (["users=5000000", "train.batch_size=32768"], "ddp", "it is the faster"),
        (["users=5000000", "train.batch_size=262144", "nodes=8"], "sharded", "it is the faster"),
        (["users=500000000", "train.batch_size=32768"], "sharded", "do not fit"),
    ],
)
def test_auto_takes_the_faster_placement_that_fits(capsys, shape, placement, reason):
    made = plan("items=1000000", "method=invcf", "gpus_per_node=8", *shape)
    assert made.placement == placement and reason in made.reason
    shown = capsys.readouterr().out
    assert shown.startswith("invcf on mf") and re.search(r"\npopularity_item .* data_parallel +all +GPU", shown)
    assert bool(re.search(r"\nuser .* row_wise +all +GPU", shown)) == (placement == "sharded")


@pytest.mark.sharded
def test_tables_larger_than_the_gpus_go_to_the_host_if_it_has_room(capsys):
    job = ["users=1000000000", "items=1000000", "method=bpr", "method.dim=64", "gpus_per_node=4", "memory_gb=16"]
    made = plan(*job, "host_memory_gb=1000")
    assert {name: each.in_host_memory for name, each in made.shardings.items()} == {"user": True, "item": False}
    assert made.footprint.host_tables == 250_000_000 * 64 * 4
    # 260 GB of tables need 19 such GPUs, filled to nine tenths.
    assert re.search("It fits .*; nodes=5 would keep every table on the GPUs", capsys.readouterr().out)
    plan(*job, "host_memory_gb=300")
    assert "does not fit in a node's 300.00 GB" in capsys.readouterr().out
    made = plan(*job, "nodes=5")
    assert not made.footprint.host_tables and made.footprint.saving < 300e6
    assert re.search(r"It fits .* if each node has 16\d.\d+ GB of host memory", capsys.readouterr().out)
    plan(*job, "parallel=ddp")
    assert "more nodes would not help" in capsys.readouterr().out


def test_a_login_node_whose_fbgemm_needs_a_driver_still_plans(capsys, monkeypatch, request):
    monkeypatch.setitem(sys.modules, "distrib.parallel.fused", None)
    try_torchrec.cache_clear()
    request.addfinalizer(try_torchrec.cache_clear)
    made = plan("users=8000000", "items=8000", "method=bpr", "gpus_per_node=8", "parallel=sharded")
    assert made.footprint.tables == 1_001_000 * 65 * 4 and "split evenly" in capsys.readouterr().out


def test_the_manuals_examples_run(dataset, capsys):
    examples = re.findall("^popshift plan (.*)", (ROOT / "docs" / "cluster.md").read_text(), re.MULTILINE)
    for example in examples:
        plan(*example.replace("data=dataset", f"data={dataset.path}").split())
    assert capsys.readouterr().out.count("Placement: ") == len(examples) > 0


def test_it_names_the_fewest_nodes_that_fit(capsys):
    job = ["users=100000000", "items=1000000", "method=bpr", "method.dim=256", "memory_gb=32", "parallel=sharded"]
    plan(*job)
    assert "does not fit in the 32.00 GB that a rank has; nodes=5 would" in capsys.readouterr().out
    plan(*job, "nodes=5")
    assert "It fits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["users=5"], "both users= and items="),
        (["data=x", "users=5"], "not both"),
        (["users=5", "items=5", "gpus_per_node=2", "device=cpu"], "one rank a GPU"),
        (["users=5", "items=5", "nodes=0"], "nodes=0 must be at least 1"),
        (["users=5", "items=5", "method.dimm=3"], "did you mean method.dim"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(UserError, match=message):
        popshift("plan", *arguments)


@pytest.mark.parametrize("kernels", ["auto", "tensor"])
def test_a_stage_of_the_walk_frees_its_tables_before_the_next_makes_its_own(
    dataset, tmp_path, monkeypatch, request, kernels
):
    made, alive = [], []

    def place(*arguments):
        alive.append(sum(each() is not None for each in made))
        made.append(weakref.ref(tables := placement.place(*arguments)))
        return tables

    monkeypatch.setattr("distrib.training.learner.place", place)
    gc.disable()
    request.addfinalizer(gc.enable)
    finish(dataset, tmp_path / "run", "train.max_steps=2", f"kernels={kernels}")
    assert alive == [0, 0, 0]


def _allow_one_more_gigabyte(rank):
    limit = psutil.Process().memory_info().data + 10**9
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts mapped memory against `ulimit -d`")
def test_train_refuses_what_cannot_fit_and_leaves_nothing(dataset, tmp_path):
    huge = command(dataset, tmp_path / "run", "method=softmax", "method.dim=2048", "train.batch_size=65536")
    ranks = Ranks(1, huge, before=_allow_one_more_gigabyte)
    assert ranks.wait() == [1]
    assert "needs at least" in ranks.output and "popshift plan" in ranks.output
    assert not list(tmp_path.iterdir())
    assert Ranks(1, command(dataset, tmp_path / "run"), before=_allow_one_more_gigabyte).wait() == [0]
