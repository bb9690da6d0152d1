"""`popshift update`: a run continued on more log."""

import dataclasses
import math
from functools import partial

from distrib import files
from distrib.console import logger
from distrib.data.history import History
from distrib.data.stream import Pieces, Stream, open_stream
from distrib.kernels import randomness
from distrib.models.model import Model
from distrib.parallel.world import World, join
from distrib.runs.claim import claimed
from distrib.runs.run import Run, Trained, open_run
from distrib.training import footprint, preemption, settings
from distrib.training.carry import carry_over
from distrib.training.learner import Learner
from distrib.training.loop import Loop, Phase
from distrib.training.update_claim import UNLEARNT, UpdateJob
from distrib.training.update_options import UpdateOptions
from distrib.training.update_rows import ReplayStream, unlearnt_files

# New rows come all at once and last, so as many passes as the old ones had would tilt the model towards them.
_SHARE_OF_EPOCHS = 0.5


def update(options: UpdateOptions) -> Run:
    with preemption.stopping_at_once(), join(options.device) as world:
        parent = Run.finished(files.location_of(options.run))
        with claimed(UpdateJob(parent, options, footprint.fit_check(options.parallel, world)), world) as claim:
            if claim.folder == claim.out:
                logger.info(f"{claim.out} already holds this update.")
            elif not claim.is_finished:
                run = open_run(claim.folder, world)
                logger.info(_describe_rows(run))
                _train(parent, run, options, world)
            world.on_first(lambda: [files.remove(claim.folder / scratch) for scratch in (UNLEARNT, "checkpoints")])
        run = world.on_first(lambda: Run(claim.out))
    return run


def _describe_rows(run: Run) -> str:
    manifest = run.dataset.manifest
    added, dropped = manifest["update"], dict(manifest["dropped"])
    lines = [
        f"Added {added['new_rows']:,} rows ({added['new_liked_rows']:,} liked), "
        f"with {added['new_users']:,} new users and {added['new_items']:,} new items.",
        f"Skipped {dropped.pop('seen_before', 0):,} rows that the run had seen before, or had a later row for.",
    ]
    if replaced := dropped.pop("duplicate", 0):
        lines.append(f"{replaced:,} rows gave way to a later row of the same user and item.")
    lines += [f"Dropped {count:,} rows: {reason}." for reason, count in dropped.items() if count]
    return "\n".join(lines)


def _train(parent: Run, run: Run, options: UpdateOptions, world: World) -> None:
    settled = dataclasses.replace(run.options, checkpoint=options.checkpoint)
    model = Model(settled.method, settled.backbone, History(run.dataset, ["train"]), settled.seed)
    placement = footprint.choose_placement(dataclasses.replace(settled, parallel=options.parallel), model, world)
    stream, epochs = _stream(run, model, options, world)
    steps = epochs * stream.steps_per_epoch
    phase = Phase("update", run.path, settled, Learner(model, placement, world), stream, steps)
    phase.warm_start = partial(carry_over, parent.trained("served"), parent.model("served").specs, None)
    outcome = Loop(phase).run()
    seconds, rows = outcome.progress.seconds, stream.rows_before(steps)
    summary = {
        "steps": steps,
        "seconds": seconds,
        "rows_per_second": rows / seconds if steps else 0.0,
        "epochs": epochs,
        "parallel": placement,
        "ranks": world.size,
        "device": world.device.type,
        "curve": outcome.progress.curve,
    }
    if steps:
        logger.info(f"Trained {epochs} epochs of {stream.num_rows:,} new and replayed rows in {seconds:,.1f} s.")
    else:
        logger.info("Nothing was trained; counts and seen items are up to date.")
    metrics = {"train": summary, "update": run.dataset.manifest["update"]}
    served = Trained(outcome.checkpoint, model.history.splits)
    world.on_first(lambda: run.finish({"served": served}, parent.chosen, parent.baselines, metrics), patient=True)


def _stream(run: Run, model: Model, options: UpdateOptions, world: World) -> tuple[Stream, int]:
    """The rows to train on, and for how many epochs."""
    layout, times = settings.layout_of(run.options), model.method.reads_times
    groups, new = layout.share(world.rank, world.size), unlearnt_files(run.path / UNLEARNT)
    seed = randomness.key_of(run.options.seed, "update", run.manifest.updates)
    if not new or not model.specs:
        return open_stream(model.history, "shuffle", layout, groups, seed, times), 0
    first_epochs = max(1, math.ceil(run.manifest.first_epochs))
    whole = run.dataset.path / "shuffled" / "train.parquet"
    stream = ReplayStream(
        Pieces(new, times), Pieces([whole], times), options.replay, first_epochs - 1, layout, groups, seed
    )
    return stream, math.ceil(first_epochs * _SHARE_OF_EPOCHS) if options.epochs is None else options.epochs
