"""Runs of format 1's `robust`, which was the softmax method with its vectors averaged over the graph when ranking.

Such a run opens as a run of `softmax` whose tables hold the averaged vectors. So it gives the same lists, and an update
goes on from them. Its files are not changed.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from distrib.data.dataset import SIDES
from distrib.data.history import History
from distrib.files import Location
from distrib.models.backbones.backbone import BackboneOptions
from distrib.models.backbones.graph import Graph
from distrib.models.backbones.inference import Inference
from distrib.parallel.world import World
from distrib.runs.weights import StoredWeights


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """A run's manifest as it is read. An unfinished fit of the old method cannot go on, so it stays as it is."""
    if manifest["format"] > 1 or manifest["options"]["method.name"] != "robust" or not manifest.get("models"):
        return manifest
    old = manifest["options"] | manifest["derived"]

    def kept(options: dict[str, Any]) -> dict[str, Any]:
        gone = ("method.hops", "method.negative_power", "backbone.")
        return {key: value for key, value in options.items() if not key.startswith(gone)}

    # A group's own items are negatives drawn by their counts.
    new = {"method.name": "softmax", "method.in_batch": old["method.in_batch"] or old["method.negative_power"] > 0.5}
    new |= {f"backbone.{key}": value for key, value in vars(BackboneOptions()).items()}
    layers = old["backbone.layers"] if old["backbone.name"] == "lightgcn" else 0
    return manifest | {
        "options": kept(manifest["options"]) | new,
        "derived": kept(manifest["derived"]),
        "averaging": {"layers": layers, "hops": old["method.hops"]},
    }


class AveragedWeights(StoredWeights):
    """After LightGCN's `layers` and then `hops` on unit vectors. A row keeps its length, which its Adagrad sum fits."""

    def __init__(self, folder: Location, world: World, history: History, layers: int, hops: int) -> None:
        super().__init__(folder, world)
        graph = Graph(history)
        sources: Mapping[Any, Callable[[np.ndarray], Tensor]] = {side: partial(self._stored, side) for side in SIDES}
        if layers:
            sources = Inference(graph, layers, sources).sources()
        if hops:
            sources = Inference(graph, hops, {side: partial(_unit, sources[side]) for side in SIDES}).sources()
        self._sources = sources

    def whole(self, table: str) -> None:
        return None

    def array(self, table: str, kind: str, rows: np.ndarray) -> np.ndarray:
        if kind != "weights":
            return super().array(table, kind, rows)
        lengths = self._stored(table, rows).norm(dim=1, keepdim=True)
        return (_unit(self._sources[table], rows) * lengths).cpu().numpy()

    def _stored(self, table: str, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(super().array(table, "weights", rows)).to(self._device)


def _unit(source: Callable[[np.ndarray], Tensor], rows: np.ndarray) -> Tensor:
    return normalize(source(rows))
