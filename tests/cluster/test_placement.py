"""Which placement is taken, and the sharded step under each of the planner's choices."""

import os
import sys
import traceback
from unittest import mock

import numpy as np
import pytest
import torch
from cluster_support import Ranks, assert_same_run, command, finish
from support import assert_same_weights, last_checkpoint

from distrib import resources
from distrib.errors import UserError
from distrib.models.table import Table
from distrib.parallel import placement, sharding
from distrib.parallel.world import join
from distrib.runs.run import Run

pytestmark = pytest.mark.sharded
KERNELS = "fbgemm_gpu.split_table_batched_embeddings_ops_training.SplitTableBatchedEmbeddingBagsCodegen"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


def _on_two_machines(rank):
    os.environ.update(LOCAL_WORLD_SIZE="1", LOCAL_RANK="0")


def _with_a_fast_network(rank):
    _on_two_machines(rank)
    placement._COSTS["cpu"] = placement._COSTS["cpu"]._replace(between_nodes=1e12, ddp_seconds=0)


def _make_sharded_the_faster(rank):
    _with_a_fast_network(rank)
    placement._COSTS["cpu"] = placement._COSTS["cpu"]._replace(sharded_seconds=-1)


def _without_a_kernel_on_the_second_rank(rank):
    _make_sharded_the_faster(rank)
    if rank == 1:
        mock.patch(f"{KERNELS}.forward", side_effect=RuntimeError(NO_KERNEL)).start()


def _with_only_large_tables(rank):
    _make_sharded_the_faster(rank)
    sharding.SMALL_TABLE_BYTES = 0


@pytest.mark.parametrize(
    ("before", "taken", "reason"),
    [
        (None, "ddp", "the ranks share one copy of the tables, but a step of 256 rows is too small to gain much"),
        (_on_two_machines, "ddp on the first rank", "a step of 256 rows is too small to gain much from 2 ranks"),
        (_with_a_fast_network, "ddp", "the tables fit on each rank, and it is the faster"),
        (_with_only_large_tables, "sharded", "it is the faster"),
        (_without_a_kernel_on_the_second_rank, "ddp", f"TorchRec and FBGEMM do not work on this machine ({NO_KERNEL})"),
    ],
)
def test_auto_takes_the_faster_placement_that_works(dataset, undisturbed, tmp_path, before, taken, reason):
    ranks = Ranks(2, command(dataset, tmp_path / "run"), before=before)
    assert ranks.wait() == [0, 0], ranks.output
    assert f"parallel=auto takes {taken}: {reason}" in ranks.output
    assert Run(tmp_path / "run").metrics["train"]["parallel"] == taken.split()[0]
    assert_same_run(tmp_path / "run", undisturbed, exactly=False)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (mock.patch.object(placement, "has_torchrec", lambda: False), "are not installed"),
        (mock.patch.dict(sys.modules, {"distrib.parallel.fused": None}), "do not work on this machine"),
        (mock.patch(f"{KERNELS}.forward", side_effect=NotImplementedError), "NotImplementedError"),
        (mock.patch.object(torch.Tensor, "backward"), "left a row unchanged"),
    ],
    ids=["absent", "does not load", "no kernel", "does not update"],
)
def test_an_explicit_sharded_never_falls_back(dataset, tmp_path, request, fault, cause):
    placement.try_torchrec.cache_clear()
    request.addfinalizer(placement.try_torchrec.cache_clear)
    with fault, pytest.raises(UserError, match=f"parallel=sharded needs TorchRec.*{cause}"):
        finish(dataset, tmp_path / "run", "parallel=sharded")
    assert not list(tmp_path.iterdir())


def test_the_default_trains_and_ranks_from_tables_split_by_rows(dataset, tmp_path):
    job = ["method=robust", "train.epochs=1", "train.patience=0"]
    alone = finish(dataset, tmp_path / "alone", *job)
    ranks = Ranks(2, command(dataset, tmp_path / "run", *job, "kernels=tensor"), before=_with_only_large_tables)
    assert ranks.wait() == [0, 0] and "parallel=sharded" in ranks.output, ranks.output
    assert_same_weights(last_checkpoint(tmp_path / "run"), last_checkpoint(alone))
    assert Run(tmp_path / "run").metrics["test"]["ndcg@20"] == pytest.approx(alone.metrics["test"]["ndcg@20"], abs=1e-3)


def _leave_the_steps_to_the_first(rank):
    mock.patch("distrib.jobs.footprint.by_speed", return_value=[placement.FIRST_RANK]).start()


def test_ranks_that_take_no_steps_still_count_and_rank_with_the_first(dataset, tmp_path):
    job = ["method=robust", "train.epochs=1"]
    alone = finish(dataset, tmp_path / "alone", *job)
    ranks = Ranks(2, command(dataset, tmp_path / "run", *job), before=_leave_the_steps_to_the_first)
    assert ranks.wait() == [0, 0] and "on the first rank" in ranks.output, ranks.output
    assert_same_weights(alone.weights_path("served"), Run(tmp_path / "run").weights_path("served"), exactly=True)
    assert Run(tmp_path / "run").metrics["test"]["ndcg@20"] == pytest.approx(alone.metrics["test"]["ndcg@20"], abs=1e-3)


SPECS = [
    Table("user", "user", 50, 8, 0.1, init_std=0.1),
    Table("item", "item", 31, 8, 0.1, init_std=0.1),
    Table("bias", "item", 31, 1, 0.3, init_std=0.1),
    Table("fixed", "item", 31, 6, 0.0, init_std=0.1, frozen=True),
    Table("unread", "item", 31, 12, 0.0, init_std=0.1, frozen=True),
    Table("hot", "item", 31, 8, 0.1, init_std=0.1, categories=np.arange(31) % 3),
]


class ReadsBack(torch.overrides.TorchFunctionMode):
    """Notes each call that would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if getattr(function, "__name__", "") in ("tolist", "item", "__bool__", "__int__", "__index__", "nonzero"):
            self.reads.append(traceback.extract_stack(limit=2)[0].line)
        return function(*arguments, **keywords or {})


def _steps_equal_ddps_and_read_nothing_back(rank):
    from distrib.kernels import forms
    from distrib.parallel import sharded

    random = torch.Generator().manual_seed(rank)
    # The second rank asks for no user.
    counts = {spec.name: 0 if rank and spec.name == "user" else 3 for spec in SPECS} | {"unread": 0}
    steps = [
        {spec.name: torch.randperm(spec.num_rows, generator=random)[: counts[spec.name]] for spec in SPECS}
        for _ in range(4)
    ]
    with join("cpu") as world:
        for kernels, kind in [(kernels, kind) for kernels in ("auto", "tensor") for kind in ("row_wise", "table_wise")]:
            plan = {
                spec.name: sharding.Sharding(kind, place % 2 * (kind == "table_wise"))
                for place, spec in enumerate(SPECS)
            }
            plan["hot"] = sharding.Sharding("data_parallel")
            with forms.chosen(kernels), mock.patch.object(sharded, "plan_shardings", return_value=plan):
                tables = placement.place(SPECS, "sharded", world)
            oracle = placement.ReplicatedTables(SPECS, world)
            for each in (tables, oracle):
                each.initialise(seed=0)
            for ids, following in zip(steps, [*steps[1:], None], strict=True):
                if following:
                    tables.look_ahead(following)
                with ReadsBack() as mode:
                    found = tables.lookup(ids)
                # The first lookup was not announced. FBGEMM counts its steps on the host.
                reads = [line for line in mode.reads if "iter_cpu" not in line]
                assert bool(reads) == (ids is steps[0]), reads
                for each, vectors in ((tables, found), (oracle, oracle.lookup(ids))):
                    each.apply_gradients(
                        {name: rows.detach().cos() for name, rows in vectors.items() if not tables.specs[name].frozen}
                    )
            for spec in SPECS:
                rows, (start, stop) = np.arange(spec.num_rows), tables.owned_range(spec.name)
                torch.testing.assert_close(tables.read(spec.name, rows), oracle.read(spec.name, rows))
                shard = tables.shards[spec.name]
                accumulators = shard.accumulators[start - shard.start : stop - shard.start] * shard.accumulator_scale
                torch.testing.assert_close(accumulators, oracle.shards[spec.name].accumulators[start:stop])
    sys.exit(0)


def test_each_sharding_gives_ddps_tables_and_ids_travel_a_step_ahead():
    ranks = Ranks(2, [], before=_steps_equal_ddps_and_read_nothing_back)
    assert ranks.wait() == [0, 0], ranks.output


def test_a_slurm_job_keeps_to_its_own_memory(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert resources.most_host_bytes(local_ranks=2) == 200 << 20
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "300")
    assert resources.most_host_bytes(local_ranks=1) == 300 << 20
