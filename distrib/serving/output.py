"""Where recommendations go: one file or a folder of Parquet parts, local or on S3, whole or absent."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from distrib import files
from distrib.data.spreadsheet import escaped
from distrib.errors import UserError
from distrib.files import Location
from distrib.parallel.world import World

Write = Callable[[pa.Table], None]

# Empty, so that readers of the folder skip it.
MARKER = "_SUCCESS"
# S3 copies an object of at most 5 GB.
PART_BYTES = 1 << 30


class Target:
    def __init__(self, out: str, overwrite: bool, world: World, spreadsheet: bool | None = None) -> None:
        self._location, self._overwrite, self._world = files.location_of(out), overwrite, world
        suffix = "" if out.endswith("/") else self._location.suffix.lower()
        if suffix not in ("", ".csv", ".parquet"):
            raise UserError(f"out={out} must end in .parquet or .csv, or in / for a folder of Parquet parts")
        self.is_csv = suffix == ".csv"
        if spreadsheet and not self.is_csv:
            raise UserError("spreadsheet=true applies to a .csv out=")
        self._spreadsheet = self.is_csv and spreadsheet
        self.rows = self.formulas = 0  # written, and kept from being run, by all ranks
        is_remote = isinstance(self._location, files.S3Path)
        self._in_parts = not self.is_csv and (not suffix or is_remote or world.size > 1)
        self._inputs: tuple[str | Location | None, ...] = ()

    def __str__(self) -> str:
        return str(self._location)

    def check(self, *inputs: str | Location | None) -> None:
        """Refuses an `out` that may not be written, or that would replace one of the command's inputs."""
        self._inputs = inputs
        self._output().check()

    @contextmanager
    def writing(self, schema: pa.Schema) -> Iterator[Write]:
        """All ranks enter it, and write the same number of tables. They appear at `out` if the block ends well."""
        world, output = self._world, self._output()
        with ExitStack() as held:

            def new_draft() -> Location:
                held.enter_context(output.held())
                if not self._in_parts:
                    return held.enter_context(output.workspace()) / "top"
                (folder := output.aside()).mkdir()
                return folder

            def publish() -> None:
                if self._in_parts:
                    files.check_parts(draft, {name: size for each in sizes for name, size in each.items()})
                    files.write_bytes(draft / MARKER, b"")
                output.publish(draft)
                held.close()

            draft = world.on_first(new_draft)
            writer = _Csv(draft, schema, world) if self.is_csv else _Parquet(draft, self._in_parts, schema, world)
            counts = np.zeros(2, np.int64)

            def write(table: pa.Table) -> None:
                table, formulas = (table, 0) if self._spreadsheet is False else escaped(table, bool(self._spreadsheet))
                writer.write(table)
                counts[:] += table.num_rows, formulas

            with closing(writer):
                yield write
                self.rows, self.formulas = world.sum(counts)
                sizes = world.on_all(writer.finish, patient=True)
            world.on_first(publish, patient=True)

    def _output(self) -> files.Output:
        return files.Output(self._location, "recommendations", self._overwrite, self._inputs)


class _Parquet:
    """Each rank writes its own files."""

    def __init__(self, draft: Location, in_parts: bool, schema: pa.Schema, world: World) -> None:
        self._draft, self._in_parts, self._schema, self._world = draft, in_parts, schema, world
        self._open: tuple[str, pa.NativeFile, pq.ParquetWriter] | None = None
        self._sizes: dict[str, int] = {}
        self._bytes = 0

    def write(self, table: pa.Table) -> None:
        self._world.on_all(lambda: self._append(table))

    def finish(self) -> dict[str, int]:
        """The size of each file that this rank has written."""
        if self._open:
            (name, stream, writer), self._open = self._open, None
            with stream:
                writer.close()
                self._sizes[name] = stream.tell()
            files.flush(self._path(name))
        return self._sizes

    def close(self) -> None:
        with suppress(OSError):
            self.finish()

    def _path(self, name: str) -> Location:
        return self._draft / name if self._in_parts else self._draft

    def _append(self, table: pa.Table) -> None:
        if not self._open:
            name = f"top-{self._world.rank:05}-{len(self._sizes):05}.parquet"
            stream = files.create_part(self._path(name))
            writer = pq.ParquetWriter(stream, self._schema, use_dictionary=["user_id", "item_id", "rank"])
            self._open, self._bytes = (name, stream, writer), 0
        self._open[2].write_table(table)
        self._bytes += table.nbytes
        if self._in_parts and self._bytes >= PART_BYTES:
            self.finish()


class _Csv:
    """Every rank formats its own rows, and the first writes them, in the order that one rank would."""

    def __init__(self, path: Location, schema: pa.Schema, world: World) -> None:
        self._path, self._world = path, world
        world.on_first(lambda: self._append(",".join(schema.names).encode() + b"\n"))

    def write(self, table: pa.Table) -> None:
        world, sink = self._world, pa.BufferOutputStream()
        csv.write_csv(table, sink, csv.WriteOptions(include_header=False))
        text = np.frombuffer(sink.getvalue(), np.uint8)
        if world.size > 1:
            import torch

            sizes, none = world.gather(len(text)), [0] * world.size
            text = world.exchange(torch.tensor(text), [len(text), *none[1:]], sizes if world.is_first else none).numpy()
        world.on_first(lambda: self._append(text.data))

    def finish(self) -> dict[str, int]:
        """Each table was written and closed as it came."""
        return {}

    def close(self) -> None:
        pass

    def _append(self, text: bytes | memoryview) -> None:
        with self._path.open("ab") as file:
            file.write(text)
