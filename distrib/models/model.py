"""A method on a backbone: from a step's rows to the table rows it needs, and from those to its loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrib.data.dataset import SIDES, Side
from distrib.data.history import History
from distrib.data.stream import Rows
from distrib.errors import UserError
from distrib.kernels import gather, randomness
from distrib.models.backbones import BACKBONES
from distrib.models.backbones.backbone import BackboneOptions, VectorSource
from distrib.models.batch import Batch, Ids
from distrib.models.method import MethodOptions
from distrib.models.registry import method_class
from distrib.models.table import Table


@dataclass
class Staged:
    """All that a step needs before any weight is read. Loader threads make it."""

    rows: Rows
    weights: Tensor
    drawn: dict[str, Tensor]
    lookups: dict[str, Tensor]  # each table's distinct rows
    shared_rows: dict[str, Tensor]  # where nodes share rows: each node's place in the lookup
    plan: Any  # the backbone's


class Model:
    def __init__(self, method: MethodOptions, backbone: BackboneOptions, history: History, seed: int) -> None:
        self.history = history
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(randomness.key_of(seed, "dense"))
            self.method = method_class(method.name)(method, history)
        self.specs = self.method.tables()
        self.backbone = BACKBONES[backbone.name](backbone, history)
        self._encoders: dict[str, dict[Side, Table]] = {}
        for spec in self.specs:
            if spec.encoder is not None and self.backbone.propagates:
                self._encoders.setdefault(spec.encoder, {})[spec.side] = spec
        if any(len(pair) != 2 for pair in self._encoders.values()):
            raise UserError(f"method={method.name} has an encoder without both a user table and an item table")

    def stage(self, rows: Rows, pin: bool = False) -> Staged:
        draw = self.method.draw(rows)
        drawn = {name: value for name, value in draw.items() if not isinstance(value, Ids)}
        nodes = {}
        for side in SIDES:
            ids = {name: value.codes for name, value in draw.items() if isinstance(value, Ids) and value.side == side}
            nodes[side], places = gather.distinct(np.concatenate([*ids.values()], axis=None, dtype=np.int64))
            for name, codes in ids.items():
                drawn[name], places = places[: codes.size].reshape(codes.shape), places[codes.size :]
        reached, plan = self.backbone.reach(nodes, rows.key)
        plan = self.backbone.pin(plan) if pin else plan
        lookups, shared_rows = {}, {}
        for spec in self.specs:
            lookups[spec.name] = spec.rows_of((reached if spec.encoder in self._encoders else nodes)[spec.side])
            if spec.categories is not None:
                lookups[spec.name], shared_rows[spec.name] = gather.distinct(lookups[spec.name])

        def tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
            made = {name: torch.from_numpy(array) for name, array in arrays.items()}
            return {name: tensor.pin_memory() for name, tensor in made.items()} if pin else made

        weights = tensors({"": rows.weights})[""]
        return Staged(rows, weights, tensors(drawn), tensors(lookups), tensors(shared_rows), plan)

    def loss(self, staged: Staged, looked_up: Mapping[str, Tensor], total: Callable[[Tensor], Tensor]) -> Tensor:
        tables = dict(looked_up)
        device = tables[self.specs[0].name].device
        drawn, shared_rows = (
            {name: tensor.to(device, non_blocking=True) for name, tensor in part.items()}
            for part in (staged.drawn, staged.shared_rows)
        )
        for pair in self._encoders.values():
            for spec in pair.values():
                if spec.name in shared_rows:
                    tables[spec.name] = gather.take(tables[spec.name], shared_rows.pop(spec.name))
            encoded = self.backbone.encode({side: tables[spec.name] for side, spec in pair.items()}, staged.plan)
            tables |= {spec.name: encoded[side] for side, spec in pair.items()}
        weights, rows = staged.weights.to(device, non_blocking=True), staged.rows
        return self.method.loss(Batch(weights, rows.layout, rows.epoch, total, drawn, tables, shared_rows))

    def vector_sources(self, read: Callable[[str, np.ndarray], Tensor]) -> dict[str, VectorSource]:
        """For ranking: by table, a function from nodes to their vectors after the backbone."""
        sources: dict[str, VectorSource] = {spec.name: partial(_read_nodes, read, spec) for spec in self.specs}
        for pair in self._encoders.values():
            inferred = self.backbone.infer({side: sources[spec.name] for side, spec in pair.items()})
            sources |= {spec.name: inferred[side] for side, spec in pair.items()}
        return dict(self.method.refine(sources))


def _read_nodes(read: Callable[[str, np.ndarray], Tensor], spec: Table, nodes: np.ndarray) -> Tensor:
    return read(spec.name, spec.rows_of(nodes))
