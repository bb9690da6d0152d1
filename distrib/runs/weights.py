"""The checkpoint format, which is also how a run stores its models.

    manifest.json           see `CheckpointIndex`
    rank-N*.safetensors     TABLE.weights and TABLE.accumulators for a range of rows; the first also has dense state

Nothing in it is code, and any number of ranks can read it. `share.py` writes a rank's files.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from distrib import files
from distrib.errors import Damaged, UserError
from distrib.files import Location
from distrib.kernels import index
from distrib.models.table import shapes_of
from distrib.parallel.tables import Tables
from distrib.parallel.world import World

FORMAT = 1
# By safetensors' names.
DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BOOL": "bool", "U8": "uint8"}
DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_ROWS_UPLOADED_FOR_ONE, _BYTES_AT_ONCE = 16, 16 << 20

# Files that this process has written or checked, which it need not read again while they are unchanged.
_intact: set[tuple[Any, ...]] = set()


class StoredFile(TypedDict):
    name: str
    bytes: int
    sha256: str
    rows: dict[str, tuple[int, int]]  # by table, [start, stop)


class CheckpointIndex(TypedDict):
    popshift: str
    format: int
    tables: dict[str, list[int]]  # [rows, columns]
    files: list[StoredFile]
    progress: dict[str, Any]  # the loop's
    save_seconds: NotRequired[float]  # the slowest rank's


def write_manifest(folder: Location, manifest: CheckpointIndex) -> None:
    """Only if the files that it names are there and cover every row."""
    files.check_parts(folder, {part["name"]: part["bytes"] for part in manifest["files"]})
    _check_rows(folder, manifest)
    files.write_json(folder / "manifest.json", {**manifest, "sha256": _digest_of_json(manifest)})


def read_manifest(folder: Location) -> CheckpointIndex:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        intact = manifest.pop("sha256") == _digest_of_json(manifest)
    except (FileNotFoundError, ValueError, KeyError, AttributeError, TypeError):
        intact = False
    if not intact:
        raise Damaged(f"{folder / 'manifest.json'} is missing or damaged")
    if manifest["format"] > FORMAT:
        raise UserError(f"{folder} has checkpoint format {manifest['format']}; upgrade popshift to open it")
    _check_rows(folder, manifest)
    return manifest


def checksums(folder: Location) -> list[str]:
    return [part["sha256"] for part in read_manifest(folder)["files"]]


class StoredWeights:
    """Memory-mapped, so that a rank pays only for the rows it reads. All ranks open it together and check it.

    From S3, a node fetches only the files that its ranks check or read.
    """

    reads_alone: ClassVar[bool] = True

    def __init__(self, folder: Location, world: World) -> None:
        self.folder, self._device = folder, world.device
        self.manifest: CheckpointIndex = world.on_first(lambda: read_manifest(folder))
        self.progress, self.shapes = self.manifest["progress"], self.manifest["tables"]
        self._mapped: dict[int, dict[str, np.ndarray]] = {}
        self._uploaded: dict[str, Tensor | None] = {}
        self._rows_read = Counter[str]()
        self._ranges = {name: _ranges(self.manifest, name) for name in self.shapes}
        places = np.arange(len(self.manifest["files"]))
        # Only the count, as what this returns is sent to every rank.
        world.on_all(lambda: len(files.side_by_side(self._part, world.share(places).tolist())), patient=True)
        if isinstance(folder, Path):
            # Other ranks have checked the rest. Once mapped, they outlast the run's replacement.
            for place in set(places.tolist()) - set(self._mapped):
                self._mapped[place] = _map(folder / self.manifest["files"][place]["name"])

    def read(self, table: str, rows: np.ndarray) -> Tensor:
        self._rows_read[table] += len(rows)
        # A few requests are not worth a whole table's upload.
        is_busy = self._rows_read[table] * _ROWS_UPLOADED_FOR_ONE >= self.shapes[table][0]
        if is_busy and self._device.type != "cpu" and (whole := self.whole(table)) is not None:
            return whole.index_select(0, index.upload(np.ascontiguousarray(rows), self._device))
        return torch.from_numpy(self.array(table, "weights", rows)).to(self._device)

    def whole(self, table: str) -> Tensor | None:
        if self._device.type == "cpu":
            places = self._ranges[table][2]
            return torch.from_dlpack(self._part(places[0])[f"{table}.weights"]) if len(places) == 1 else None
        if table not in self._uploaded:
            (count, width), self._uploaded[table] = self.shapes[table], None
            with suppress(index.IndexTooLarge):
                index.check_room(4 * count * width, self._device)
                self._uploaded[table] = whole = torch.empty((count, width), device=self._device)
                for rows in filter(len, np.array_split(np.arange(count), whole.nbytes // _BYTES_AT_ONCE + 1)):
                    whole[rows[0] : rows[-1] + 1] = torch.from_numpy(self.array(table, "weights", rows))
        return self._uploaded[table]

    def array(self, table: str, kind: str, rows: np.ndarray) -> np.ndarray:
        """Those rows' `weights` or `accumulators`."""
        (starts, stops, places), name = self._ranges[table], f"{table}.{kind}"
        if len(places) == 1:
            return self._part(places[0])[name].take(rows, axis=0)
        owners = np.searchsorted(stops, rows, "right")
        pieces = {owner: self._part(places[owner])[name] for owner in np.flatnonzero(np.bincount(owners))}
        shape = (len(rows), self.shapes[table][1]) if kind == "weights" else len(rows)
        values = np.empty(shape, np.result_type(np.float32, *pieces.values()))
        for owner, piece in pieces.items():
            values[owners == owner] = piece[rows[owners == owner] - starts[owner]]
        return values

    def dense_arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in self._part(0).items() if ":" in name}

    def check_shapes(self, shapes: Mapping[str, list[int]]) -> None:
        # Format 2 of a run kept the default's neighbours among its tables; see migrate.py.
        if shapes != {name: shape for name, shape in self.shapes.items() if name in shapes or name != "neighbours"}:
            raise UserError(f"{self.folder} holds the tables {self.shapes}, but the model has {dict(shapes)}")

    def load_tables(self, tables: Tables) -> None:
        self.check_shapes(shapes_of(tables.specs.values()))
        for name, shard in tables.shards.items():
            for start, stop in shard.chunks():
                rows = np.arange(start, stop)
                shard.fill(start, self.array(name, "weights", rows), self.array(name, "accumulators", rows))

    @torch.no_grad()
    def load_dense(self, state: Mapping[str, Tensor]) -> None:
        if missing := set(state) - set(self.dense_arrays()):
            raise UserError(f"{self.folder} is of another model, which had no {min(missing)}; add overwrite=true")
        for name, tensor in state.items():
            tensor.copy_(torch.tensor(self.dense_arrays()[name]))

    def _part(self, place: int) -> dict[str, np.ndarray]:
        if place not in self._mapped:
            part = self.manifest["files"][place]
            stored = self.folder / part["name"]
            if (size := files.size_of(stored)) is None:
                raise Damaged(f"{stored} is missing")
            if size != part["bytes"]:
                raise Damaged(f"{stored} is truncated or damaged: it has {size:,} bytes, not {part['bytes']:,}")

            def check(path: Path) -> None:
                written = _identity(path, part["sha256"])
                # A copy over the file can keep its time of writing, but not that of its last change.
                checked = (*written, path.stat().st_ctime_ns)
                if _intact.isdisjoint([written, checked]) and _digest(path) != part["sha256"]:
                    raise Damaged(f"{stored} is damaged: its checksum does not match")
                _intact.add(checked)

            self._mapped[place] = _map(files.local_file(stored, part["sha256"], self, check))
        return self._mapped[place]


def trust(path: Location, sha256: str) -> None:
    if isinstance(path, Path):
        _intact.add(_identity(path, sha256))


def _identity(path: Path, sha256: str) -> tuple[str, int, int, int]:
    status = path.stat()
    return sha256, status.st_dev, status.st_ino, status.st_mtime_ns


def _ranges(manifest: CheckpointIndex, table: str) -> tuple[tuple[int, ...], ...]:
    """The starts, the stops and the places of the files that have any of its rows, in the rows' order."""
    ranges = [(*part["rows"][table], place) for place, part in enumerate(manifest["files"])]
    return tuple(zip(*sorted([each for each in ranges if each[0] < each[1]] or ranges[:1]), strict=True))


def _check_rows(folder: Location, manifest: CheckpointIndex) -> None:
    for name, (num_rows, _) in manifest["tables"].items():
        starts, stops, _ = _ranges(manifest, name)
        if [*starts, num_rows] != [0, *stops]:
            raise Damaged(f"{folder} does not cover every row of the table {name}")


def _map(path: Path) -> dict[str, np.ndarray]:
    # safetensors' own reader maps privately, which counts the whole file against `ulimit -d`.
    content = np.frombuffer(files.contents_of(path), np.uint8)
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    return {
        name: content[start:][slice(*entry["data_offsets"])].view(DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in json.loads(content[8:start].tobytes()).items()
        if name != "__metadata__"
    }


def _digest(path: Path) -> str:
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def _digest_of_json(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
