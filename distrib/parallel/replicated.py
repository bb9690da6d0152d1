"""`parallel=ddp`: every rank holds every table, and ranks exchange only the touched rows' ids and gradients."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import gather
from distrib.kernels.cache_hints import CACHE_LINE, ROWS_AHEAD, will_read
from distrib.kernels.forms import array_of
from distrib.kernels.jit import float_kernel
from distrib.models.table import Table
from distrib.parallel.tables import EPSILON, Shard, Tables
from distrib.parallel.world import World


class ReplicatedTables(Tables):
    def __init__(self, specs: Sequence[Table], world: World) -> None:
        super().__init__(specs, world)
        self.shards = {
            spec.name: Shard(0, _empty(world.device, spec.num_rows, spec.dim), _empty(world.device, spec.num_rows))
            for spec in specs
        }

    def lookup(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self._host_rows = rows
        self._rows = {name: self._to_device(rows[name]) for name in self.shards}
        self._vectors = {
            name: gather.read_rows([shard.weights], [self._rows[name]])[0].requires_grad_()
            for name, shard in self.shards.items()
        }
        return dict(self._vectors)

    def apply_gradients(self, loss: Tensor) -> None:
        loss.backward()
        updates = {
            name: (self._rows[name], torch.zeros_like(vectors) if vectors.grad is None else vectors.grad)
            for name, vectors in self._vectors.items()
        }
        if self.world.size > 1:
            updates = self._sum_over_ranks(updates)
        for name, (rows, gradients) in updates.items():
            _apply_gradients(self.shards[name], rows, gradients, self.specs[name].rate)

    def read(self, table: str, rows: np.ndarray) -> Tensor:
        return self.shards[table].weights.index_select(0, self._to_device(torch.from_numpy(rows)))

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.world.device, non_blocking=True)

    def _sum_over_ranks(self, updates: dict[str, tuple[Tensor, Tensor]]) -> dict[str, tuple[Tensor, Tensor]]:
        world = self.world
        own_rows = [self._host_rows[name] for name in updates]
        counts = world.gather_padded(torch.tensor([len(rows) for rows in own_rows]), len(own_rows)).numpy()
        sizes = counts * [self.specs[name].dim for name in updates]  # [ranks, tables]
        all_rows = world.gather_padded(torch.cat(own_rows), int(counts.sum(1).max())).numpy()
        own_gradients = torch.cat([gradients.flatten() for _, gradients in updates.values()])
        all_gradients = world.gather_padded(own_gradients, int(sizes.sum(1).max()))
        row_starts, starts = counts.cumsum(1) - counts, sizes.cumsum(1) - sizes
        summed = {}
        for table, name in enumerate(updates):
            parts = [all_rows[rank, row_starts[rank, table] :][: counts[rank, table]] for rank in range(world.size)]
            rows, places = gather.distinct(np.concatenate(parts))
            total = own_gradients.new_zeros((len(rows), self.specs[name].dim))
            # A rank's rows are distinct, so adding rank by rank is deterministic on a GPU too and replicas stay equal.
            for rank, part in enumerate(self._to_device(torch.from_numpy(places)).split(counts[:, table].tolist())):
                gradients = all_gradients[rank, starts[rank, table] :][: sizes[rank, table]].view(-1, total.shape[1])
                if total.is_cpu:
                    gather.add_rows(
                        total.numpy(), part.numpy()[None], gradients.numpy()[None], 0, len(part), 0, len(rows)
                    )
                else:
                    total.index_add_(0, part, gradients)
            summed[name] = self._to_device(torch.from_numpy(rows)), total
        return summed


def _empty(device: torch.device, *shape: int) -> Tensor:
    if device.type != "cpu":
        return torch.empty(shape, device=device)
    # NumPy asks Linux for huge pages and PyTorch does not. Scattered rows of a large table are read faster from them.
    size = 4 * math.prod(shape)
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return torch.from_numpy(raw[-raw.ctypes.data % CACHE_LINE :][:size].view(np.float32).reshape(shape))


def _apply_gradients(shard: Shard, rows: Tensor, gradients: Tensor, rate: float) -> None:
    if gradients.is_cpu:
        _adagrad(shard.weights.numpy(), shard.accumulators.numpy(), rows.numpy(), array_of(gradients), rate)
        return
    accumulators = shard.accumulators.index_select(0, rows) + gradients.square().mean(1)
    shard.accumulators.index_copy_(0, rows, accumulators)
    shard.weights.index_add_(0, rows, gradients / (accumulators.sqrt() + EPSILON).unsqueeze(1), alpha=-rate)


@float_kernel
def _adagrad(
    weights: np.ndarray, accumulators: np.ndarray, rows: np.ndarray, gradients: np.ndarray, rate: float
) -> None:
    dim = weights.shape[1]
    steps = np.empty(len(rows), np.float32)
    for position in range(len(rows)):
        gradient = gradients[position]
        square = np.float32(0)
        for column in range(dim):
            square += gradient[column] * gradient[column]
        steps[position] = square / np.float32(dim)
    for position in range(len(rows)):
        accumulators[rows[position]] += steps[position]
        steps[position] = np.float32(rate) / (np.sqrt(accumulators[rows[position]]) + np.float32(EPSILON))
    for position in range(len(rows)):
        will_read(weights.ctypes.data, rows[min(position + ROWS_AHEAD, len(rows) - 1)] * 4 * dim, 4 * dim)
        row, gradient, step = weights[rows[position]], gradients[position], steps[position]
        for column in range(dim):
            row[column] -= step * gradient[column]
