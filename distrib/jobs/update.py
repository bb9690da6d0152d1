"""`popshift update`: one more period of the walk."""

import dataclasses

import numpy as np

from distrib import files
from distrib.console import logger
from distrib.data.dataset import SIDES, Dataset, Side
from distrib.data.history import History
from distrib.data.ids import codes_of
from distrib.evaluation.metrics import K
from distrib.jobs import footprint, nights
from distrib.jobs.update_job import UpdateJob
from distrib.jobs.update_options import UpdateOptions
from distrib.jobs.walk import Walk
from distrib.parallel.world import World, join
from distrib.runs.claim import claimed
from distrib.runs.manifest import Role
from distrib.runs.run import Run, Trained, open_run
from distrib.training import preemption


def update(options: UpdateOptions) -> Run:
    with preemption.stopping_at_once(), join(options.device, kernels=options.kernels) as world:
        parent = Run.finished(files.location_of(options.run))
        with claimed(UpdateJob(parent, options, footprint.fit_check(options.parallel, world)), world) as claim:
            if claim.folder == claim.out:
                logger.info(f"{claim.out} already holds this update.")
            elif not claim.is_finished:
                _complete(parent, open_run(claim.folder, world), options, world)
            world.on_first(lambda: files.remove(claim.folder / "checkpoints"))
        run = world.on_first(lambda: Run(claim.out))
    return run


def resume_walk(walk: Walk, parent: Run, dataset: Dataset) -> None:
    """Puts the parent's served model at the start of the new rows in `dataset`."""
    walk.start_at(parent.dataset, parent.trained("served"), parent.chosen)
    history = History(dataset, ["train"])
    walk.move_to(
        history, _old_codes(parent.dataset, history) if dataset.manifest["update"]["forgotten_users"] else None
    )


def _old_codes(old: Dataset, history: History) -> dict[Side, np.ndarray]:
    return {side: codes_of(old.ids(side), history.dataset.ids(side)[: len(history.counts(side))]) for side in SIDES}


def _complete(parent: Run, run: Run, options: UpdateOptions, world: World) -> None:
    dataset, name = run.dataset, run.options.method.name
    logger.info(_describe_rows(dataset, options))
    settled = dataclasses.replace(
        run.options, checkpoint=options.checkpoint, parallel=options.parallel, kernels=options.kernels
    )
    walk = Walk(run.path, settled, world)
    resume_walk(walk, parent, dataset)
    models: dict[Role, Trained] = {"before": walk.kept()}
    night = nights.score_night(walk.ranker(), name, walk.baselines, [K], settled.train.scored_users)
    scored = walk.chosen
    walk.adjust(nights.NEW)
    walk.learn(dataset.splits[1:], f"update_{run.manifest.updates}", options.epochs, options.replay)
    models["served"] = walk.kept()
    if walk.summary["steps"]:
        logger.info("Trained {epochs:.3g} epochs of new and replayed rows in {seconds:,.1f} s.".format(**walk.summary))
    else:
        logger.info("Nothing was trained; counts and seen items are up to date.")
    added = dataset.manifest["update"]
    night = dataclasses.replace(night, held=added.get("held"))
    metrics = nights.series(nights.nights_of(parent), night, is_night=bool(options.input or added.get("new_rows")))
    metrics |= {"train": walk.summary, "update": added}
    world.on_first(lambda: run.finish(models, scored, walk.chosen, metrics), patient=True)


def _describe_rows(dataset: Dataset, options: UpdateOptions) -> str:
    added, dropped = dataset.manifest["update"], dict(dataset.manifest["dropped"])
    lines = [
        f"Added {added['new_rows']:,} rows ({added['new_liked_rows']:,} liked), "
        f"with {added['new_users']:,} new users and {added['new_items']:,} new items.",
        f"Skipped {dropped.pop('seen_before', 0):,} rows that the run had seen before, or had a later row for.",
    ]
    lines = lines[: 1 + bool(options.input)]
    if replaced := dropped.pop("duplicate", 0):
        lines.append(f"{replaced:,} rows gave way to a later row of the same user and item.")
    if late := added.get("late_rows"):
        lines.append(f"{late:,} of the added rows are older than the model, and are learnt as history without a score.")
    if released := added.get("released_rows"):
        lines.append(f"The added rows include {released:,} that were held on earlier nights.")
    if held := dropped.pop("held", 0):
        lines.append(f"{held:,} rows are held: they are kept, but not learnt.")
    if gone := dropped.pop("forgotten", 0):
        lines.append(f"Left out {gone:,} rows of forgotten users.")
    lines += [f"Dropped {count:,} rows: {reason}." for reason, count in dropped.items() if count]
    if options.forget_users:
        lines.append(f"Forgot {added['forgotten_users']:,} users and their {added['forgotten_rows']:,} rows.")
    if "unlearnt" in dataset.splits:
        lines.append("The run had not learnt its held-out rows, so it learns those too.")
    return "\n".join(lines)
