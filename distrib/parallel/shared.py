"""`parallel=ddp` on the CPUs of one machine: its ranks hold one copy of every table between them.

A rank reads its rows straight from that copy. It then leaves their gradients, sorted by the rank that will apply them,
where all can read them. So each row is updated once, and nothing passes through the network's stack.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import gather
from distrib.kernels.cpu import handover, team
from distrib.kernels.cpu.adagrad import apply_rows
from distrib.kernels.forms import array_of
from distrib.models.table import Table
from distrib.parallel.tables import Shard, Tables
from distrib.parallel.world import World


class _Handover(NamedTuple):
    """A step's gradients of one table. Each rank has room for every row, and only what it uses takes memory."""

    bounds: np.ndarray  # [ranks, ranks + 1]: where each rank has left those for each rank
    ids: np.ndarray  # [ranks × rows]
    gradients: np.ndarray  # [ranks × rows, dim]
    first_places: np.ndarray  # [rows], this rank's own scratch


class SharedTables(Tables):
    """A rank's `shards` are the rows that it fills and saves."""

    reads_alone = True

    def __init__(self, specs: Sequence[Table], world: World) -> None:
        super().__init__(specs, world)
        node, self.shards, self._whole, self._handovers = world.node, {}, {}, {}
        for spec in specs:
            weights, accumulators = node.zeros((spec.num_rows, spec.dim), "f4"), node.zeros((spec.num_rows,), "f4")
            whole = self._whole[spec.name] = Shard(0, torch.from_numpy(weights), torch.from_numpy(accumulators))
            rows = slice(*self.owned_range(spec.name))
            self.shards[spec.name] = Shard(rows.start, whole.weights[rows], whole.accumulators[rows])
            if not spec.frozen:
                self._handovers[spec.name] = _Handover(
                    node.zeros((node.size, node.size + 1), "i8"),
                    node.zeros((node.size * spec.num_rows,), "i8"),
                    node.zeros((node.size * spec.num_rows, spec.dim), "f4"),
                    np.zeros(spec.num_rows, "i8"),
                )
        self._ids: Mapping[str, Tensor] = {}

    def lookup(self, ids: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not self._ids:
            # The others may still be filling their shards.
            self.world.node.wait()
        self._ids, tables = ids, [whole.weights for whole in self._whole.values()]
        return dict(zip(self._whole, gather.read_rows(tables, [ids[name] for name in self._whole]), strict=True))

    def apply_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        node, tasks = self.world.node, []
        for name, own in gradients.items():
            bounds, ids, values, _ = self._handovers[name]
            first = node.rank * self.specs[name].num_rows
            handover.leave(array_of(self._ids[name]), array_of(own), first, bounds[node.rank], ids, values)
        node.wait()
        for name in gradients:
            (bounds, ids, values, scratch), whole = self._handovers[name], self._whole[name]
            handover.add_repeats(bounds, node.rank, ids, values, scratch)
            update = whole.weights.numpy(), whole.accumulators.numpy(), ids, values, float(self.specs[name].rate)
            tasks += [(*update, *span) for span in bounds[:, node.rank : node.rank + 2].tolist()]
        team.run(apply_rows, tasks, sum(own.numel() for own in gradients.values()))
        node.wait()

    def read(self, table: str, rows: np.ndarray) -> Tensor:
        return self._whole[table].weights.index_select(0, torch.from_numpy(rows))

    def whole(self, table: str) -> Tensor:
        return self._whole[table].weights
