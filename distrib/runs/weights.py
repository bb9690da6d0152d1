"""The checkpoint format, which is also how a run stores its models.

    manifest.json           the tables' shapes, the loop's progress, and each file's row ranges, size and SHA-256
    rank-N.safetensors      TABLE.weights and TABLE.accumulators for that rank's rows; the first also has dense state

Nothing in it is code, and any number of ranks can read it.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from distrib import files
from distrib.errors import UserError
from distrib.parallel.tables import Tables
from distrib.parallel.world import World

FORMAT = 1
_DTYPES = {"F32": np.float32, "F64": np.float64, "I64": np.int64, "I32": np.int32, "BOOL": np.bool_}


class Damaged(UserError):
    """Stored weights that are not whole."""


def snapshot(tables: Tables, dense: Mapping[str, Tensor], copy: bool) -> dict[str, Tensor]:
    """What this rank saves, on the host. Without `copy` it may share the live tables' memory."""
    tensors = dict(dense) if tables.world.is_first else {}
    for name, shard in tables.shards.items():
        start, stop = tables.owned_range(name)
        rows = slice(start - shard.start, stop - shard.start)
        accumulators = shard.accumulators[rows]
        if shard.accumulator_scale != 1:
            # In float64 the scaling can be undone bit for bit.
            accumulators = accumulators.double() * shard.accumulator_scale
        tensors |= {f"{name}.weights": shard.weights[rows], f"{name}.accumulators": accumulators}
    return {name: tensor.detach().to("cpu", copy=copy).contiguous() for name, tensor in tensors.items()}


def write_part(folder: Path, tables: Tables, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Writes this rank's file, and returns its entry in the manifest."""
    path = folder / f"rank-{tables.world.rank:05}.safetensors"
    try:
        safetensors.torch.save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    # safetensors makes its files private, whatever the umask.
    path.chmod(folder.stat().st_mode & 0o666)
    files.flush(path)
    ranges = {name: tables.owned_range(name) for name in tables.shards}
    return {"name": path.name, "bytes": path.stat().st_size, "sha256": _digest(path), "rows": ranges}


def write_manifest(folder: Path, tables: Tables, parts: list[dict[str, Any]], progress: dict[str, Any]) -> None:
    shapes = {name: [spec.num_rows, spec.dim] for name, spec in tables.specs.items()}
    content = {"popshift": "checkpoint", "format": FORMAT, "tables": shapes, "files": parts, "progress": progress}
    files.write_json(folder / "manifest.json", content | {"sha256": _digest_of_json(content)})


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        intact = manifest.pop("sha256") == _digest_of_json(manifest)
    except (FileNotFoundError, ValueError, KeyError, AttributeError, TypeError):
        intact = False
    if not intact:
        raise Damaged(f"{folder / 'manifest.json'} is missing or damaged")
    if manifest["format"] > FORMAT:
        raise UserError(f"{folder} has checkpoint format {manifest['format']}; upgrade popshift to open it")
    return manifest


def checksums(folder: Path) -> list[str]:
    return [part["sha256"] for part in read_manifest(folder)["files"]]


class StoredWeights:
    """Memory-mapped, so that a rank pays only for the rows it reads. All ranks open it together and check it."""

    def __init__(self, folder: Path, world: World) -> None:
        self.folder, self._device = folder, world.device
        for problem in world.on_all(lambda: _problem(folder, world), patient=True):
            if problem:
                raise Damaged(problem)
        manifest = read_manifest(folder)
        self.progress: dict[str, Any] = manifest["progress"]
        self.shapes: dict[str, list[int]] = manifest["tables"]
        self._parts = [_map(folder / part["name"]) for part in manifest["files"]]
        self._stops = {name: np.array([part["rows"][name][1] for part in manifest["files"]]) for name in self.shapes}

    def read(self, table: str, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.array(table, "weights", rows)).to(self._device)

    def array(self, table: str, kind: str, rows: np.ndarray) -> np.ndarray:
        """Those rows' `weights` or `accumulators`."""
        pieces, stops = [part[f"{table}.{kind}"] for part in self._parts], self._stops[table]
        if len(pieces) == 1:
            return pieces[0].take(rows, axis=0)
        values = np.empty((len(rows), *pieces[0].shape[1:]), pieces[0].dtype)
        owners = stops.searchsorted(rows, "right")
        for owner in np.flatnonzero(np.bincount(owners)):
            values[owners == owner] = pieces[owner][rows[owners == owner] - (stops[owner] - len(pieces[owner]))]
        return values

    def dense_arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in self._parts[0].items() if ":" in name}

    def check_shapes(self, shapes: Mapping[str, list[int]]) -> None:
        if shapes != self.shapes:
            raise UserError(f"{self.folder} holds the tables {self.shapes}, but the model has {dict(shapes)}")

    def load_tables(self, tables: Tables) -> None:
        self.check_shapes({name: [spec.num_rows, spec.dim] for name, spec in tables.specs.items()})
        for name, shard in tables.shards.items():
            for start, stop in shard.chunks():
                rows = np.arange(start, stop)
                shard.fill(start, self.array(name, "weights", rows), self.array(name, "accumulators", rows))

    @torch.no_grad()
    def load_dense(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in state.items():
            tensor.copy_(torch.tensor(self.dense_arrays()[name]))


def _problem(folder: Path, world: World) -> str | None:
    """What is wrong with the manifest, or with this rank's share of the files."""
    try:
        manifest = read_manifest(folder)
    except Damaged as error:
        return str(error)
    for name, (num_rows, _) in manifest["tables"].items():
        starts, stops = zip(*(part["rows"][name] for part in manifest["files"]), strict=True)
        if [*starts, num_rows] != [0, *stops]:
            return f"{folder} does not cover every row of the table {name}"
    for part in manifest["files"][world.rank :: world.size]:
        path = folder / part["name"]
        if not path.exists():
            return f"{path} is missing"
        if path.stat().st_size != part["bytes"]:
            return f"{path} is truncated or damaged: it has {path.stat().st_size:,} bytes, not {part['bytes']:,}"
        if _digest(path) != part["sha256"]:
            return f"{path} is damaged: its checksum does not match"
    return None


def _map(path: Path) -> dict[str, np.ndarray]:
    # safetensors' own reader maps privately, which counts the whole file against `ulimit -d`.
    content = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    return {
        name: content[start:][slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in json.loads(content[8:start].tobytes()).items()
        if name != "__metadata__"
    }


def _digest(path: Path) -> str:
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def _digest_of_json(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
