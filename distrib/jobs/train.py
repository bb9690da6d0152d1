"""`popshift train`: the walk through a dataset's validation and test splits."""

from typing import Any

from distrib import files
from distrib.console import logger
from distrib.data.history import History
from distrib.evaluation import results, traits
from distrib.evaluation.baselines import Baselines
from distrib.evaluation.metrics import K
from distrib.jobs import footprint
from distrib.jobs.claim import TrainJob
from distrib.jobs.walk import OnEpoch, Walk
from distrib.parallel.world import World, join
from distrib.runs.claim import claimed
from distrib.runs.manifest import Role
from distrib.runs.options import TrainOptions
from distrib.runs.run import Run, Trained, open_run
from distrib.training import checkpoints, preemption
from distrib.training.loop import Outcome


def train(options: TrainOptions, on_epoch: OnEpoch | None = None) -> Run:
    """`on_epoch` sees each point of the fit's curve."""
    with join(options.device, options.train.timeout, options.kernels) as world, preemption.stopping_at_once():
        with claimed(TrainJob(options, footprint.fit_check(options.parallel, world)), world) as claim:
            if not claim.is_finished:
                _complete(open_run(claim.folder, world), world, on_epoch)
            elif claim.folder == claim.out:
                logger.info(f"{claim.out} has already finished. Raise train.epochs to go on, or add overwrite=true.")
        run = world.on_first(lambda: Run(claim.out))
    return run


def fit_only(options: TrainOptions, world: World, on_epoch: OnEpoch | None = None) -> Outcome:
    """For tuning: no test split is scored, the walk goes no further, and the run stays open."""
    with claimed(TrainJob(options), world) as claim:
        run = open_run(claim.folder, world)
        return _fit(run, Walk(run.path, run.options, world), world, on_epoch)


def _fit(run: Run, walk: Walk, world: World, on_epoch: OnEpoch | None) -> Outcome:
    history = History(run.dataset, ["train"])
    return walk.fit(history, Baselines.validated(history, world), on_epoch)


def _complete(run: Run, world: World, on_epoch: OnEpoch | None) -> None:
    options, dataset = run.options, run.dataset
    walk = Walk(run.path, options, world)
    fit = _fit(run, walk, world, on_epoch)
    summary, scored, unlearnt = _summary(fit, walk), walk.chosen, dataset.splits[1:]
    world.on_first(lambda: _prune_other_walks(run.path / "checkpoints", fit.step))

    def score(splits: tuple[str, ...]) -> results.Results:
        return results.score_model(
            walk.scorer(), walk.chosen.dial, walk.baselines, splits, [K], options.train.scored_users
        )

    def learn(splits: tuple[str, ...]) -> None:
        logger.info(f"Learning the {' and '.join(splits)} rows too.")
        walk.learn(splits, f"{splits[-1]}_{fit.step}")

    models: dict[Role, Trained] = {"held_out": walk.kept(with_counts=False)}
    metrics = score(unlearnt[:1] if dataset.is_walked else unlearnt) if unlearnt else {}
    metrics |= traits.score_traits(walk.scorer())
    if dataset.is_walked:
        learn(unlearnt[:-1])
        unlearnt, models["before"] = unlearnt[-1:], walk.kept(with_counts=False)
        metrics = results.merged(metrics, score(unlearnt))
    if options.refit and dataset.is_refitted and unlearnt:
        if dataset.is_walked:
            walk.adjust(unlearnt[0])
        learn(unlearnt)
    models["served"] = walk.kept()
    world.on_first(lambda: run.finish(models, scored, walk.chosen, metrics | {"train": summary}), patient=True)


def _prune_other_walks(folder: files.Location, step: int) -> None:
    """A stage is named after the fit's step that it follows, as a longer fit must not resume a shorter one's."""
    own = [each for each in files.children(folder) if each.name.startswith("fit-") or f"_{step}-" in each.name]
    checkpoints.prune(folder, keep=own)


def _summary(fit: Outcome, walk: Walk) -> dict[str, Any]:
    summary: dict[str, Any] = walk.summary | {
        "chosen_step": fit.step,
        "chosen_epoch": walk.chosen.epochs,
        "chosen_score": fit.validated and fit.validated.score,
    }
    if summary["steps"]:
        logger.info(
            "Trained {steps:,} steps in {seconds:,.1f} s ({rows_per_second:,.0f} rows/s) "
            "and kept epoch {chosen_epoch:.3g} of {epochs:.3g}.".format(**summary)
        )
    return summary
