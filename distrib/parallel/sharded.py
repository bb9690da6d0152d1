"""`parallel=sharded`: TorchRec spreads the tables over the ranks, and the next step's ids travel behind this step."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrib.kernels import forms
from distrib.models.table import Table
from distrib.parallel.fused import Collection
from distrib.parallel.hot_tables import HotTables
from distrib.parallel.planner import plan_shardings
from distrib.parallel.sharding import Hardware, Sharding
from distrib.parallel.tables import Tables, rows_per_rank
from distrib.parallel.world import World


@dataclass
class _Exchange:
    """One step's ids on their way to the ranks that hold their rows."""

    ids: Mapping[str, Tensor]
    drawn: Any = None  # the device's event after which the ids can be read
    parts: list[tuple[Any, Any]] = field(default_factory=list)  # for each collection, TorchRec's context and ids


class ShardedTables(Tables):
    """The host must read how many ids go to each rank. That happens a step early, on a stream of its own, while the
    device works on the loss. So `lookup`, the loss and the update follow each other without a wait.
    """

    looks_ahead = True

    def __init__(self, specs: Sequence[Table], world: World) -> None:
        super().__init__(specs, world)
        world.make_group()
        hardware = Hardware.of(world)
        self.shardings = world.on_first(lambda: plan_shardings(specs, hardware))
        self._hot = HotTables([spec for spec in specs if self.shardings[spec.name].kind == "data_parallel"], world)
        pooled = forms.use_numba(world.device)
        groups = _groups([spec for spec in specs if spec.name not in self._hot.shards], self.shardings, pooled)
        self._collections = [Collection(group, self.shardings, world, pooled) for group in groups]
        shards = self._hot.shards | {
            name: collection.shard(name, *self.owned_range(name))
            for collection in self._collections
            for name in collection.names
        }
        self.shards = {name: shards[name] for name in self.specs}
        self._exchanged: list[Collection] | None = None
        self._streams = torch.get_device_module(world.device)
        self._side = self._streams.Stream()
        self._announced: _Exchange | None = None
        self._arrived: _Exchange | None = None

    def look_ahead(self, ids: Mapping[str, Tensor]) -> None:
        self._announced = _Exchange(ids, self._streams.current_stream().record_event())

    def lookup(self, ids: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self._exchanged is None:
            self._exchanged = [each for each in self._collections if self._is_read(each, ids)]
        self._streams.current_stream().wait_stream(self._side)
        exchange = self._arrived
        if exchange is None or exchange.ids is not ids:
            exchange = _Exchange(ids)
            self._send(exchange)
            self._receive(exchange)
        # Kept until the next lookup, so that the side stream cannot reuse memory that this step still reads.
        self._current, self._arrived = exchange, None
        pending = []
        for collection, part in zip(self._exchanged, exchange.parts, strict=True):
            with torch.set_grad_enabled(not self.specs[collection.names[0]].frozen):
                pending.append(collection.fetch(*part))
        found = self._hot.lookup(ids) if self._hot.shards else {}
        with torch.enable_grad():
            self._fetched = {name: jagged.values() for result in pending for name, jagged in result.wait().items()}
        found |= {name: vectors.detach()[:, : self.specs[name].dim] for name, vectors in self._fetched.items()}
        assert all(name in found or not len(ids[name]) for name in self.specs)
        return {name: found.get(name, shard.weights[:0]).contiguous() for name, shard in self.shards.items()}

    def apply_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        ahead, self._announced = self._announced, None
        if ahead is not None:
            with self._streams.stream(self._side):
                self._side.wait_event(ahead.drawn)
                self._send(ahead)
        trained = {name: vectors for name, vectors in self._fetched.items() if not self.specs[name].frozen}
        if trained:
            torch.autograd.backward([*trained.values()], [_padded(gradients[name], trained[name]) for name in trained])
        self._hot.apply_gradients(gradients)
        if ahead is not None:
            with self._streams.stream(self._side):
                self._receive(ahead)
        self._arrived, self._fetched = ahead, {}

    def read(self, table: str, rows: np.ndarray) -> Tensor:
        if table in self._hot.shards:
            return self._hot.read(table, rows)
        world, shard, sharding = self.world, self.shards[table], self.shardings[table]
        if sharding.kind == "table_wise":
            owners = np.full(len(rows), sharding.rank)
        else:
            owners = rows // rows_per_rank(self.specs[table].num_rows, world.size)
        order = np.argsort(owners, kind="stable")
        asked = np.bincount(owners, minlength=world.size).tolist()
        to_answer = world.exchange(torch.tensor(asked), [1] * world.size, [1] * world.size).tolist()
        wanted = world.exchange(torch.from_numpy(rows[order].astype(np.int64)), asked, to_answer)
        answers = world.exchange(shard.weights[wanted.to(world.device) - shard.start], to_answer, asked)
        return answers[torch.from_numpy(np.argsort(order)).to(world.device)]

    def owned_range(self, table: str) -> tuple[int, int]:
        sharding, num_rows = self.shardings[table], self.specs[table].num_rows
        if sharding.kind != "table_wise":
            return super().owned_range(table)
        return num_rows * (self.world.rank > sharding.rank), num_rows * (self.world.rank >= sharding.rank)

    def _is_read(self, collection: Collection, ids: Mapping[str, Tensor]) -> bool:
        """A frozen table that the first step leaves alone on every rank is there for ranking."""
        return any(self.world.gather(any(len(ids[name]) or not self.specs[name].frozen for name in collection.names)))

    def _send(self, exchange: _Exchange) -> None:
        counted = [collection.send(exchange.ids) for collection in self._exchanged or []]
        exchange.parts = [(context, counts.wait()) for context, counts in counted]

    def _receive(self, exchange: _Exchange) -> None:
        exchange.parts = [(context, ids.wait()) for context, ids in exchange.parts]


def _groups(specs: Sequence[Table], shardings: Mapping[str, Sharding], pooled: bool) -> list[list[Table]]:
    """The tables of a group share their exchanges. With `pooled`, no two of them may lie on one rank."""
    groups: dict[tuple, list[Table]] = {}
    on_rank: Counter[tuple] = Counter()
    for spec in specs:
        kind, rank, _ = shardings[spec.name]
        alike = spec.dim, spec.rate, spec.frozen, kind
        on_rank[alike, rank] += pooled
        groups.setdefault((alike, on_rank[alike, rank]), []).append(spec)
    return list(groups.values())


def _padded(gradients: Tensor, vectors: Tensor) -> Tensor:
    missing = vectors.shape[1] - gradients.shape[1]
    return torch.nn.functional.pad(gradients, (0, missing)) if missing else gradients.contiguous()
