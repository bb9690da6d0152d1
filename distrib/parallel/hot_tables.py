"""The `data_parallel` tables of `parallel=sharded`. TorchRec's own have no Adagrad, and are wrong on the CPU."""

from collections.abc import Mapping

import torch
from torch import Tensor

from distrib.kernels import adagrad
from distrib.kernels.cpu.adagrad import apply_distinct
from distrib.kernels.forms import use_numba
from distrib.parallel.replicated import ReplicatedTables


class HotTables(ReplicatedTables):
    """So small that one all-reduce of whole gradients is less than each rank's ids and gradients would be."""

    def apply_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        shards = {name: shard for name, shard in self.shards.items() if name in gradients}
        if not shards:
            return
        own = [
            torch.zeros_like(shard.weights).index_add_(0, self._ids[name], gradients[name]).flatten()
            for name, shard in shards.items()
        ]
        totals = self.world.sum_tensor(torch.cat(own)).split([len(part) for part in own])
        for (name, shard), total in zip(shards.items(), totals, strict=True):
            rows = torch.arange(len(shard.weights), device=total.device)
            gradient = [total.view_as(shard.weights)]
            update = adagrad.Update(shard.weights, shard.accumulators, self.specs[name].rate, rows, gradient)
            if use_numba(total):
                apply_distinct([update])
            else:
                [(shard.weights[:], shard.accumulators[:])] = adagrad.new_rows([update], [rows])
