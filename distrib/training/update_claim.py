"""An update is built in a hidden folder beside `out`, where it can resume, and moves to `out` when it is whole."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from distrib import files
from distrib.console import logger
from distrib.data.build.extend import extend
from distrib.data.build.prepare import dataset_target
from distrib.data.history import History
from distrib.data.logs.sources import find_sources, input_signature
from distrib.errors import UserError
from distrib.runs import weights
from distrib.runs.run import Run, write_new_manifest
from distrib.training.claim import Check
from distrib.training.update_options import UpdateOptions
from distrib.training.update_rows import write_unlearnt

UNLEARNT = "unlearnt"


def claim(parent: Run, options: UpdateOptions, held: ExitStack, check: Check) -> Path:
    """The folder to train in, or `out` if it already holds this update. Only the first rank does this."""
    out = dataset_target(options.out, find_sources(options.input)).resolve()
    if out.is_relative_to(parent.path.resolve()) or parent.path.resolve().is_relative_to(out):
        raise UserError(f"out={options.out} overlaps run={options.run}, which an update never changes")
    origin = _origin(parent, options)
    if _holds(out, origin) and not options.overwrite:
        return out
    files.check_folder_target(out, "run", options.overwrite)
    work = out.with_name(f".{out.name}.updating")
    out.parent.mkdir(parents=True, exist_ok=True)
    held.enter_context(files.locked(out.with_name(f"{work.name}.lock"), out))
    if not _holds(work, origin):
        shutil.rmtree(work, ignore_errors=True)
        with files.staged_folder(work, "run", overwrite=False) as staging:
            _start(parent, options, origin, staging)
            check(parent.options, Run(staging).dataset)
    return work


def publish(work: Path, options: UpdateOptions) -> Path:
    out = files.path_of(options.out).resolve()
    for scratch in (UNLEARNT, "checkpoints"):
        shutil.rmtree(work / scratch, ignore_errors=True)
    with ExitStack() as held:
        if files.kind_of(out) == "run":
            # `train` may be at work in the run that is about to be replaced.
            held.enter_context(files.locked(out / ".lock", out))
        with files.staged_folder(out, "run", options.overwrite) as staging:
            work.replace(staging)
    return out


def _origin(parent: Run, options: UpdateOptions) -> dict[str, Any]:
    """All that decides the result."""
    served = parent.weights_path("served")
    return {
        "run": str(parent.path),
        "fingerprint": parent.dataset.fingerprint,
        "weights": [part["sha256"] for part in weights.read_manifest(served)["files"]],
        "input": options.input,
        "signature": input_signature(options.input),
        "epochs": options.epochs,
        "replay": options.replay,
    }


def _holds(folder: Path, origin: dict[str, Any]) -> bool:
    return files.kind_of(folder) == "run" and Run(folder).manifest.updated_from == origin


def _start(parent: Run, options: UpdateOptions, origin: dict[str, Any], folder: Path) -> None:
    old = History(parent.dataset, parent.manifest.models["served"].splits)
    dataset = extend(parent.dataset, old.num_users, old.num_items, options.input, folder / "dataset")
    write_unlearnt(parent.dataset, old.splits, History(dataset, ["train"]), folder / UNLEARNT)
    if held_out := [split for split in parent.dataset.splits if split not in old.splits]:
        logger.info(f"The run never trained on its {' and '.join(held_out)} rows, so it learns those too.")
    updates = parent.manifest.updates
    write_new_manifest(
        folder,
        parent.options,
        dataset,
        derived=parent.manifest.derived,
        updated_from=origin,
        updates=updates + 1,
        first_epochs=parent.manifest.first_epochs if updates else parent.metrics["train"]["chosen_epoch"],
    )
