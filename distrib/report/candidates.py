"""What a report compares: runs, files of lists and `popular`, all on one dataset."""

import os
from dataclasses import dataclass
from pathlib import PurePosixPath

from distrib import files
from distrib.data import locations
from distrib.data.dataset import Dataset
from distrib.errors import UserError
from distrib.runs.run import Run

POPULAR = "popular"
MOST_CANDIDATES = 24


@dataclass(frozen=True)
class Candidate:
    """A run, a file of lists, or with neither, `popular`."""

    name: str
    run: Run | None = None
    file: str | None = None

    @property
    def is_popular(self) -> bool:
        return self.run.manifest.options["method.name"] == POPULAR if self.run else self.file is None

    @property
    def description(self) -> str:
        if self.run and not self.is_popular:
            return f"{self.run.options.method.name} on {self.run.options.backbone.name}"
        return "outside lists" if self.file else "one list for everybody"


def open_candidates(runs: list[str], lists: list[str], data: str | None) -> tuple[Dataset, list[Candidate]]:
    if not runs and not (lists and data):
        raise UserError("give runs=[RUN,…], or data= and recommendations=[FILE,…]")
    if len(runs) + len(lists) > MOST_CANDIDATES:
        raise UserError(f"a report compares at most {MOST_CANDIDATES} runs and files, not {len(runs) + len(lists)}")
    if not all([*runs, *lists]):
        raise UserError("runs= or recommendations= has an empty entry")
    paths = [each if locations.is_remote(each) else str(files.path_of(each)) for each in [*runs, *lists]]
    real = [os.path.realpath(path) for path in paths]
    for place, path in enumerate(paths):
        if real[place] in real[:place]:
            raise UserError(f"{path} is named twice")
    opened = [Run.finished(files.location_of(path)) for path in runs]
    dataset = Dataset(files.location_of(data)) if data else opened[0].dataset
    for run in opened:
        if "held_out" not in run.manifest.models:
            raise UserError(f"{run.path} is an update, which holds no rows out; report on the run that it began from")
        if run.dataset.fingerprint != dataset.fingerprint:
            raise UserError(
                f"{run.path} and {dataset.path if data else opened[0].path} are from different datasets (fingerprints "
                f"{run.dataset.fingerprint[:12]} and {dataset.fingerprint[:12]}), so their scores cannot be compared"
            )
    if len(dataset.splits) == 1:
        raise UserError(f"{dataset.path} has no held-out rows, so there is nothing to report")
    unnamed = [Candidate("", run=run) for run in opened] + [Candidate("", file=path) for path in paths[len(runs) :]]
    candidates = [
        Candidate(_name(path, paths, each.is_popular), each.run, each.file)
        for path, each in zip(paths, unnamed, strict=True)
    ]
    # A run of `popular` is the baseline itself, and the two could never be told apart.
    return dataset, candidates + ([] if any(each.is_popular for each in candidates) else [Candidate(POPULAR)])


def _name(path: str, paths: list[str], is_popular: bool) -> str:
    """The shortest end of the path that is no other candidate's."""
    parts = PurePosixPath(path).parts
    others = [PurePosixPath(other).parts for other in paths if other != path] + [(POPULAR,)] * (not is_popular)
    unique = (size for size in range(1, len(parts)) if all(other[-size:] != parts[-size:] for other in others))
    return str(PurePosixPath(*parts[-next(unique, len(parts)) :]))
