"""`parallel=ddp`: every rank holds every table, and ranks exchange only the touched rows' ids and gradients."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from distrib.errors import UserError
from distrib.kernels import adagrad, gather
from distrib.kernels.adagrad import Update
from distrib.kernels.cpu import team
from distrib.kernels.cpu.adagrad import apply_distinct
from distrib.kernels.cpu.cache_hints import aligned
from distrib.kernels.cpu.gather import add_rows, distinct_ids
from distrib.kernels.forms import use_numba
from distrib.models.table import Table
from distrib.parallel.tables import Shard, Tables
from distrib.parallel.world import World


class ReplicatedTables(Tables):
    is_capturable = reads_alone = True

    def __init__(self, specs: Sequence[Table], world: World) -> None:
        super().__init__(specs, world)
        self.shards = {
            spec.name: Shard(0, _empty(world.device, spec.num_rows, spec.dim), _empty(world.device, spec.num_rows))
            for spec in specs
        }
        self._scratch: dict[str, Tensor] = {}
        self._fixed_counts: list[dict[str, int]] | None = None
        self._new_rows, self._is_alike = adagrad.new_rows, False

    def fix_shapes(self, ids: Mapping[str, Tensor]) -> None:
        self._fixed_counts = self.trainers.gather({name: len(ids[name]) for name in self.shards})
        # Code for unlike processors could add in another order on each, and the replicas would drift apart.
        device = self.world.device
        kind = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
        self._is_alike = len(set(self.trainers.gather(kind))) == 1

    def compile_with(self, compile: Callable[[Callable], Callable]) -> None:
        self._new_rows = compile(adagrad.new_rows) if self._is_alike else adagrad.new_rows

    def lookup(self, ids: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self._ids = ids
        found = gather.read_rows([shard.weights for shard in self.shards.values()], [ids[name] for name in self.shards])
        return dict(zip(self.shards, found, strict=True))

    def apply_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        updates = {
            name: Update(shard.weights, shard.accumulators, self.specs[name].rate, self._ids[name], [gradients[name]])
            for name, shard in self.shards.items()
            if name in gradients
        }
        if use_numba(self.world.device):
            self._apply_distinct(updates)
        else:
            self._apply_repeated(updates)

    def read(self, table: str, rows: np.ndarray) -> Tensor:
        return self.shards[table].weights.index_select(0, torch.from_numpy(rows).to(self.world.device))

    def whole(self, table: str) -> Tensor:
        return self.shards[table].weights

    def _apply_distinct(self, updates: dict[str, Update]) -> None:
        if self.trainers.size > 1:
            updates = {name: _summed(update) for name, update in self._from_all_ranks(updates).items()}
        apply_distinct(list(updates.values()))

    def _apply_repeated(self, updates: dict[str, Update]) -> None:
        if self.trainers.size > 1:
            # A GPU adds repeats in no fixed order. Each rank first adds up its own, so that it has one gradient for
            # an id and zeros for its repeats; adding those rank by rank gives every replica the same bits.
            for name, update in updates.items():
                summed = adagrad.sum_into_slots(self._slots(name, update.ids), update.gradients)
                updates[name] = update._replace(gradients=[summed])
            updates = self._from_all_ranks(updates)
        slots = [self._slots(name, update.ids) for name, update in updates.items()]
        # The writes stay outside what is compiled, which would otherwise be free to copy a whole table.
        written = self._new_rows(list(updates.values()), slots)
        for update, (weights, accumulators) in zip(updates.values(), written, strict=True):
            update.weights.index_put_((update.ids,), weights)
            update.accumulators.index_put_((update.ids,), accumulators)

    def _slots(self, name: str, ids: Tensor) -> Tensor:
        if name not in self._scratch:
            self._scratch[name] = torch.empty(self.specs[name].num_rows, dtype=torch.int32, device=ids.device)
        return adagrad.slots_of(ids, self._scratch[name])

    def _from_all_ranks(self, updates: dict[str, Update]) -> dict[str, Update]:
        """Each update with every rank's ids, and their gradients in a part for each rank."""
        counts, own = self._counts(updates), updates.values()
        widths = np.array([update.weights.shape[1] for update in own])
        ids = self._gathered([update.ids for update in own], counts)
        gradients = self._gathered([update.gradients[0].flatten() for update in own], counts * widths)
        return {
            name: update._replace(ids=torch.cat(its_ids), gradients=[part.view(-1, width) for part in parts])
            for (name, update), its_ids, parts, width in zip(updates.items(), ids, gradients, widths, strict=True)
        }

    def _counts(self, updates: dict[str, Update]) -> np.ndarray:
        """[ranks, tables]. With fixed shapes no step asks the other ranks."""
        own = [len(update.ids) for update in updates.values()]
        if self._fixed_counts is None:
            return self.trainers.gather_padded(torch.tensor(own), len(own)).numpy()
        counts = np.array([[of_rank[name] for name in updates] for of_rank in self._fixed_counts])
        if counts[self.trainers.rank].tolist() != own:
            raise UserError("the method's draw must give the same shapes at every step; see docs/adding-a-method.md")
        return counts

    def _gathered(self, flat: list[Tensor], sizes: np.ndarray) -> list[tuple[Tensor, ...]]:
        """By table, each rank's part."""
        joined = self.trainers.gather_padded(torch.cat(flat), int(sizes.sum(1).max()))
        by_rank = [row[: sum(own)].split(own) for row, own in zip(joined, sizes.tolist(), strict=True)]
        return list(zip(*by_rank, strict=True))


class FirstRankTables(ReplicatedTables):
    """For steps that would take longer to exchange than to compute. The first rank takes them all, and saves."""

    def __init__(self, specs: Sequence[Table], world: World) -> None:
        super().__init__(specs, world)
        self.trainers = world.alone()

    def owned_range(self, table: str) -> tuple[int, int]:
        num_rows = self.specs[table].num_rows
        return 0 if self.world.is_first else num_rows, num_rows


def _summed(update: Update) -> Update:
    ids, places = distinct_ids(update.ids.numpy())
    total = np.zeros((len(ids), update.weights.shape[1]), np.float32)
    for part in update.gradients:
        own, places = places[: len(part)], places[len(part) :]
        arguments = total, own[None], part.numpy()[None], 0, len(part)
        team.run(add_rows, [(*arguments, *span) for span in team.ranges(len(total), part.numel())])
    return update._replace(ids=torch.from_numpy(ids), gradients=[torch.from_numpy(total)])


def _empty(device: torch.device, *shape: int) -> Tensor:
    if device.type != "cpu":
        return torch.empty(shape, device=device)
    # NumPy asks Linux for huge pages and PyTorch does not. Scattered rows of a large table are read faster from them.
    return torch.from_numpy(aligned(shape, np.float32))
