"""A method on a backbone: from a step's rows to the table rows it needs, and from those to its loss."""

# The compiler cannot follow a nested function's annotations if they are evaluated.
from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrib.data.dataset import SIDES, Side
from distrib.data.history import History
from distrib.data.rows import Rows
from distrib.errors import UserError
from distrib.kernels import gather, randomness
from distrib.kernels.index import Index
from distrib.models import lookups
from distrib.models.backbones import BACKBONES
from distrib.models.backbones.backbone import BackboneOptions, VectorSource
from distrib.models.batch import Batch, Ids
from distrib.models.lookups import Places
from distrib.models.method import MethodOptions
from distrib.models.needs import Needs, Sizes
from distrib.models.registry import method_class
from distrib.models.signals.counts import CountedSignal
from distrib.models.table import Table


@dataclass
class StepInputs:
    """All that a step needs before any weight is read."""

    rows: Rows
    drawn: dict[str, Tensor]
    lookups: dict[str, Tensor]  # by table, the rows to look up
    places: dict[str, Places]  # by table, where the drawn ids' vectors will be
    shared_rows: dict[str, Tensor]  # where propagated nodes share rows: each node's place in the lookup
    edges: Any  # the backbone's


class Model:
    def __init__(self, method: MethodOptions, backbone: BackboneOptions, history: History, seed: int) -> None:
        self.history = history
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(randomness.key_of(seed, "dense"))
            self.method = method_class(method.name)(method, history)
        self.method.is_propagated = BACKBONES[backbone.name].propagates
        self.specs = self.method.tables()
        self.backbone = BACKBONES[backbone.name](backbone, history)
        self._encoders: dict[str, dict[Side, Table]] = {}
        for spec in self.specs:
            if spec.encoder is not None and spec.side is not None and self.backbone.propagates:
                self._encoders.setdefault(spec.encoder, {})[spec.side] = spec
        if any(len(pair) != 2 for pair in self._encoders.values()):
            raise UserError(f"method={method.name} has an encoder without both a user table and an item table")

    def inputs_for(self, rows: Rows, fixed: bool = False) -> StepInputs:
        """With `fixed`, ids are looked up with their repeats, and no shape depends on them."""
        draw = self.method.draw(rows)
        ids = {name: value for name, value in draw.items() if isinstance(value, Ids)}
        drawn = {name: value.codes if isinstance(value, Ids) else value for name, value in draw.items()}
        inputs = StepInputs(rows, drawn, {}, {}, {}, None)
        joined: dict[tuple[str, ...], tuple[Tensor, Places]] = {}

        def join(names: tuple[str, ...], row_of_node: Index | None = None) -> tuple[Tensor, Places]:
            if not names:
                return rows.users.new_zeros(0), {}
            if row_of_node is not None:
                return lookups.join({name: drawn[name] for name in names}, fixed, row_of_node)
            if names not in joined:
                joined[names] = lookups.join({name: drawn[name] for name in names}, fixed)
            return joined[names]

        if self._encoders:
            roots = {side: join(_read_by([pair[side] for pair in self._encoders.values()], ids)) for side in SIDES}
            reached, inputs.edges = self.backbone.reach({side: roots[side][0] for side in SIDES}, rows, fixed)
        for spec in self.specs:
            if spec.side is None or spec.encoder not in self._encoders:
                own, places = join(_read_by([spec], ids), spec.row_of_node)
            else:
                own, places = reached[spec.side], roots[spec.side][1]
                if spec.row_of_node is not None:
                    own, shared = lookups.join({spec.name: own}, fixed, spec.row_of_node)
                    inputs.shared_rows.update({} if fixed else shared)
            inputs.lookups[spec.name], inputs.places[spec.name] = own, places
        return inputs

    def loss(self, inputs: StepInputs, looked_up: Mapping[str, Tensor], total: Callable[[Tensor], Tensor]) -> Tensor:
        tables = dict(looked_up)
        for name, places in inputs.shared_rows.items():
            tables[name] = gather.take(tables[name], places)
        for pair in self._encoders.values():
            encoded = self.backbone.encode({side: tables[spec.name] for side, spec in pair.items()}, inputs.edges)
            tables.update({spec.name: encoded[side] for side, spec in pair.items()})
        found = {name: lookups.read(tables[name], places) for name, places in inputs.places.items() if places}
        rows = inputs.rows
        return self.method.loss(Batch(rows.weights, rows.layout, rows.epoch, total, inputs.drawn, found))

    def needs(self, sizes: Sizes) -> Needs:
        needs, dataset = self.method.needs(sizes), self.history.dataset
        if (blend := self.method.blend) is not None:
            entries = tuple(
                min(sizes.nodes["item"] * window.width, sizes.num_rows * max(sum(each[:2]) for each in window.reaches))
                for signal in blend
                if isinstance(signal, CountedSignal)
                for window in signal.counting().windows
            )
            drawn = 4 + 8 * dataset.has_times  # a row's item and time; counting adds its item and value
            needs = needs._replace(gpu_bytes_a_row=drawn, history_bytes_a_row=drawn + 8, counted_entries=entries)
        return self.backbone.needs(needs, self.specs, sizes)

    def vector_sources(self, read: Callable[[str, np.ndarray], Tensor]) -> dict[str, VectorSource]:
        """For ranking: by table, a function from nodes to their vectors after the backbone."""
        sources: dict[str, VectorSource] = {spec.name: _Stored(read, spec) for spec in self.specs}
        for pair in self._encoders.values():
            inferred = self.backbone.infer({side: sources[spec.name] for side, spec in pair.items()})
            sources |= {spec.name: inferred[side] for side, spec in pair.items()}
        return dict(self.method.refine(sources))


def _read_by(specs: list[Table], ids: Mapping[str, Ids]) -> tuple[str, ...]:
    """The names of the ids that any of these tables looks up."""
    names, sides = {spec.name for spec in specs}, [spec.side for spec in specs if spec.side and not spec.by_name]
    return tuple([name for name, own in ids.items() if (names & set(own.tables) if own.tables else own.side in sides)])


@dataclass(frozen=True)
class _Stored:
    read: Callable[[str, np.ndarray], Tensor]
    spec: Table

    def __call__(self, nodes: np.ndarray) -> Tensor:
        return self.read(self.spec.name, self.spec.rows_of(nodes))


def is_plain(source: VectorSource) -> bool:
    """Whether node n's vector is the table's row n, as it stands."""
    return isinstance(source, _Stored) and source.spec.categories is None
