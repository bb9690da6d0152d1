"""`export format=onnx`: one graph that serves a history without PyTorch."""

import importlib.util
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from distrib import files
from distrib.errors import UserError, first_line
from distrib.kernels import forms
from distrib.ranking.ranker import Ranker
from distrib.serving.export import manifest_of
from distrib.serving.graph import Request
from distrib.serving.served import Served

# onnxruntime copies the tables of one file as it loads them, and maps those of a second. ONNX's own limit is 2 GB.
MOST_BYTES_IN_ONE_FILE = 48 << 20
_FEWEST_NARROWED = 1 << 20


def export_graph(
    served: Served, mode: str | None, popularity: float, out: files.Location, overwrite: bool
) -> dict[str, Any]:
    """Returns the export's manifest."""
    if importlib.util.find_spec("onnxscript") is None:
        raise UserError("format=onnx needs the exporter; install it with: pip install 'popshift[onnx]'")
    ranker = served.ranker(mode, popularity, whole=True)
    manifest = manifest_of(served, ranker, popularity) | {"graph": "model.onnx"}
    if served.scorer.blend is None and served.scorer.method.ranks_by_history:
        raise UserError(f"method={manifest['method']} reads histories in NumPy, which cannot be traced to ONNX")

    def write() -> None:
        with files.drafted_folder(out, "export", overwrite) as folder:
            _trace(ranker, folder / "model.onnx")
            pq.write_table(pa.table({"item_id": served.item_ids.take(ranker.items)}), folder / "items.parquet")
            files.write_json(folder / "manifest.json", manifest)

    served.world.on_first(write, patient=True)
    return manifest


@torch.no_grad()
def _trace(ranker: Ranker, path: Path) -> None:
    # The exporter talks of its own workings, which a user can do nothing about.
    for name in ("torch.onnx", "onnx_ir", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with forms.chosen("tensor"), warnings.catch_warnings(action="ignore"):
        request = Request(ranker).eval()
        example = torch.zeros(3, dtype=torch.int64), torch.ones(len(ranker.items), dtype=torch.bool), torch.tensor([1])
        # What a signal makes on first use must be made outside the trace.
        request(*example)
        try:
            traced = torch.export.export(request, example, dynamic_shapes=({0: torch.export.Dim("n")}, None, None))
            traced = traced.run_decompositions({torch.ops.aten.index.Tensor: _as_gather})
            program = torch.onnx.export(traced, output_names=["items", "scores"], verbose=False)
        except RuntimeError as error:
            raise UserError(f"this run's score cannot be traced to ONNX: {first_line(error)}") from error
    assert program is not None
    graph = program.model.graph
    for node in graph:
        # They hold the paths of this machine's source files.
        node.metadata_props.clear()
    for table in list(graph.initializers.values()):
        _narrow(table)
    size = sum(each.const_value.nbytes for each in graph.initializers.values() if each.const_value)
    program.save(path, external_data=size > MOST_BYTES_IN_ONE_FILE)


def _as_gather(table: Tensor, indices: list[Tensor | None]) -> Any:
    """Indexing is otherwise exported as GatherND, which takes several times as long."""
    *before, places = indices
    if places is None or places.dtype != torch.int64 or any(each is not None for each in before):
        return NotImplemented
    axis, flat = len(before), places.reshape(-1)
    found = table.gather(0, flat) if table.dim() == 1 else table.index_select(axis, flat)
    return found.view(*table.shape[:axis], *places.shape, *table.shape[axis + 1 :])


def _narrow(table: Any) -> None:
    """The entries of the counted tables are most of the graph, so they are stored in 16 bits each where they fit."""
    import onnx_ir as ir

    cells, readers = table.const_value.numpy(), [use.node for use in table.uses()]
    if cells.ndim != 1 or cells.size < _FEWEST_NARROWED or {node.op_type for node in readers} != {"GatherElements"}:
        return
    kind = np.dtype(np.float16 if cells.dtype.kind == "f" else np.uint16)
    with np.errstate(over="ignore"):
        narrow, wide = cells.astype(kind), table.dtype
    if not np.allclose(narrow, cells, rtol=1e-3 * (kind.kind == "f"), atol=1e-7):
        return
    table.const_value = ir.tensor(narrow, name=table.name)
    table.dtype = table.const_value.dtype
    for node in readers:
        cast = ir.node("Cast", [None], {"to": int(wide)})
        node.outputs[0].replace_all_uses_with(cast.outputs[0])
        cast.replace_input_with(0, node.outputs[0])
        node.outputs[0].dtype = table.dtype
        node.append(cast)
