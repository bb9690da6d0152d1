"""How `train` finds its run: a new one, or this command's own to resume. Only the first rank does this."""

import errno
import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from distrib import files
from distrib.console import logger
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.errors import UserError
from distrib.runs.options import TrainOptions
from distrib.runs.run import Run, write_new_manifest
from distrib.training import settings
from distrib.training.source import TrainingData

# These leave the result alone, so they may differ when a run resumes. The data is compared by its content.
_FREE = re.compile(
    r"data|out|experiment|parallel|device|overwrite|checkpoint\..*|train\.(workers|log_every|timeout|profile)"
)
_LIMITS = ("train.epochs", "train.max_epochs", "train.default_epochs", "train.max_steps")
_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")

# Sees the options with their derived values, and the dataset. It may refuse them.
Check = Callable[[TrainOptions, Dataset], None]


def claim(options: TrainOptions, held: ExitStack, check: Check = lambda options, dataset: None) -> Path:
    """The run's folder, locked until `held` closes. A new run that `check` refuses is never made."""
    source = TrainingData(options)
    out = files.path_of(options.out or _default_out(options, source))
    # Once for the rest of the job, and once for here, where an error goes to the other ranks first.
    held.enter_context(_naming_a_full_disk(out))
    with _naming_a_full_disk(out):
        _open_or_make(out, options, source, held, check)
    return out


def _open_or_make(out: Path, options: TrainOptions, source: TrainingData, held: ExitStack, check: Check) -> None:
    if files.kind_of(out) == "run":
        held.enter_context(files.locked(out / ".lock", out))
        run = Run(out)
        if _resumes(run, options, source):
            if not run.manifest.finished:
                check(run.options, run.dataset)
            return
        if source.is_log_inside(out):
            raise UserError(f"{options.data} is inside {out}, which overwrite=true would delete; choose another out=")
    with files.staged_folder(out, "run", options.overwrite) as staging:
        dataset = source.write(staging / "dataset")
        derived = settings.derive(options, History(dataset, ["train"]))
        check(TrainOptions.from_flat(options.flat() | derived), dataset)
        write_new_manifest(staging, options, dataset, source=source.signature, derived=derived)
    held.enter_context(files.locked(out / ".lock", out))


@contextmanager
def _naming_a_full_disk(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(f"cannot write to {out}: {error.strerror}; make room, and the same command resumes") from error


def _default_out(options: TrainOptions, source: TrainingData) -> str:
    """The same for the same command, so that it resumes."""
    fixed = {key: value for key, value in options.flat().items() if not _FREE.fullmatch(key) and key not in _LIMITS}
    digest = hashlib.sha256(json.dumps([source.signature, fixed], sort_keys=True).encode()).hexdigest()
    return f"runs/{source.label}-{options.method.name}-{digest[:8]}"


def _resumes(run: Run, options: TrainOptions, source: TrainingData) -> bool:
    """Otherwise it is to be replaced. A restarted job repeats its overwrite=true, and must not lose its work to it."""
    restarted = any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS)
    if options.overwrite and run.manifest.finished and not restarted:
        return False
    try:
        _adopt(run, options, source)
    except UserError:
        if not options.overwrite:
            raise
        return False
    return True


def _adopt(run: Run, options: TrainOptions, source: TrainingData) -> None:
    """Refuses what would change the result, and records longer limits."""
    if run.manifest.updated_from:
        raise UserError(f"{run.path} was made by update; choose another out= or add overwrite=true")
    before = TrainOptions.from_flat(run.manifest.options)
    old, new = before.flat(), options.flat()
    for key in ["method.name", *new]:
        if new[key] != old[key] and not _FREE.fullmatch(key) and key not in _LIMITS:
            _refuse(run, f"{key.removesuffix('.name')}={_shown(old[key])}, not {_shown(new[key])}")
    if source.signature != run.manifest.source and _fingerprint(source, run) != run.manifest.fingerprint:
        _refuse(run, f"other data: {options.data or 'the synthetic log'} has changed or is not the same log or dataset")
    history = History(run.dataset, ["train"])
    stops_early = settings.validation_for(history, options) is not None
    steps_per_epoch = math.ceil(history.num_rows / run.manifest.derived["train.batch_size"])
    limits = [
        settings.step_limit(each, settings.epoch_limit(each, stops_early), steps_per_epoch)
        for each in (before, options)
    ]
    if limits[1] < limits[0]:
        key = next(key for key in _LIMITS if new[key] != old[key])
        _refuse(run, f"{key}={_shown(old[key])}, {limits[0]:,} steps at most, which may grow but not shrink")
    if limits[0] != limits[1] or not run.manifest.finished:
        run.update_manifest(options=new, finished=False)


def _fingerprint(source: TrainingData, run: Run) -> str:
    if source.dataset:
        return source.dataset.fingerprint
    logger.info("The log's files have changed; checking whether its rows have.")
    scratch = run.path / ".check"
    # A killed job may have left one.
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        return source.write(scratch / "dataset").fingerprint
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _shown(value: Any) -> str:
    return "(unset)" if value is None else str(value)


def _refuse(run: Run, difference: str) -> None:
    raise UserError(
        f"{run.path} was trained with {difference}; choose another out=, or add overwrite=true to replace it"
    )
