"""Tables under TorchRec's DistributedModelParallel, which FBGEMM updates inside the backward pass."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import ComputeDevice, EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torch import Tensor
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.comm_ops import set_gradient_division
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import Awaitable, ShardingPlan

from distrib.kernels.adagrad import EPSILON
from distrib.models.table import Table
from distrib.parallel.sharding import Sharding, padded_width
from distrib.parallel.tables import Shard, rows_per_rank
from distrib.parallel.world import World

# CUDA runs a bag's ids one after another, so a lookup is spread over many. Every rank must use the same number.
_CUDA_BAGS = 2048

# TorchRec trips a deprecation notice there on every rank, which users can do nothing about.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)
# By default an id out of range silently reads row 0.
os.environ.setdefault("FBGEMM_TBE_BOUNDS_CHECK_MODE", "0")


class Collection:
    """Tables of one dimension and rate. `pooled` takes FBGEMM's faster kernel for CPUs, with one table a rank."""

    def __init__(self, specs: Sequence[Table], shardings: Mapping[str, Sharding], world: World, pooled: bool) -> None:
        self.names, self._spec = [spec.name for spec in specs], specs[0]
        self._bags = torch.arange(1 if pooled else _CUDA_BAGS, device=world.device)
        # Each rank's loss is already its part of the global mean.
        set_gradient_division(False)
        # Padding shrinks a row's mean squared gradient. This undoes its effect on the step.
        shrink = math.sqrt(self._spec.dim / padded_width(self._spec))
        sharder = EmbeddingCollectionSharder(_adagrad(self._spec.rate * shrink, EPSILON * shrink))
        collection = unplaced_collection(specs, world.size)
        plan = construct_module_sharding_plan(
            collection,
            {name: _generator(shardings[name], world) for name in self.names},
            sharder=sharder,
            local_size=world.local_size,
            world_size=world.size,
            device_type=world.device.type,
        )
        self._model = DistributedModelParallel(
            collection, device=world.device, plan=ShardingPlan({"": plan}), sharders=[sharder], init_data_parallel=False
        )
        self._sharded = self._model.module
        if pooled:
            _pool_single_ids(self._sharded)

    def shard(self, name: str, start: int, stop: int) -> Shard:
        """Views of this rank's rows, which are [start, stop), without the padding."""
        path, dim = f"embeddings.{name}.weight", self._spec.dim
        blocks = self._model.state_dict()[path].local_shards()
        if not blocks:
            return Shard(start, self._bags.new_empty((0, dim)).float(), self._bags.new_empty(0).float())
        state = self._model.fused_optimizer.state_dict()["state"][path][f"{name}.momentum1"]
        weights, accumulators = blocks[0].tensor.detach().zero_(), state.local_shards()[0].tensor
        return Shard(start, weights[: stop - start, :dim], accumulators[: stop - start], padded_width(self._spec) / dim)

    def send(self, ids: Mapping[str, Tensor]) -> tuple[Any, Awaitable]:
        """Starts the ids on their way to their owners. Waiting on it twice gives what `fetch` takes."""
        counts, bags = [len(ids[name]) for name in self.names], len(self._bags)
        features = KeyedJaggedTensor(
            keys=self.names,
            values=torch.cat([ids[name] for name in self.names]).to(self._bags.device, torch.int64, non_blocking=True),
            lengths=torch.cat([(self._bags + count) // bags for count in counts]),
            stride=bags,
            length_per_key=counts,
        )
        context = self._sharded.create_context()
        return context, self._sharded.input_dist(context, features)

    def fetch(self, context: Any, arrived: Any) -> Awaitable:
        """Reads the rows that others asked for, and starts them on their way back."""
        return self._sharded.compute_and_output_dist(context, arrived)


def unplaced_collection(specs: Sequence[Table], num_ranks: int) -> EmbeddingCollection:
    configs = [
        EmbeddingConfig(
            name=spec.name,
            embedding_dim=padded_width(spec),
            num_embeddings=rows_per_rank(spec.num_rows, num_ranks) * num_ranks,
            feature_names=[spec.name],
            init_fn=lambda weights: None,
        )
        for spec in specs
    ]
    return EmbeddingCollection(configs, device=torch.device("meta"))


def try_kernels(device: torch.device) -> None:
    """Routes, looks up and updates a row on this rank alone. Raises where FBGEMM cannot."""
    on_gpu = device.type == "cuda"
    where = (EmbeddingLocation.DEVICE, ComputeDevice.CUDA) if on_gpu else (EmbeddingLocation.HOST, ComputeDevice.CPU)
    with torch.random.fork_rng(devices=[]):
        table = SplitTableBatchedEmbeddingBagsCodegen(
            [(1, 4, *where)], pooling_mode=PoolingMode.NONE, device=device, **_adagrad(1.0, EPSILON)
        )
    row = table.split_embedding_weights()[0].zero_()
    offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(torch.ones(1, dtype=torch.int64, device=device))
    table(offsets[:1], offsets).sum().backward()
    if not torch.allclose(row.cpu(), torch.tensor(-1.0)):
        raise RuntimeError("its optimizer left a row unchanged")


def _adagrad(rate: float, epsilon: float) -> dict[str, Any]:
    return {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": rate, "eps": epsilon}


def _generator(sharding: Sharding, world: World) -> Any:
    # Left to itself TorchRec picks the dense kernel, which is silently wrong on the CPU.
    kernel = "fused_uvm" if sharding.in_host_memory else "fused"
    if sharding.kind == "row_wise":
        return row_wise(compute_kernel=kernel)
    return table_wise(sharding.rank, compute_kernel=kernel)


def _pool_single_ids(sharded: Any) -> None:
    """On the CPU, FBGEMM updates bags of one id many times as fast as ids in no bag, with the same result."""

    def one_id_a_bag(module: Any, arguments: tuple, keywords: dict[str, Tensor]) -> tuple[tuple, dict[str, Tensor]]:
        return arguments, keywords | {"offsets": torch.arange(len(keywords["indices"]) + 1)}

    for module in torch.nn.ModuleList(sharded._lookups).modules():
        if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
            module.pooling_mode = PoolingMode.SUM
            module.register_forward_pre_hook(one_id_a_bag, with_kwargs=True)
