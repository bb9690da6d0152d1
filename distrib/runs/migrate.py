"""Runs of earlier formats of `robust`, which give the same lists and update. Their files are not changed.

Format 1's was the softmax method with its vectors averaged over the graph when ranking. It opens as a run of `softmax`
whose tables hold the averaged vectors. Format 2's had nine signals, and its checkpoints hold their weights and the
neighbours. It opens as a blend whose other terms have no weight.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from distrib.data.blocks import Block, joined_lists
from distrib.data.dataset import SIDES
from distrib.data.history import History
from distrib.files import Location
from distrib.kernels.strongest import SparseRows
from distrib.models.backbones.backbone import BackboneOptions
from distrib.models.backbones.graph import Graph
from distrib.models.backbones.inference import Inference
from distrib.models.signals.blend import KINDS, Fitted
from distrib.models.signals.counts import Counts, Layer
from distrib.parallel.world import World
from distrib.runs.weights import StoredWeights

_SIGNALS_OF_FORMAT_2 = "taste", "content", "new_content", "trend", "count", "new", "near", "had", "habit"
# What would need a table, a tally or an encoder that it has not stored.
_LATER_THAN_FORMAT_2 = {"order", "follows", "near.hub", "near.listed", "trend.users", "trend.users.slow"}
_LATER_THAN_FORMAT_2 |= {"habit.rebought", "habit.popular"}
_WEIGHTS_OF_FORMAT_2 = "method:blend.weights"
# An id was stored as the float with these bits added.
_ID_SHIFT = 1 << 24


def migrated_model(stored: dict[str, Any]) -> dict[str, Any]:
    """An entry of the manifest's `models`. Its `buffers` replaced the checkpoint's."""
    weights = stored.get("buffers", {}).get(_WEIGHTS_OF_FORMAT_2)
    kept = {key: value for key, value in stored.items() if key != "buffers"}
    return kept | {"weights": _by_name(weights)} if weights else kept


def blend_of_format_2(stored: StoredWeights, history: History) -> tuple[Fitted | None, Callable[[], Counts | None]]:
    """The weights in such a checkpoint, and a way to its neighbours."""
    if (weights := stored.dense_arrays().get(_WEIGHTS_OF_FORMAT_2)) is None:
        return None, lambda: None

    def counts() -> Counts:
        num_items, width = stored.shapes["neighbours"][0], stored.shapes["neighbours"][1] // 2
        by_source = ((1 + history.item_weights) ** -0.7).astype(np.float32)

        def entries(items: np.ndarray) -> tuple[np.ndarray, Block]:
            rows = stored.array("neighbours", "weights", items)
            ids, values = rows[:, :width].view(np.int32) - _ID_SHIFT, rows[:, width:] / by_source[items, None]
            return (values > 0).sum(1), {"id": ids[values > 0], "value": values[values > 0]}

        parts = map(entries, np.array_split(np.arange(num_items), num_items // 4096 + 1))
        offsets, found = joined_lists(parts, {"id": "int32", "value": "float32"}, num_items * width)
        near = SparseRows(offsets, found["id"], found["value"])
        return Counts(history.splits, (Layer.of(history, {"near": near}, {}),))

    return _by_name(weights.tolist()), counts


def _by_name(weights: list) -> Fitted:
    """From [returning, visiting][base, length][signal]."""
    return {
        kind: {
            "hits": 0.0,
            "weights": {
                name: {"base": base, "length": length}
                for name, base, length in zip(_SIGNALS_OF_FORMAT_2, *own, strict=True)
            },
        }
        for kind, own in zip(KINDS, weights, strict=True)
    }


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """A run's manifest as it is read. An unfinished fit of the old method cannot go on, so it stays as it is."""
    if manifest["format"] > 2 or manifest["options"]["method.name"] != "robust":
        return manifest
    if manifest["format"] == 2:
        # `habit` named one term, and now names the signal that also has `had`. Its stored weight is 0.
        given = set(manifest["options"]["method.without"])
        without = sorted(given - (set() if "had" in given else {"habit"}) | _LATER_THAN_FORMAT_2)
        options, derived = dict(manifest["options"]), manifest["derived"] | {"method.without": without}
        # It keeps the defaults of its day, and the command that made it still counts as the same.
        for key, then in {"method.temperature": 0.25, "method.context": 8}.items():
            if options[key] == then:
                options[key], derived[key] = None, then
        return manifest | {"options": options, "derived": derived}
    if not manifest.get("models"):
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

    def whole(self, table: str) -> Tensor | None:
        return None if self._device.type == "cpu" else super().whole(table)

    def array(self, table: str, kind: str, rows: np.ndarray) -> np.ndarray:
        if kind != "weights":
            return super().array(table, kind, rows)
        lengths = self._stored(table, rows).norm(dim=1, keepdim=True)
        return (_unit(self._sources[table], rows) * lengths).cpu().numpy()

    def _stored(self, table: str, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(super().array(table, "weights", rows)).to(self._device)


def _unit(source: Callable[[np.ndarray], Tensor], rows: np.ndarray) -> Tensor:
    return normalize(source(rows))
