"""`parallel=sharded`: TorchRec splits every table by rows, and FBGEMM updates them inside the backward pass."""

import logging
import math
import os
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.comm_ops import set_gradient_division
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad

from distrib.kernels.adagrad import EPSILON
from distrib.models.table import Table
from distrib.parallel.tables import Shard, Tables, rows_per_rank
from distrib.parallel.world import World

# CUDA runs a bag's ids one after another, so a lookup is spread over many. Every rank must use the same number.
_BAGS = {"cpu": 1, "cuda": 2048}

# TorchRec trips a deprecation notice there on every rank, which users can do nothing about.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


class ShardedTables(Tables):
    """Tables are padded to FBGEMM's multiple of 4 columns, and to equal blocks so that every rank owns a row."""

    def __init__(self, specs: Sequence[Table], world: World) -> None:
        super().__init__(specs, world)
        world.make_group()
        # By default an id out of range silently reads row 0.
        os.environ.setdefault("FBGEMM_TBE_BOUNDS_CHECK_MODE", "0")
        # Each rank's loss is already its part of the global mean.
        set_gradient_division(False)
        self._names: dict[str, list[str]] = {}
        for spec in specs:
            self._names.setdefault(f"width{_width(spec)}", []).append(spec.name)
        collections = _Collections({key: self._collection(names) for key, names in self._names.items()})
        sharder = EmbeddingCollectionSharder()
        plan = {
            key: construct_module_sharding_plan(
                collections[key],
                {name: row_wise(compute_kernel="fused") for name in names},
                sharder=sharder,
                local_size=world.local_size,
                world_size=world.size,
                device_type=world.device.type,
            )
            for key, names in self._names.items()
        }
        # The dense kernel is silently wrong on the CPU.
        assert all(table.compute_kernel == "fused" for tables in plan.values() for table in tables.values())
        self._model = DistributedModelParallel(
            collections, device=world.device, plan=ShardingPlan(plan), sharders=[sharder], init_data_parallel=False
        )
        weights, optimizer = self._model.state_dict(), self._model.fused_optimizer.state_dict()["state"]
        self.shards = {}
        for key, names in self._names.items():
            for name in names:
                path, spec = f"{key}.embeddings.{name}.weight", self.specs[name]
                start, stop = self.owned_range(name)
                block = weights[path].local_shards()[0].tensor.detach().zero_()
                accumulators = optimizer[path][f"{name}.momentum1"].local_shards()[0].tensor
                self.shards[name] = Shard(
                    start, block[: stop - start, : spec.dim], accumulators[: stop - start], _width(spec) / spec.dim
                )

    def lookup(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        pending = self._model({key: self._features(names, rows) for key, names in self._names.items()})
        found = {name: jagged.values() for result in pending for name, jagged in result.wait().items()}
        self._looked_up = {name: vectors[:, : self.specs[name].dim] for name, vectors in found.items()}
        return {name: vectors.detach() for name, vectors in self._looked_up.items()}

    def apply_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        # A table left out of one rank's backward pass would hang every rank.
        own = [
            gradients[name] if name in gradients else torch.zeros_like(rows) for name, rows in self._looked_up.items()
        ]
        torch.autograd.backward(list(self._looked_up.values()), own)

    def read(self, table: str, rows: np.ndarray) -> Tensor:
        world, shard = self.world, self.shards[table]
        owners = rows // rows_per_rank(self.specs[table].num_rows, world.size)
        order = np.argsort(owners, kind="stable")
        asked = np.bincount(owners, minlength=world.size).tolist()
        to_answer = world.exchange(torch.tensor(asked), [1] * world.size, [1] * world.size).tolist()
        wanted = world.exchange(torch.from_numpy(rows[order].astype(np.int64)), asked, to_answer)
        answers = world.exchange(shard.weights[wanted.to(world.device) - shard.start], to_answer, asked)
        return answers[torch.from_numpy(np.argsort(order)).to(world.device)]

    def _collection(self, names: list[str]) -> EmbeddingCollection:
        specs = [self.specs[name] for name in names]
        configs = [
            EmbeddingConfig(
                name=spec.name,
                embedding_dim=_width(spec),
                num_embeddings=rows_per_rank(spec.num_rows, self.world.size) * self.world.size,
                feature_names=[spec.name],
                init_fn=lambda weights: None,
            )
            for spec in specs
        ]
        collection = EmbeddingCollection(configs, device=torch.device("meta"))
        for spec in specs:
            # Padding shrinks a row's mean squared gradient. This undoes its effect on the step.
            shrink = math.sqrt(spec.dim / _width(spec))
            settings = {"lr": spec.rate * shrink, "eps": EPSILON * shrink}
            _apply_optimizer_in_backward(RowWiseAdagrad, [collection.embeddings[spec.name].weight], settings)
        return collection

    def _features(self, names: list[str], rows: Mapping[str, Tensor]) -> KeyedJaggedTensor:
        device = self.world.device
        bags = _BAGS[device.type]
        counts = [len(rows[name]) for name in names]
        lengths = (np.array(counts)[:, None] + np.arange(bags)) // bags
        return KeyedJaggedTensor(
            keys=names,
            values=torch.cat([rows[name] for name in names]).to(device, non_blocking=True),
            lengths=torch.from_numpy(lengths.ravel()).to(device, non_blocking=True),
            stride=bags,
            length_per_key=counts,
        )


class _Collections(torch.nn.ModuleDict):
    """One collection for each width, as the tables of a collection share theirs."""

    def forward(self, features: Mapping[str, KeyedJaggedTensor]) -> list:
        return [collection(features[key]) for key, collection in self.items()]


def _width(spec: Table) -> int:
    return math.ceil(spec.dim / 4) * 4
