"""What makes a run `update`'s own to resume, and how a new one begins."""

from functools import cached_property
from pathlib import Path
from typing import Any

from distrib import files
from distrib.data.logs.sources import find_sources, input_signature
from distrib.data.preparation.extend import extend
from distrib.errors import UserError
from distrib.files import Location
from distrib.jobs.claim import Check
from distrib.jobs.update_options import UpdateOptions
from distrib.models.registry import code_digest
from distrib.runs import weights
from distrib.runs.claim import Job
from distrib.runs.run import Run, write_new_manifest


class UpdateJob(Job):
    appears_whole = True

    def __init__(self, parent: Run, options: UpdateOptions, check: Check) -> None:
        self._parent, self._options, self._check = parent, options, check

    def output(self) -> files.Output:
        options = self._options
        out, parent = (files.location_of(each).resolve() for each in (options.out, options.run))
        if files.is_within(out, parent):
            raise UserError(f"out={options.out} overlaps run={options.run}, which an update never changes")
        logs = find_sources(options.input, options.catalog, may_be_empty=True) if options.input else []
        inputs = [parent, *map(str, logs), options.catalog, options.forget_users]
        return files.Output(out, "run", options.overwrite or self._was_held(out), inputs)

    def _was_held(self, out: Location) -> bool:
        """Whether this is the same command again with accept=true, which replaces the run that held its rows."""
        if not self._options.accept or files.kind_of(out) != "run" or not (run := Run(out)).manifest.finished:
            return False
        return run.manifest.updated_from == self._origin | {"accept": None} and bool(run.metrics["update"].get("held"))

    def wrote(self, folder: Location) -> bool:
        return bool(Run(folder).manifest.updated_from)

    def difference(self, folder: Location) -> str | None:
        recorded = Run(folder).manifest.updated_from or {}
        is_same = all(recorded.get(key) == value for key, value in self._origin.items())
        return None if is_same else "holds an update from another run, or with other input or options"

    def is_finished(self, folder: Location) -> bool:
        return Run(folder).manifest.finished

    def start(self, folder: Path) -> None:
        parent, options = self._parent, self._options
        learnt = parent.trained("served").splits
        dataset = extend(
            parent.dataset,
            learnt,
            options.input,
            folder / "dataset",
            options.catalog,
            options.forget_users,
            options.weights,
            "accepted" if options.accept else "judged",
        )
        write_new_manifest(
            folder,
            parent.options,
            dataset,
            derived=parent.manifest.derived,
            updated_from=self._origin,
            updates=parent.manifest.updates + 1,
        )
        self._check(parent.options, dataset)

    @cached_property
    def _origin(self) -> dict[str, Any]:
        """All that decides the result."""
        parent, options = self._parent, self._options
        given = options.input or options.catalog
        return {
            "run": str(parent.path),
            "fingerprint": parent.dataset.fingerprint,
            "weights": weights.checksums(parent.weights_path("served")),
            "code": code_digest(parent.options.method),
            "input": options.input,
            "signature": input_signature(given, options.input and options.catalog) if given else None,
            "forget_users": options.forget_users and input_signature(options.forget_users),
            "event_weights": options.weights,
            "accept": options.accept or None,
            "epochs": options.epochs,
            "replay": options.replay,
        }
