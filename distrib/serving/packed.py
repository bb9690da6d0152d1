"""A run as a pickle carries it to another process, which may be on another machine."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from distrib import files
from distrib.errors import UserError
from distrib.runs.run import Run

# A larger run travels by name, as one on S3 does.
MOST_BYTES = 1 << 30


class PackedRun(NamedTuple):
    path: files.Location
    manifest: Any
    contents: dict[str, bytes]

    @classmethod
    def of(cls, run: Run) -> "PackedRun":
        paths = []
        if isinstance(run.path, Path):
            served = run.trained("served")
            folders = [Path(str(each)) for each in (run.path / "dataset", served.checkpoint, *served.stored_counts)]
            paths = [*run.path.glob("*.json"), *(path for folder in folders for path in folder.rglob("*"))]
            paths = [path for path in paths if path.is_file() and "shuffled" not in path.parent.name]
        paths = paths if sum(path.stat().st_size for path in paths) <= MOST_BYTES else []
        contents = {str(path.relative_to(str(run.path))): path.read_bytes() for path in paths}
        packed = cls(run.path, run.manifest.as_json(), contents)
        packed.check(Run(run.path))
        return packed

    def unpacked(self) -> tempfile.TemporaryDirectory[str]:
        folder = tempfile.TemporaryDirectory(prefix="popshift-")
        for name, content in self.contents.items():
            Path(folder.name, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder.name, name).write_bytes(content)
        return folder

    def check(self, run: Run) -> None:
        if run.manifest.as_json() != self.manifest:
            raise UserError(f"{self.path} no longer holds the run that was loaded, so it cannot be pickled from there")
