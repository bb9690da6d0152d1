"""One model's walk through time: it is fitted on the oldest rows, and then learns each later period once it is scored.

`train`, `backtest` and `update` all take this walk. Each stage is one phase of the loop, so it resumes anywhere.
"""

import dataclasses
import gc
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from distrib import files
from distrib.console import logger
from distrib.data.dataset import Dataset, Side
from distrib.data.history import History
from distrib.data.rows import Layout
from distrib.data.stream import Stream, open_stream
from distrib.evaluation import calibration, selection
from distrib.evaluation.baselines import POPULAR, Baselines
from distrib.evaluation.selection import Validation
from distrib.evaluation.truth import Truth
from distrib.jobs import footprint, settings
from distrib.jobs.carry import carry_over, same_rows
from distrib.jobs.update_options import REPLAY
from distrib.jobs.update_rows import continued_stream
from distrib.kernels import randomness
from distrib.models.model import Model
from distrib.models.table import Table
from distrib.parallel.placement import FIRST_RANK
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker
from distrib.ranking.scorer import Scorer
from distrib.runs.options import TrainOptions
from distrib.runs.run import Chosen, Trained, model_of, open_scorer
from distrib.runs.weights import StoredWeights
from distrib.training.learner import Learner
from distrib.training.loop import Loop, Outcome, Phase

OnEpoch = Callable[[dict[str, Any]], None]

# New rows come all at once and last, so as many passes as the old ones had would tilt the model towards them.
_SHARE_OF_EPOCHS = 0.5


class Walk:
    """`trained` is where it stands, and `model` reads it. All ranks call its functions together."""

    model: Model
    trained: Trained
    chosen: Chosen

    def __init__(self, folder: files.Location, options: TrainOptions, world: World) -> None:
        self._folder, self._options, self._world = folder, options, world
        self._scorer: Scorer | None = None
        self.summary: dict[str, Any] = {}  # of the latest stage

    def fit(self, history: History, baselines: Baselines, on_epoch: OnEpoch | None = None) -> Outcome:
        """From nothing, for as long as the validation score rises or for the method's own length."""
        self._look_at(history)
        options, stream, half_life = self._options, self._whole_stream(), baselines.half_lives[POPULAR]
        validation = settings.validation_for(history, options) if self.model.specs else None
        # Where a method's own length is run, an epoch's score would decide nothing.
        is_watched = bool(options.train.patience or options.train.epochs or options.select.dial or on_epoch)
        outcome = self._run(self._first_phase(stream, validation if is_watched else None, half_life, on_epoch))
        dial = outcome.validated.dial if outcome.validated else options.select.dial_for(self.model.method)
        self.chosen = Chosen(outcome.step / stream.steps_per_epoch, dial, half_life, baselines.half_lives)
        has_moved = "valid" in history.dataset.splits and self._calibrate("valid")
        if validation and (has_moved or not is_watched):
            validated = validation.judge(Ranker(self.scorer()), dial)
            outcome, self.chosen = (
                outcome._replace(validated=validated),
                dataclasses.replace(self.chosen, dial=validated.dial),
            )
        return outcome

    @property
    def baselines(self) -> Baselines:
        return Baselines(self.chosen.baselines)

    def adjust(self, split: str, baselines: Baselines | None = None) -> None:
        """Between scoring a period and learning it: chooses on it what holds for the next. `baselines` may be known."""
        self._calibrate(split)
        baselines = baselines or self.baselines.after(Truth(self.model.history.dataset, split), self._world)
        self.chosen, self._scorer = self.chosen.followed_by(baselines), None

    def _calibrate(self, split: str) -> bool:
        """Fits the method's few score weights, if it has any, on a split that it has not learnt. True if they moved."""
        blend = self.model.method.blend
        if blend is None or not calibration.calibrate(self.scorer(), split, self._options.select):
            return False
        self.trained = dataclasses.replace(self.trained, weights=blend.fitted())
        return True

    def kept(self, with_counts: bool = True) -> Trained:
        """Where it stands, to be stored. Counts that follow from the dataset alone need not be."""
        if self.model.method.blend is not None:
            self.scorer()
        return self.trained if with_counts else dataclasses.replace(self.trained, counts=None)

    def start_at(self, dataset: Dataset, trained: Trained, chosen: Chosen) -> None:
        self._look_at(History(dataset, trained.splits))
        self.trained, self.chosen = trained, chosen

    def scorer(self) -> Scorer:
        if self._scorer is None:
            self._scorer = open_scorer(self.model, self.trained, self._world, self.chosen.half_life)
            if (blend := self._scorer.blend) is not None:
                self.trained = dataclasses.replace(
                    self.trained, weights=blend.fitted(), counts=blend.counts, stored_counts=()
                )
        return self._scorer

    def ranker(self) -> Ranker:
        return Ranker(self.scorer()).dialed(self.chosen.dial)

    def learn(self, splits: Sequence[str], name: str, epochs: float | None = None, replay: float = REPLAY) -> None:
        """Goes on with these splits' rows, among a sample of all so far. `name` is the stage's, and seeds it."""
        options, old = self._options, self.model.specs
        history = History(self.model.history.dataset, [*self.model.history.splits, *splits])
        self._look_at(history)
        layout, first_epochs = settings.layout_of(options), self.chosen.epochs
        # A method with a schedule goes on as it ended.
        stream = continued_stream(
            history,
            splits,
            replay,
            max(math.ceil(first_epochs) - 1, 0),
            layout,
            self._groups(layout),
            randomness.key_of(options.seed, name),
            self.model.method.reads_times,
        )
        if stream is None or not self.model.specs:
            self._carry(name, old, None)
            return
        if epochs is None:
            # A fit that was cut short of one epoch is followed in proportion.
            epochs = math.ceil(first_epochs * _SHARE_OF_EPOCHS) if first_epochs >= 1 else first_epochs
        self._continue(name, old, None, stream, math.ceil(epochs * stream.steps_per_epoch))

    def move_to(self, history: History, old_codes: Mapping[Side, np.ndarray] | None) -> None:
        """To the same rows in another dataset. `old_codes` has each code's earlier one, if some have gone."""
        old, counts = self.model.specs, self.kept().counts
        # What forgotten users added to the counts cannot be taken out, so they are counted anew.
        counts = None if old_codes or counts is None else dataclasses.replace(counts, splits=history.splits)
        self.trained = dataclasses.replace(self.trained, counts=counts)
        self._look_at(history)
        self._carry("before", old, old_codes)

    def _first_phase(
        self, stream: Stream, validation: Validation | None, half_life: float | None, on_epoch: OnEpoch | None
    ) -> Phase:
        options, model, world = self._options, self.model, self._world
        epochs = settings.epoch_limit(options, validation is not None)
        steps = settings.step_limit(options, epochs, stream.steps_per_epoch) if model.specs else 0
        phase = self._phase("fit", stream, steps)
        phase.on_epoch, tables = on_epoch, phase.learner.tables
        self._announce(stream)
        if validation:
            phase.judge = lambda dial: validation.judge(Ranker(Scorer(model, tables, world, half_life)), dial)
        elif steps and options.train.patience:
            logger.info(
                f"Fewer than {selection.FEWEST_USERS} validation users have a training row, "
                f"too few to stop early on, so this runs {steps / stream.steps_per_epoch:.3g} epochs."
            )
        return phase

    def _look_at(self, history: History) -> None:
        self._scorer, self.model = None, model_of(self._options, history)

    def _carry(self, name: str, old: Sequence[Table], old_codes: Mapping[Side, np.ndarray] | None) -> None:
        """A stage with nothing to learn. Where the tables stay as they are, so does the checkpoint."""
        self.summary = {"steps": 0, "seconds": 0.0, "rows_per_second": 0.0, "epochs": 0, "curve": []}
        if old_codes or self.trained.read is not StoredWeights or not same_rows(old, self.model.specs):
            self._continue(name, old, old_codes, self._whole_stream(), 0)
        else:
            self.trained = dataclasses.replace(self.trained, splits=self.model.history.splits)

    def _continue(
        self, name: str, old: Sequence[Table], old_codes: Mapping[Side, np.ndarray] | None, stream: Stream, steps: int
    ) -> None:
        phase, earlier = self._phase(name, stream, steps), self.trained

        def start(learner: Learner) -> None:
            carry_over(earlier, old, old_codes, learner)

        phase.warm_start = start
        self._run(phase)

    @cached_property
    def _placement(self) -> str:
        """It is chosen for the first stage, and then kept."""
        return footprint.choose_placement(self._options, self.model, self._world)

    def _groups(self, layout: Layout) -> np.ndarray:
        world = self._world.alone() if self._placement == FIRST_RANK else self._world
        return layout.share(world.rank, world.size)

    def _whole_stream(self) -> Stream:
        options, layout, model = self._options, settings.layout_of(self._options), self.model
        groups = self._groups(layout)
        return open_stream(model.history, options.train.order, layout, groups, options.seed, model.method.reads_times)

    def _phase(self, name: str, stream: Stream, steps: int) -> Phase:
        if self._placement == "sharded":
            # TorchRec's modules hold each other, so the last stage's tables are still there.
            gc.collect()
        return Phase(
            name, self._folder, self._options, Learner(self.model, self._placement, self._world), stream, steps
        )

    def _run(self, phase: Phase) -> Outcome:
        outcome = Loop(phase).run()
        progress, stream = outcome.progress, phase.stream
        blended = (self.trained.weights, self.trained.counts) if phase.warm_start else ()
        self.trained = Trained(outcome.checkpoint, self.model.history.splits, *blended)
        self.summary = {
            "steps": progress.step,
            "seconds": progress.seconds,
            "rows_per_second": stream.rows_before(progress.step) / progress.seconds if progress.step else 0.0,
            "epochs": progress.step / stream.steps_per_epoch,
            "parallel": "ddp" if self._placement == FIRST_RANK else self._placement,
            "ranks": self._world.size,
            "device": self._world.device.type,
            "curve": progress.curve,
        }
        return outcome

    def _announce(self, stream: Stream) -> None:
        options, world, history, layout = self._options, self._world, self.model.history, stream.layout
        logger.info(
            f"Training {options.method.name} on {options.backbone.name} with parallel={self._placement}, "
            f"{world.size} rank{'s' * (world.size > 1)} on {world.device.type}: {history.num_users:,} users, "
            f"{history.num_items:,} items, {history.num_rows:,} rows, {layout.batch_size:,} a step."
        )
        if layout.num_groups < world.size and self._placement != FIRST_RANK:
            logger.info(
                f"{world.size - layout.num_groups} of the ranks get no rows; "
                f"train.batch_size={world.size * layout.group_size} would use them all."
            )
