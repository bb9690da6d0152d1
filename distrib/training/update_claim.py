"""What makes a run `update`'s own to resume, and how a new one begins."""

from functools import cached_property
from pathlib import Path
from typing import Any

from distrib import files
from distrib.console import logger
from distrib.data.build.extend import extend
from distrib.data.history import History
from distrib.data.logs.sources import find_sources, input_signature
from distrib.errors import UserError
from distrib.files import Location
from distrib.models.registry import code_digest
from distrib.runs import weights
from distrib.runs.claim import Job
from distrib.runs.run import Run, write_new_manifest
from distrib.training.claim import Check
from distrib.training.update_options import UpdateOptions
from distrib.training.update_rows import write_unlearnt

UNLEARNT = "unlearnt"


class UpdateJob(Job):
    appears_whole = True

    def __init__(self, parent: Run, options: UpdateOptions, check: Check) -> None:
        self._parent, self._options, self._check = parent, options, check

    def output(self) -> files.Output:
        options = self._options
        out, parent = (files.location_of(each).resolve() for each in (options.out, options.run))
        if files.is_within(out, parent):
            raise UserError(f"out={options.out} overlaps run={options.run}, which an update never changes")
        return files.Output(out, "run", options.overwrite, [parent, *map(str, find_sources(options.input))])

    def wrote(self, folder: Location) -> bool:
        return bool(Run(folder).manifest.updated_from)

    def difference(self, folder: Location) -> str | None:
        recorded = Run(folder).manifest.updated_from or {}
        is_same = all(recorded.get(key) == value for key, value in self._origin.items())
        return None if is_same else "holds an update from another run, or with other input or options"

    def is_finished(self, folder: Location) -> bool:
        return Run(folder).manifest.finished

    def start(self, folder: Path) -> None:
        parent = self._parent
        old = History(parent.dataset, parent.manifest.models["served"].splits)
        dataset = extend(parent.dataset, old.num_users, old.num_items, self._options.input, folder / "dataset")
        write_unlearnt(parent.dataset, old.splits, History(dataset, ["train"]), folder / UNLEARNT)
        if held_out := [split for split in parent.dataset.splits if split not in old.splits]:
            logger.info(f"The run never trained on its {' and '.join(held_out)} rows, so it learns those too.")
        updates = parent.manifest.updates
        write_new_manifest(
            folder,
            parent.options,
            dataset,
            derived=parent.manifest.derived,
            updated_from=self._origin,
            updates=updates + 1,
            first_epochs=parent.manifest.first_epochs if updates else parent.metrics["train"]["chosen_epoch"],
        )
        self._check(parent.options, dataset)

    @cached_property
    def _origin(self) -> dict[str, Any]:
        """All that decides the result."""
        parent, options = self._parent, self._options
        return {
            "run": str(parent.path),
            "fingerprint": parent.dataset.fingerprint,
            "weights": weights.checksums(parent.weights_path("served")),
            "code": code_digest(parent.options.method.name),
            "input": options.input,
            "signature": input_signature(options.input),
            "epochs": options.epochs,
            "replay": options.replay,
        }
