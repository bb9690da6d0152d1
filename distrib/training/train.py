"""`popshift train`: the held-out fit, its scores, and the refit on the whole log."""

import gc
from collections.abc import Callable
from typing import Any

from distrib.console import logger
from distrib.data.history import History
from distrib.data.stream import Stream, open_stream
from distrib.evaluation import results, selection, traits
from distrib.evaluation.selection import Validated, Validation
from distrib.files import Location
from distrib.models.model import Model
from distrib.parallel.world import World, join
from distrib.ranking.ranker import Ranker
from distrib.ranking.scorer import Scorer
from distrib.runs.claim import claimed
from distrib.runs.options import TrainOptions
from distrib.runs.run import Run, open_run, open_scorer
from distrib.runs.weights import StoredWeights
from distrib.training import footprint, preemption, settings
from distrib.training.claim import TrainJob
from distrib.training.learner import Learner
from distrib.training.loop import Loop, Outcome, Phase

OnEpoch = Callable[[dict[str, Any]], None]


def train(options: TrainOptions, on_epoch: OnEpoch | None = None) -> Run:
    """`on_epoch` sees each point of the held-out fit's curve."""
    with join(options.device, options.train.timeout) as world, preemption.stopping_at_once():
        with claimed(TrainJob(options, footprint.fit_check(options.parallel, world)), world) as claim:
            if not claim.is_finished:
                _Job(open_run(claim.folder, world), world, on_epoch).complete()
            elif claim.folder == claim.out:
                logger.info(f"{claim.out} has already finished. Raise train.epochs to go on, or add overwrite=true.")
        run = world.on_first(lambda: Run(claim.out))
    return run


def fit_only(options: TrainOptions, world: World, on_epoch: OnEpoch | None = None) -> Outcome:
    """The held-out fit alone, for tuning: no test split is scored, nothing is refitted, and the run stays open."""
    with claimed(TrainJob(options), world) as claim:
        return _Job(open_run(claim.folder, world), world, on_epoch).fit_only()


class _Job:
    def __init__(self, run: Run, world: World, on_epoch: OnEpoch | None) -> None:
        self._run, self._world, self._on_epoch = run, world, on_epoch
        self._options, self._dataset = run.options, run.dataset

    def complete(self) -> None:
        options, world = self._options, self._world
        model = self._model(["train"])
        self._placement = footprint.choose_placement(self._options, model, self._world)
        stream = self._stream(model)
        self._announce(model, stream)
        half_life = self._half_life(model.history)
        fit = self._fit(model, stream, half_life)
        dial = fit.validated.dial if fit.validated else options.select.dial_for(model.method)
        # The fit's tables must go before its checkpoint is scored.
        gc.collect()
        scorer = open_scorer(model, StoredWeights(fit.checkpoint, world), world, half_life)
        metrics = results.score_model(scorer, dial, [selection.K], options.train.scored_users)
        metrics |= traits.score_traits(scorer)
        metrics["train"] = self._summary(fit, stream)
        held_out = served = fit.checkpoint, model.history
        del scorer, model
        if options.refit and self._dataset.is_everyday and len(self._dataset.splits) > 1:
            served = self._refit(fit.step / stream.steps_per_epoch)
        world.on_first(
            lambda: self._run.finish({"held_out": held_out, "served": served}, metrics, half_life=half_life, dial=dial),
            patient=True,
        )

    def fit_only(self) -> Outcome:
        model = self._model(["train"])
        self._placement = footprint.choose_placement(self._options, model, self._world)
        return self._fit(model, self._stream(model), self._half_life(model.history))

    def _model(self, splits: list[str]) -> Model:
        return Model(self._options.method, self._options.backbone, History(self._dataset, splits), self._options.seed)

    def _stream(self, model: Model) -> Stream:
        options, layout = self._options, settings.layout_of(self._options)
        groups = layout.share(self._world.rank, self._world.size)
        return open_stream(model.history, options.train.order, layout, groups, options.seed, model.method.needs_times)

    def _announce(self, model: Model, stream: Stream) -> None:
        options, world, history, layout = self._options, self._world, model.history, stream.layout
        logger.info(
            f"Training {options.method.name} on {options.backbone.name} with parallel={self._placement}, "
            f"{world.size} rank{'s' * (world.size > 1)} on {world.device.type}: {history.num_users:,} users, "
            f"{history.num_items:,} items, {history.num_rows:,} rows, {layout.batch_size:,} a step."
        )
        if layout.num_groups < world.size:
            logger.info(
                f"{world.size - layout.num_groups} of the ranks get no rows; "
                f"train.batch_size={world.size * layout.group_size} would use them all."
            )

    def _half_life(self, history: History) -> float | None:
        if "valid" not in self._dataset.splits:
            return selection.default_half_life(history)
        return Validation(history, self._options.select).best_half_life(self._world)

    def _fit(self, model: Model, stream: Stream, half_life: float | None) -> Outcome:
        validation = settings.validation_for(model.history, self._options)
        epochs = settings.epoch_limit(self._options, validation is not None)
        if validation is None and model.specs:
            per_epoch = stream.steps_per_epoch
            length = settings.step_limit(self._options, epochs, per_epoch) / per_epoch
            logger.info(
                f"Fewer than {selection.FEWEST_USERS} validation users have a training row, "
                f"too few to stop early on, so this runs {length:.3g} epochs."
            )
        phase = self._phase("fit", model, stream, epochs)
        phase.on_epoch = self._on_epoch

        def judge(dial: float) -> Validated:
            assert validation is not None
            return validation.judge(Ranker(Scorer(model, phase.learner.tables, self._world, half_life)), dial)

        phase.judge = judge if validation else None
        return Loop(phase).run()

    def _refit(self, epochs: float) -> tuple[Location, History]:
        # What scored the first fit must go before the second's tables are made.
        gc.collect()
        model = self._model(list(self._dataset.splits))
        logger.info(f"Refitting on all {model.history.num_rows:,} rows for {epochs:.3g} epochs.")
        return Loop(self._phase("refit", model, self._stream(model), epochs)).run().checkpoint, model.history

    def _phase(self, name: str, model: Model, stream: Stream, epochs: float) -> Phase:
        steps = settings.step_limit(self._options, epochs, stream.steps_per_epoch)
        learner = Learner(model, self._placement, self._world)
        return Phase(name, self._run.path, self._options, learner, stream, steps if model.specs else 0)

    def _summary(self, fit: Outcome, stream: Stream) -> dict[str, Any]:
        progress = fit.progress
        summary = {
            "steps": progress.step,
            "seconds": progress.seconds,
            "rows_per_second": stream.rows_before(progress.step) / progress.seconds if progress.step else 0.0,
            "epochs": progress.step / stream.steps_per_epoch,
            "chosen_step": fit.step,
            "chosen_epoch": fit.step / stream.steps_per_epoch,
            "chosen_score": fit.validated and fit.validated.score,
            "parallel": self._placement,
            "ranks": self._world.size,
            "device": self._world.device.type,
            "curve": progress.curve,
        }
        if progress.step:
            logger.info(
                f"Trained {progress.step:,} steps in {progress.seconds:,.1f} s "
                f"({summary['rows_per_second']:,.0f} rows/s) "
                f"and kept epoch {summary['chosen_epoch']:.3g} of {summary['epochs']:.3g}."
            )
        return summary
