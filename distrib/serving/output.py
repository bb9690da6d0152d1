"""Where recommendations go: one file or a folder of Parquet parts, local or on S3, whole or absent."""

import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from pyarrow import csv, fs

from distrib import files
from distrib.data import locations
from distrib.errors import UserError
from distrib.parallel.world import World

Form = Literal["csv", "parquet", "parts"]
Write = Callable[[pa.Table], None]

# Empty, so that readers of the folder skip it.
MARKER = "_SUCCESS"
_PART = re.compile(r"top-\d{5}-\d{5}\.parquet")
# S3 moves an object of at most 5 GB.
PART_BYTES = 1 << 30


def target_of(out: str, overwrite: bool, world: World) -> "Target":
    remote = locations.is_remote(out)
    suffix = "" if out.endswith("/") else PurePosixPath(out).suffix.lower()
    if suffix not in ("", ".csv", ".parquet"):
        raise UserError(f"out={out} must end in .parquet or .csv, or in / for a folder of Parquet parts")
    in_parts = not suffix or remote or world.size > 1
    form: Form = "csv" if suffix == ".csv" else "parts" if in_parts else "parquet"
    return (_OnS3 if remote else _OnDisk)(out, form, overwrite, world)


class Target(ABC):
    def __init__(self, out: str, form: Form, overwrite: bool, world: World) -> None:
        self._filesystem, self._path = locations.locate(out)
        self._form, self._overwrite, self._world = form, overwrite, world

    @property
    def is_csv(self) -> bool:
        return self._form == "csv"

    def check(self, run: Path) -> None:
        """Refuses an `out` that may not be written."""
        self._check_free()

    @contextmanager
    def writing(self, schema: pa.Schema) -> Iterator[Write]:
        """All ranks enter it, and write the same number of tables. They appear at `out` if the block ends well."""
        world = self._world
        with ExitStack() as publishing:
            staging = world.on_first(lambda: publishing.enter_context(self._staged()))
            writer = _Csv(staging, schema, world) if self.is_csv else self._parquet(staging, schema)
            with closing(writer):
                yield writer.write
                world.on_all(writer.finish, patient=True)
            world.on_first(publishing.close, patient=True)

    @abstractmethod
    def _staged(self) -> AbstractContextManager[str]:
        """Yields where to write, which is local for a CSV, and moves that to `out` if the block ends well."""

    def _parquet(self, staging: str, schema: pa.Schema) -> "_Parquet":
        return _Parquet(self._filesystem, staging, self._form == "parts", schema, self._world)

    def _check_free(self) -> None:
        kind = self._filesystem.get_file_info(self._path).type
        if kind == fs.FileType.Directory:
            entries = self._filesystem.get_file_info(fs.FileSelector(self._path))
            names = {entry.base_name for entry in entries}
            if not all(name == MARKER or _PART.fullmatch(name) for name in names):
                raise UserError(f"{self} holds something that is not popshift's recommendations; choose another out=")
            # Parts without the marker are what a killed job left on S3.
            taken = MARKER in names if isinstance(self, _OnS3) else bool(names)
        else:
            taken = kind != fs.FileType.NotFound
        if taken and not self._overwrite:
            raise UserError(f"{self} exists; choose another out= or add overwrite=true")


class _OnDisk(Target):
    def __str__(self) -> str:
        return self._path

    def check(self, run: Path) -> None:
        if any(Path(self._path).resolve().is_relative_to((run / own).resolve()) for own in ("dataset", "models")):
            raise UserError(f"{self} is among the run's own files; choose another out=")
        super().check(run)

    @contextmanager
    def _staged(self) -> Iterator[str]:
        out = Path(self._path).resolve()
        with files.workspace_beside(out) as workspace:
            staging = workspace / "new"
            if self._form == "parts":
                staging.mkdir()
            yield str(staging)
            if self._form == "parts":
                (staging / MARKER).touch()
            for path in [*staging.glob("*"), staging]:
                files.flush(path)
            self._check_free()
            if out.exists() and (out.is_dir() or staging.is_dir()):
                out.rename(workspace / "old")
            staging.replace(out)
            files.flush(out.parent)


class _OnS3(Target):
    """S3 cannot rename a folder. The parts are written aside and moved in when all are whole, and the marker last."""

    def __str__(self) -> str:
        return locations.S3_PREFIX + self._path

    def check(self, run: Path) -> None:
        bucket, _, key = self._path.partition("/")
        if not key:
            raise UserError(f"out={self} is a whole bucket; name a folder inside it")
        if self._filesystem.get_file_info(bucket).type == fs.FileType.NotFound:
            raise UserError(f"cannot write {self}: there is no bucket {bucket}")
        super().check(run)

    def _staged(self) -> AbstractContextManager[str]:
        return self._staged_file() if self.is_csv else self._staged_parts()

    @contextmanager
    def _staged_file(self) -> Iterator[str]:
        with tempfile.TemporaryDirectory(prefix="popshift-") as folder:
            yield f"{folder}/top.csv"
            self._check_free()
            fs.copy_files(f"{folder}/top.csv", self._path, destination_filesystem=self._filesystem)

    @contextmanager
    def _staged_parts(self) -> Iterator[str]:
        parent, _, name = self._path.rpartition("/")
        staging = f"{parent}/.{name}.partial"
        self._remove(staging)
        try:
            yield staging
            self._check_free()
            self._remove(f"{self._path}/{MARKER}")
            self._remove(self._path)
            self._move_in(staging)
        finally:
            with suppress(OSError):
                self._remove(staging)

    def _move_in(self, staging: str) -> None:
        try:
            for part in self._filesystem.get_file_info(fs.FileSelector(staging)):
                self._filesystem.copy_file(part.path, f"{self._path}/{part.base_name}")
            self._filesystem.open_output_stream(f"{self._path}/{MARKER}").close()
        except BaseException:
            with suppress(OSError):
                self._remove(self._path)
            raise

    def _remove(self, path: str) -> None:
        kind = self._filesystem.get_file_info(path).type
        if kind != fs.FileType.NotFound:
            (self._filesystem.delete_dir if kind == fs.FileType.Directory else self._filesystem.delete_file)(path)


class _Parquet:
    """Each rank writes its own files."""

    def __init__(self, filesystem: fs.FileSystem, path: str, in_parts: bool, schema: pa.Schema, world: World) -> None:
        self._filesystem, self._path, self._in_parts = filesystem, path, in_parts
        self._schema, self._world = schema, world
        self._file: pq.ParquetWriter | None = None
        self._num_files = self._bytes = 0

    def write(self, table: pa.Table) -> None:
        self._world.on_all(lambda: self._append(table))

    def finish(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def close(self) -> None:
        with suppress(OSError):
            self.finish()

    def _append(self, table: pa.Table) -> None:
        if self._file is None:
            part = f"/top-{self._world.rank:05}-{self._num_files:05}.parquet" if self._in_parts else ""
            self._file = pq.ParquetWriter(
                self._path + part, self._schema, self._filesystem, use_dictionary=["user_id", "item_id", "rank"]
            )
            self._num_files, self._bytes = self._num_files + 1, 0
        self._file.write_table(table)
        self._bytes += table.nbytes
        if self._in_parts and self._bytes >= PART_BYTES:
            self.finish()


class _Csv:
    """Every rank formats its own rows, and the first writes them, in the order that one rank would."""

    def __init__(self, path: str, schema: pa.Schema, world: World) -> None:
        self._path, self._world = path, world
        world.on_first(lambda: self._append(",".join(schema.names).encode() + b"\n"))

    def write(self, table: pa.Table) -> None:
        world, sink = self._world, pa.BufferOutputStream()
        csv.write_csv(table, sink, csv.WriteOptions(include_header=False))
        text = torch.from_numpy(np.frombuffer(sink.getvalue(), np.uint8).copy())
        sizes, none = world.gather(len(text)), [0] * world.size
        joined = world.exchange(text, [len(text), *none[1:]], sizes if world.is_first else none)
        world.on_first(lambda: self._append(joined.numpy().data))

    def finish(self) -> None:
        """Each table was written and closed as it came."""

    close = finish

    def _append(self, text: bytes | memoryview) -> None:
        with open(self._path, "ab") as file:
            file.write(text)
